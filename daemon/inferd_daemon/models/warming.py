"""Getting a version from its stored files into the engine."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

from msgspec.structs import replace

from inferd.errors import EngineCrashed, LoadFailed, NotFound, ResourceExhausted
from inferd.types import File, ModelOptions
from inferd.units import format_size
from inferd_daemon.ipc.children import OnStage
from inferd_daemon.ipc.commands import CANDIDATE, Note, Warm
from inferd_daemon.ipc.counters import tag_of
from inferd_daemon.ipc.records import ModelEvent
from inferd_daemon.models.builds import Builder, Obtained
from inferd_daemon.models.options import check_config_entries
from inferd_daemon.models.planning import Planner
from inferd_daemon.models.quarantine import Quarantine
from inferd_daemon.models.registry import Version
from inferd_daemon.models.routes import Placed, Routes
from inferd_daemon.supervisor.engine import Engine
from inferd_daemon.traces.profile_dir import ProfileDir

_ATTEMPTS = 10
_CRASHES = 2
"""A load fails once it alone has killed the engine so often."""


def _ignore(stage: object) -> None:
    pass


class Compiled(NamedTuple):
    obtained: Obtained
    engine: Engine
    placement: str


class Warmer:
    def __init__(
        self,
        planner: Planner,
        builder: Builder,
        routes: Routes,
        quarantine: Quarantine,
        profiles: ProfileDir,
    ) -> None:
        self._planner, self._builder, self._routes = planner, builder, routes
        self._quarantine, self._profiles = quarantine, profiles

    async def compile(
        self,
        name: str,
        files: Sequence[File],
        options: ModelOptions,
        source: str,
        on_stage: OnStage,
        known: Version | None = None,
    ) -> Compiled:
        """Find or compile a model for the first device that can take it."""
        present = self._routes.home(name, known.number if known else 0)
        tunings = known.tunings if known else None
        *preferred, last = await self._planner.plans(files, options, present, tunings)
        if not known:
            check_config_entries(options)
        await self._profiles.follow(name)
        failures = []
        for plan in preferred:
            try:
                obtained = await self._builder.obtain(plan, source, on_stage)
            except (LoadFailed, ResourceExhausted) as failure:
                failures.append(f"{plan.engine.device}: {failure}")
                continue
            if (size := obtained.artifact.description.memory) <= plan.engine.memory_budget:
                return Compiled(obtained, plan.engine, "\n".join([*failures, plan.placement]))
            failures.append(
                f"{plan.engine.device}: its {format_size(size)} are more than the budget"
            )
        obtained = await self._builder.obtain(last, source, on_stage)
        return Compiled(obtained, last.engine, "\n".join([*failures, last.placement]).strip())

    async def ensure(self, name: str, version: Version) -> Engine | None:
        """Return a version's engine once that has an intact artifact. None after a removal."""
        version.check_in_service(name)
        if not self._routes.placed(name, version.number):
            self._routes.supply(name, version, await self.place(name, version))
        await self._routes.settle()
        return self._routes.home(name, version.number)

    async def place(
        self,
        name: str,
        version: Version,
        on_stage: OnStage = _ignore,
        compiled: Compiled | None = None,
    ) -> Placed:
        """Compile a version unless that has been done, and tell the captures."""
        (artifact, compile_ns), engine, placement = compiled or await self.compile(
            name, version.files, version.options, version.source, on_stage, version
        )
        if compile_ns:
            start_ns, end_ns = compile_ns
            event = ModelEvent(
                kind="compile", model=name, version=version.number, start_ns=start_ns, end_ns=end_ns
            )
            engine.tell(Note(event))
        return Placed(artifact, engine, placement, cache_hit=not compile_ns)

    async def warm(self, name: str, version: Version, *, warm_up: bool = True) -> None:
        """Return once a version that is served is in memory."""

        async def route() -> Placed | None:
            if await self.ensure(name, version) is None:
                raise NotFound(f"version {version.number} of model {name!r} has been removed")
            return self._routes.placed(name, version.number)

        await self._load(Warm(name, version.number, warm_up), version.number, route)

    @asynccontextmanager
    async def proved(
        self, name: str, version: Version, placed: Placed | None, on_stage: OnStage = _ignore
    ) -> AsyncIterator[None]:
        """Load a version as the name's candidate, for the block to publish. Callers see nothing.

        With no `placed`, it is loaded from where it is served.
        """
        version.check_in_service(name)
        placed = placed or self._routes.placed(name, version.number)
        if placed:
            self._quarantine.check_candidate(name, placed.artifact)

        async def route() -> Placed:
            nonlocal placed
            if not (placed and placed.artifact.is_intact()):
                placed = await self.place(name, version, on_stage)
            self._routes.propose(name, version.number, placed)
            on_stage("loading")
            return placed

        try:
            await self._load(Warm(name, CANDIDATE, True), version.number, route)
            yield
        finally:
            self._routes.withdraw(name)

    async def _load(
        self, command: Warm, number: int, route: Callable[[], Awaitable[Placed | None]]
    ) -> None:
        """Have an engine load what `route` gives it, also if that vanishes or the engine dies."""
        name, crashes = command.name, 0
        problem = "keeps vanishing from the cache before it can be loaded"
        for _ in range(_ATTEMPTS):
            if not (placed := await route()):
                continue
            artifact, engine = placed.artifact, placed.engine
            warm_up = command.warm_up and self._quarantine.may_warm_up(artifact)
            try:
                if await engine.ask(replace(command, warm_up=warm_up), bool):
                    return
            except EngineCrashed as crash:
                problem = f"cannot be loaded, since its engine keeps dying: {crash}"
                fatal = self._quarantine.last_fatal_load.get(engine)
                if (crashes := crashes + (fatal == tag_of(name, number, artifact))) == _CRASHES:
                    raise LoadFailed(f"{crash} each time that it loaded model {name!r}") from None
        raise LoadFailed(f"model {name!r} {problem}")
