"""Timing a model under other options in a compiler, and serving it with the best."""

from collections.abc import AsyncIterator
from pathlib import Path
from tempfile import TemporaryDirectory

from inferd.errors import FailedPrecondition, InvalidArgument, RunFailed
from inferd.types import Model, TuneOptions, TuneReport
from inferd.wire.frames import Request
from inferd_daemon.ipc import payloads
from inferd_daemon.ipc.children import OnStage
from inferd_daemon.ipc.limits import check_request
from inferd_daemon.ipc.tasks import Tune
from inferd_daemon.models.builds import Builder, run_compiler
from inferd_daemon.models.catalog import Catalog
from inferd_daemon.models.leftovers import Leftovers
from inferd_daemon.models.planning import CompilePlan, Planner
from inferd_daemon.models.routes import Routes
from inferd_daemon.supervisor.processes import WorkerDied

_MOST_CALLERS = 1024
_LONGEST_TRIAL = 600


class Tuner:
    def __init__(
        self,
        catalog: Catalog,
        routes: Routes,
        planner: Planner,
        builder: Builder,
        leftovers: Leftovers,
        scratch: Path,
        max_request_size: int,
    ) -> None:
        self._catalog, self._routes, self._leftovers = catalog, routes, leftovers
        self._planner, self._builder = planner, builder
        self._scratch, self._max_request_size = scratch, max_request_size
        self._tuning = ""

    async def tune(
        self, call: Request, options: TuneOptions, chunks: AsyncIterator[bytes], on_stage: OnStage
    ) -> TuneReport:
        """Only one model is tuned at a time, since two would disturb each other's timings."""
        name, version = call.model, self._catalog.registration(call.model).version()
        check_request(call, self._max_request_size)
        _check(options)
        if self._tuning:
            raise FailedPrecondition(f"model {self._tuning!r} is being tuned; wait until that ends")
        self._tuning = name
        try:
            with (
                self._leftovers.protecting(version.files),
                TemporaryDirectory(dir=self._scratch) as folder,
            ):
                await payloads.spool(chunks, call.payload_size, payload := Path(folder, "inputs"))
                home = self._routes.home(name)
                plan, *_ = await self._planner.plans(version.files, version.options, home)
                artifact, _ = await self._builder.obtain(plan, version.source, on_stage)
                source = await self._builder.stage(plan.files, plan.precompiled)
                limit = plan.engine.settings.max_run_memory
                task = Tune(source, artifact, name, call.inputs, str(payload), options, limit)
                report = await _search(plan, task, on_stage)
        finally:
            self._tuning = ""
        if not options.dry_run:
            tunings = {**version.tunings, plan.engine.hello.fingerprint: report.best}
            improvements = {key: tuning for key, tuning in tunings.items() if tuning}
            await self._catalog.retune(name, version, improvements, on_stage)
        return report

    async def reset(self, name: str) -> Model:
        version = self._catalog.registration(name).version()
        return await self._catalog.retune(name, version, {}, lambda _: None)


async def _search(plan: CompilePlan, task: Tune, on_stage: OnStage) -> TuneReport:
    on_stage("waiting for the compiler")
    try:
        report: TuneReport = await run_compiler(plan, task, TuneReport, on_stage)
    except WorkerDied as death:
        raise RunFailed(
            f"the process that tuned model {task.model!r} {death}; check the inputs"
        ) from None
    return report


def _check(options: TuneOptions) -> None:
    if options.concurrency and options.goal == "latency":
        raise InvalidArgument("latency is tuned for one caller; for more, make the goal throughput")
    if options.concurrency > _MOST_CALLERS:
        raise InvalidArgument(f"a model is tuned for at most {_MOST_CALLERS} callers")
    if not 0 < options.duration <= _LONGEST_TRIAL:
        raise InvalidArgument(f"a trial must take some time, and at most {_LONGEST_TRIAL} seconds")
