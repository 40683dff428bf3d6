"""Planning a compile: from a model's options to its device, its recipe and its cache key."""

import asyncio
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from inferd.errors import FailedPrecondition, InvalidArgument, LoadFailed
from inferd.types import AUTO, NO_DRIVER, File, Machine, ModelOptions, Tuning, device_name, kind_of
from inferd.units import format_size
from inferd.version import __version__
from inferd_daemon.devices import nvml
from inferd_daemon.devices.selection import DEVICE_KINDS, NO_RENDER_NODE
from inferd_daemon.ipc.artifacts import Library, Provider, Recipe, tuned
from inferd_daemon.ipc.commands import FindProvider, Hello
from inferd_daemon.ipc.tasks import FindPlugin
from inferd_daemon.models import stamps
from inferd_daemon.models.options import check_options
from inferd_daemon.storage import cache, disk
from inferd_daemon.storage.blobs import Blobs, content_digest
from inferd_daemon.supervisor.engine import Engine
from inferd_daemon.supervisor.engines import Engines
from inferd_daemon.supervisor.processes import WorkerDied


class CompilePlan(NamedTuple):
    """What to compile, and how."""

    files: Sequence[File]
    options: ModelOptions
    """The options as the client gave them."""
    recipe: Recipe
    precompiled: bool
    machine: Machine
    key: str
    engine: Engine
    placement: str
    """Why that engine's device was chosen."""
    tuning: Tuning | None = None


class Planner:
    def __init__(self, engines: Engines, blobs: Blobs, custom_ops: Mapping[str, Path]) -> None:
        self._engines, self._blobs, self.custom_ops = engines, blobs, custom_ops
        self._plugin_kinds: dict[str, list[str]] = {}

    async def plan(self, files: Sequence[File], given: ModelOptions) -> CompilePlan:
        return (await self.plans(files, given))[0]

    async def plans(
        self,
        files: Sequence[File],
        given: ModelOptions,
        present: Engine | None = None,
        tunings: Mapping[str, Tuning] | None = None,
    ) -> list[CompilePlan]:
        """A plan for each device that the model may go on, best first."""
        self._blobs.require(files)
        main = files[0]
        built_for = await asyncio.to_thread(stamps.read, self._blobs.path(main.digest), main.name)
        options = _inherit(given, built_for.options) if built_for else given
        check_options(options)
        libraries = tuple([await self._library(name) for name in dict.fromkeys(options.custom_ops)])
        kinds, size = await self._device_kinds(options.provider), sum(file.size for file in files)
        plans, refusals, provider = [], [], None
        for engine, reason in await _candidates(self._engines, options, kinds, size, present):
            if options.provider and not provider:  # One is asked, so that the other GPUs stay idle.
                provider = await _provider(engine, options.provider)
            tuning = (tunings or {}).get(engine.hello.fingerprint)
            wanted = tuned(options, tuning.options) if tuning else options
            served = (tuning.file,) if tuning and tuning.file else files
            chosen = provider or await _provider(engine, wanted.provider)
            recipe = Recipe(replace(wanted, provider=chosen.name, device=AUTO), chosen, libraries)
            machine = _machine(engine.hello, recipe)
            try:
                if built_for:
                    built_for.check(main.name, machine)
            except LoadFailed as refusal:
                refusals.append(refusal)
            else:
                key, is_built = _key(served, recipe, machine, engine.hello), bool(built_for)
                plans.append(
                    CompilePlan(
                        served, given, recipe, is_built, machine, key, engine, reason, tuning
                    )
                )
        if not plans:
            raise refusals[0]
        return plans

    async def _device_kinds(self, name: str | None) -> list[str]:
        """The kinds of device that a provider runs on, best first. With no provider, none.

        A compiler asks the plugin, which would stay in an engine for good, perhaps the wrong one.
        """
        if not name or name in DEVICE_KINDS:
            return [DEVICE_KINDS[name]] if name else []
        if name not in self._plugin_kinds:
            engine = self._engines.first
            task = FindPlugin(name, engine.settings.providers)
            try:
                self._plugin_kinds[name] = await engine.compilers.run(task, list[str])
            except WorkerDied as death:
                raise LoadFailed(f"the process that loaded provider {name!r} {death}") from None
        return self._plugin_kinds[name]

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


class _Candidate(NamedTuple):
    engine: Engine
    reason: str


async def _candidates(
    engines: Engines, options: ModelOptions, kinds: list[str], size: int, present: Engine | None
) -> list[_Candidate]:
    """The devices to try, best first. A model stays on a GPU where it is `present` and fits."""
    device, provider = device_name(options.device), options.provider
    kind = next(iter(kinds), None)
    if device != AUTO:
        if kinds and kind_of(device) not in kinds:
            where = " or ".join(kinds)
            raise InvalidArgument(f"provider {provider!r} runs on {where}, and not on {device}")
        return [_Candidate(await engines.get(device), "it was asked for")]

    eligible = [engine for engine in engines.automatic if kind in (None, kind_of(engine.device))]
    if kind and not eligible:
        eligible = [await engines.get(device_name(kind))]
    down = {each.device: each.problem for each in eligible if each.problem and each.device != "cpu"}
    eligible = [engine for engine in eligible if engine.device not in down] or eligible
    free = {engine: await _free_memory(engine) for engine in eligible if engine.device != "cpu"}
    ranked = sorted(free, key=lambda engine: (engine is not present, -free[engine]))
    found, passed_over = [], [f"{name}: {why}" for name, why in (engines.absent | down).items()]
    if engines.absent == {"cuda": NO_DRIVER, "webgpu": NO_RENDER_NODE}:
        passed_over = ["no GPU was found"]
    for engine in ranked:
        room = format_size(free[engine])
        if size > free[engine] + engine.memory_used:  # Its own models can be evicted.
            passed_over.append(
                f"{engine.device} has {room} free, and the model has {format_size(size)}"
            )
        elif engine is present:
            found.append(_Candidate(engine, "it was there already"))
        else:
            has = f"the most free memory, {room}" if len(free) > 1 and not found else f"{room} free"
            found.append(_Candidate(engine, f"{engine.device} has {has}"))
    for engine in eligible:
        if engine.device == "cpu":
            why = "" if found else "\n".join(passed_over) or "it is the daemon's only device"
            found.append(_Candidate(engine, f"provider {provider!r} runs there" if kind else why))
    return found or [_Candidate(ranked[0], "no device has the memory free for it")]


async def _free_memory(engine: Engine) -> int:
    """What is left of the budget, or less if other processes have taken the memory."""
    free = engine.memory_budget - engine.memory_used
    if engine.hello.gpu:
        reading = await asyncio.to_thread(nvml.read, engine.hello.gpu.uuid)
        if reading.memory_free is not None:
            return min(free, reading.memory_free)
    return free


async def _provider(engine: Engine, name: str | None) -> Provider:
    if not name or name == engine.hello.provider.name:
        return engine.hello.provider
    found: Provider = await engine.ask_again(FindProvider(name), Provider)
    return replace(found, device=kind_of(engine.device))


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
    """Add the provider and libraries that a compiled file needs, and drop its fixed dimensions."""
    return replace(
        given,
        provider=given.provider or compiled.provider,
        provider_options=compiled.provider_options | given.provider_options,
        dimensions=dict(given.dimensions.items() - compiled.dimensions.items()),
        config=compiled.config | given.config,
        custom_ops=(*compiled.custom_ops, *given.custom_ops),
    )
