"""From a model's options to all that decides its compiled form, and so to its cache key."""

import asyncio
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from inferd.errors import FailedPrecondition, InvalidArgument
from inferd.types import File, Machine, ModelOptions
from inferd_daemon import disk
from inferd_daemon.ipc.artifacts import Library, Provider, Recipe
from inferd_daemon.ipc.commands import FindProvider
from inferd_daemon.models import cache, stamps
from inferd_daemon.models.blobs import Blobs, content_digest
from inferd_daemon.models.options import check_options
from inferd_daemon.supervisor.engine import Engine


class Plan(NamedTuple):
    """What to compile, and how."""

    files: Sequence[File]
    options: ModelOptions
    """As they were given."""
    recipe: Recipe
    precompiled: bool
    machine: Machine
    key: str


class Planner:
    def __init__(self, engine: Engine, blobs: Blobs, custom_ops: Mapping[str, Path]) -> None:
        self._engine, self._blobs, self._custom_ops = engine, blobs, custom_ops

    async def plan(self, files: Sequence[File], given: ModelOptions) -> Plan:
        self._blobs.require(files)
        main = files[0]
        built_for = await asyncio.to_thread(stamps.read, self._blobs.path(main.digest), main.name)
        options = _inherit(given, built_for.options) if built_for else given
        check_options(options)
        provider = await self._engine.ask_again(FindProvider(options.provider or "cpu"), Provider)
        libraries = [await self._library(name) for name in dict.fromkeys(options.custom_ops)]
        recipe = Recipe(replace(options, provider=provider.name), provider, tuple(libraries))
        hello = self._engine.hello
        machine = Machine(
            runtime_version=hello.runtime_version,
            provider=provider.name,
            provider_version=provider.version,
            architecture=hello.cpu.architecture,
            instruction_sets=hello.cpu.instruction_sets,
            custom_ops={library.name: library.digest for library in libraries},
        )
        if built_for:
            built_for.check(main.name, machine)
        identity = (
            cache.FORMAT_VERSION,
            content_digest(files),
            machine,
            recipe.options,
            provider.options,
            replace(hello.cpu, cores=0),  # All of its features, to be safe; but not its quota.
        )
        key = hashlib.sha256(msgspec.json.encode(identity, order="deterministic")).hexdigest()
        return Plan(files, given, recipe, built_for is not None, machine, key)

    async def _library(self, name: str) -> Library:
        if name not in self._custom_ops:
            known = ", ".join(self._custom_ops) or "none"
            raise InvalidArgument(
                f"there is no library of custom operators called {name!r}; the daemon has {known}, "
                "and its administrator can add one under [custom_ops] in the config file"
            )
        path = self._custom_ops[name]
        try:
            return Library(name, str(path), await asyncio.to_thread(disk.checksum, path))
        except OSError as error:
            raise FailedPrecondition(
                f"cannot read the custom operators {name!r} at {path}: {error.strerror}"
            ) from None


def _inherit(given: ModelOptions, compiled: ModelOptions) -> ModelOptions:
    """A compiled file brings the provider and libraries that it needs."""
    return replace(
        given,
        provider=given.provider or compiled.provider,
        provider_options=compiled.provider_options | given.provider_options,
        config=compiled.config | given.config,
        custom_ops=(*compiled.custom_ops, *given.custom_ops),
    )
