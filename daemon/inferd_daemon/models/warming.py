"""Getting a version from its stored files into the engine."""

from inferd.errors import EngineCrashed, LoadFailed
from inferd_daemon.ipc.commands import Note, Warm
from inferd_daemon.ipc.records import ModelEvent
from inferd_daemon.ipc.workers import OnStage
from inferd_daemon.models.builds import Builder, Obtained
from inferd_daemon.models.recipes import Planner
from inferd_daemon.models.registry import Version
from inferd_daemon.models.routes import Routes
from inferd_daemon.supervisor.engine import Engine
from inferd_daemon.traces.profile_dir import ProfileDir

_ATTEMPTS = 5


def _ignore(stage: str) -> None:
    pass


class Warmer:
    def __init__(
        self,
        engine: Engine,
        planner: Planner,
        builder: Builder,
        routes: Routes,
        profiles: ProfileDir,
    ) -> None:
        self._engine, self._planner, self._builder = engine, planner, builder
        self._routes, self._profiles = routes, profiles

    async def ensure(self, name: str, version: Version, on_stage: OnStage = _ignore) -> None:
        """See that the engine has an intact artifact for a version."""
        artifact = self._routes.artifact(name, version.number)
        if artifact is None or not artifact.is_intact():
            await self._profiles.follow(name)
            plan = await self._planner.plan(version.files, version.options)
            obtained = await self._builder.obtain(plan, version.source, on_stage)
            self.supply(name, version.number, obtained)
        await self._routes.settle()

    def supply(self, name: str, number: int, obtained: Obtained) -> None:
        if obtained.compile_ns:
            start_ns, end_ns = obtained.compile_ns
            self._engine.tell(
                Note(
                    ModelEvent(
                        kind="compile", model=name, version=number, start_ns=start_ns, end_ns=end_ns
                    )
                )
            )
        self._routes.supply(name, number, obtained.artifact, cache_hit=not obtained.compile_ns)

    async def warm(
        self, name: str, version: Version, on_stage: OnStage = _ignore, *, rehearse: bool = True
    ) -> None:
        """Return once a version is in memory."""
        crashes = 0
        for _ in range(_ATTEMPTS):
            await self.ensure(name, version, on_stage)
            on_stage("loading")
            try:
                # The warm-up's made-up inputs may be what killed the engine, so it gets one chance.
                command = Warm(name, version.number, rehearse and not crashes)
                if await self._engine.ask(command, bool):
                    return
            except EngineCrashed as crash:
                if (crashes := crashes + 1) == 3:
                    raise LoadFailed(f"{crash} each time that it loaded model {name!r}") from None
        raise LoadFailed(f"model {name!r} keeps vanishing from the cache before it can be loaded")
