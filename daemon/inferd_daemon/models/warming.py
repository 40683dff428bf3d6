"""Getting a version from its stored files into the engine."""

from collections.abc import Sequence
from typing import NamedTuple

from inferd.errors import EngineCrashed, LoadFailed, NotFound, ResourceExhausted
from inferd.types import File, ModelOptions
from inferd.units import format_size
from inferd_daemon.ipc.children import OnStage
from inferd_daemon.ipc.commands import Note, Warm
from inferd_daemon.ipc.records import ModelEvent
from inferd_daemon.models.builds import Builder, Obtained
from inferd_daemon.models.options import check_config_entries
from inferd_daemon.models.planning import Planner
from inferd_daemon.models.registry import Version
from inferd_daemon.models.routes import Routes
from inferd_daemon.supervisor.engine import Engine
from inferd_daemon.traces.profile_dir import ProfileDir

_ATTEMPTS = 5


def _ignore(stage: str) -> None:
    pass


class Compiled(NamedTuple):
    obtained: Obtained
    engine: Engine
    placement: str


class Warmer:
    def __init__(
        self, planner: Planner, builder: Builder, routes: Routes, profiles: ProfileDir
    ) -> None:
        self._planner, self._builder = planner, builder
        self._routes, self._profiles = routes, profiles

    async def prepare(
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

    async def ensure(
        self, name: str, version: Version, on_stage: OnStage = _ignore
    ) -> Engine | None:
        """Return a version's engine once that has an intact artifact. None after a removal."""
        version.check_in_service(name)
        number = version.number
        artifact = self._routes.artifact(name, number)
        if artifact is None or not artifact.is_intact():
            prepared = await self.prepare(
                name, version.files, version.options, version.source, on_stage, version
            )
            self.supply(name, number, prepared)
        await self._routes.settle()
        return self._routes.home(name, number)

    def supply(self, name: str, number: int, prepared: Compiled) -> None:
        (artifact, compile_ns), engine, placement = prepared
        if compile_ns:
            start_ns, end_ns = compile_ns
            event = ModelEvent(
                kind="compile", model=name, version=number, start_ns=start_ns, end_ns=end_ns
            )
            engine.tell(Note(event))
        self._routes.supply(name, number, artifact, engine, placement, cache_hit=not compile_ns)

    async def warm(
        self, name: str, version: Version, on_stage: OnStage = _ignore, *, warm_up: bool = True
    ) -> None:
        """Return once a version is in memory."""
        crashes = 0
        for _ in range(_ATTEMPTS):
            if (engine := await self.ensure(name, version, on_stage)) is None:
                raise NotFound(f"version {version.number} of model {name!r} has been removed")
            on_stage("loading")
            try:
                # The warm-up's made-up inputs may be what killed the engine, so it gets one chance.
                command = Warm(name, version.number, warm_up and not crashes)
                if await engine.ask(command, bool):
                    return
            except EngineCrashed as crash:
                if (crashes := crashes + 1) == 3:
                    raise LoadFailed(f"{crash} each time that it loaded model {name!r}") from None
        raise LoadFailed(f"model {name!r} keeps vanishing from the cache before it can be loaded")
