"""From a model's options to all that decides its compiled form, and so to its cache key."""

import asyncio
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from inferd.devices import AUTO, kind_of
from inferd.errors import FailedPrecondition, InvalidArgument, LoadFailed
from inferd.types import File, Machine, ModelOptions, Tuning
from inferd.version import __version__
from inferd_daemon import disk
from inferd_daemon.ipc.artifacts import Library, Provider, Recipe, tuned
from inferd_daemon.ipc.commands import FindProvider, Hello
from inferd_daemon.models import cache, stamps
from inferd_daemon.models.blobs import Blobs, content_digest
from inferd_daemon.models.options import check_options
from inferd_daemon.models.placement import places
from inferd_daemon.supervisor.engine import Engine
from inferd_daemon.supervisor.engines import Engines


class Plan(NamedTuple):
    """What to compile, and how."""

    files: Sequence[File]
    options: ModelOptions
    """As they were given."""
    recipe: Recipe
    precompiled: bool
    machine: Machine
    key: str
    engine: Engine
    placement: str
    """Why that engine's device."""


class Planner:
    def __init__(self, engines: Engines, blobs: Blobs, custom_ops: Mapping[str, Path]) -> None:
        self._engines, self._blobs, self.custom_ops = engines, blobs, custom_ops

    async def plan(self, files: Sequence[File], given: ModelOptions) -> Plan:
        return (await self.plans(files, given))[0]

    async def plans(
        self,
        files: Sequence[File],
        given: ModelOptions,
        present: Engine | None = None,
        tunings: Mapping[str, Tuning] | None = None,
    ) -> list[Plan]:
        """One for each device that the model may go on, best first."""
        self._blobs.require(files)
        main = files[0]
        built_for = await asyncio.to_thread(stamps.read, self._blobs.path(main.digest), main.name)
        options = _inherit(given, built_for.options) if built_for else given
        check_options(options)
        libraries = tuple([await self._library(name) for name in dict.fromkeys(options.custom_ops)])
        plans, refusals = [], []
        for engine, reason in await places(
            self._engines, options, sum(f.size for f in files), present
        ):
            tuning = (tunings or {}).get(engine.hello.fingerprint)
            wanted = tuned(options, tuning.options) if tuning else options
            recipe = await _recipe(engine, wanted, libraries)
            machine = _machine(engine.hello, recipe)
            try:
                if built_for:
                    built_for.check(main.name, machine)
            except LoadFailed as refusal:
                refusals.append(refusal)
            else:
                key = _key(files, recipe, machine, engine.hello)
                plans.append(
                    Plan(files, given, recipe, bool(built_for), machine, key, engine, reason)
                )
        if not plans:
            raise refusals[0]
        return plans

    async def _library(self, name: str) -> Library:
        if name not in self.custom_ops:
            known = ", ".join(self.custom_ops) or "none"
            raise InvalidArgument(
                f"there is no library of custom operators called {name!r}; the daemon has {known}, "
                "and its administrator can add one under [custom_ops] in the config file"
            )
        path = self.custom_ops[name]
        try:
            return Library(name, str(path), await asyncio.to_thread(disk.checksum, path))
        except OSError as error:
            raise FailedPrecondition(
                f"cannot read the custom operators {name!r} at {path}: {error.strerror}"
            ) from None


async def _recipe(engine: Engine, options: ModelOptions, libraries: tuple[Library, ...]) -> Recipe:
    name = options.provider or kind_of(engine.device)
    provider: Provider = await engine.ask_again(FindProvider(name), Provider)
    return Recipe(replace(options, provider=name, device=AUTO), provider, libraries)


def _machine(hello: Hello, recipe: Recipe) -> Machine:
    capability = f" (compute capability {hello.gpu.compute_capability})" if hello.gpu else ""
    return Machine(
        runtime_version=hello.runtime_version,
        provider=recipe.provider.name,
        provider_version=recipe.provider.version,
        architecture=hello.cpu.architecture,
        instruction_sets=hello.cpu.instruction_sets,
        custom_ops={library.name: library.digest for library in recipe.custom_ops},
        device="" if recipe.provider.device == "cpu" else hello.name + capability,
    )


def _key(files: Sequence[File], recipe: Recipe, machine: Machine, hello: Hello) -> str:
    identity = (
        cache.FORMAT_VERSION,
        __version__,  # An entry holds the verdict on batching, which an upgrade may correct.
        content_digest(files),
        machine,
        recipe.options,
        recipe.provider.options,
        replace(hello.cpu, cores=0),  # All of its features, to be safe; but not its quota.
        hello.gpu and replace(hello.gpu, uuid=""),  # Two GPUs of one kind share an entry.
    )
    return hashlib.sha256(msgspec.json.encode(identity, order="deterministic")).hexdigest()


def _inherit(given: ModelOptions, compiled: ModelOptions) -> ModelOptions:
    """A compiled file brings the provider and libraries that it needs. What it fixed is gone."""
    return replace(
        given,
        provider=given.provider or compiled.provider,
        provider_options=compiled.provider_options | given.provider_options,
        dimensions=dict(given.dimensions.items() - compiled.dimensions.items()),
        config=compiled.config | given.config,
        custom_ops=(*compiled.custom_ops, *given.custom_ops),
    )
