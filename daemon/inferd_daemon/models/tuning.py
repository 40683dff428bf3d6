"""Having a compiler search for a model's fastest form and options, and serving it with those."""

import asyncio
import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from msgspec.structs import replace

from inferd.errors import FailedPrecondition, InvalidArgument, RunFailed
from inferd.types import Model, TuneOptions, TuneReport, Tuning
from inferd.wire.frames import Request
from inferd_daemon.ipc import payloads
from inferd_daemon.ipc.children import OnStage
from inferd_daemon.ipc.limits import check_request
from inferd_daemon.ipc.tasks import MODEL_FILE, Tune
from inferd_daemon.models.builds import Builder, run_compiler
from inferd_daemon.models.catalog import Catalog
from inferd_daemon.models.leftovers import Leftovers
from inferd_daemon.models.planning import CompilePlan, Planner
from inferd_daemon.models.registry import Version
from inferd_daemon.models.routes import Routes
from inferd_daemon.storage.blobs import Blobs, file_of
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
        blobs: Blobs,
        max_request_size: int,
    ) -> None:
        self._catalog, self._routes, self._leftovers = catalog, routes, leftovers
        self._planner, self._builder = planner, builder
        self._blobs, self._max_request_size = blobs, max_request_size
        self._tuning = ""

    async def tune(
        self,
        calls: Sequence[Request],
        options: TuneOptions,
        chunks: AsyncIterator[bytes],
        folder: Path,
        on_stage: OnStage,
    ) -> TuneReport:
        """Only one model is tuned at a time, since two would disturb each other's timings.

        The file that the report names is left in the folder.
        """
        name, size, programs = calls[0].model, calls[0].payload_size, options.programs
        version = (registration := self._catalog.registration(name)).version_for(*programs)
        for call in calls:
            check_request(call, self._max_request_size)
        _check(options)
        self._catalog.check_programs(name, programs, options.allows_loss and not options.dry_run)
        if self._tuning:
            raise FailedPrecondition(f"model {self._tuning!r} is being tuned; wait until that ends")
        self._tuning = name
        try:
            with self._leftovers.protecting(version.files):
                await payloads.spool(chunks, size, payload := folder / "inputs")
                home = self._routes.home(name)
                plan, *_ = await self._planner.plans(version.files, version.options, home)
                artifact, _ = await self._builder.obtain(plan, version.source, on_stage)
                is_fleeting = registration.shared and registration.temporary and not programs
                task = Tune(
                    source=await self._builder.stage(plan.files, plan.precompiled),
                    artifact=artifact,
                    model=name,
                    calls=[call.inputs for call in calls],
                    payload=str(payload),
                    options=options,
                    max_run_memory=plan.engine.settings.max_run_memory,
                    folder=str(folder),
                    providers=None if version.options.provider else plan.engine.settings.providers,
                    may_rewrite=not is_fleeting or options.dry_run,
                )
                report = await _search(plan, task, on_stage)
        finally:
            self._tuning = ""
        if options.export or (report.best and report.best.form):
            file = await asyncio.to_thread(file_of, folder, MODEL_FILE)
            report = replace(report, file=file if options.export else None)
            if report.best and report.best.form:
                report = replace(report, best=replace(report.best, file=file))
        earlier, stays = version.tunings.get(plan.engine.hello.fingerprint), options.dry_run
        stays |= report.cut_short and not report.best
        if earlier:
            note = f"The earlier tuning {'stays' if stays else 'is gone'}: {earlier.describe()}."
            report = replace(report, notes=(*report.notes, note))
        if not stays:
            tunings = {**version.tunings, plan.engine.hello.fingerprint: report.best}
            kept = {key: tuning for key, tuning in tunings.items() if tuning}
            async with self._storing(replace(version, tunings=kept), report.best, folder):
                await self._catalog.retune(name, version, kept, on_stage, programs)
        return report

    async def reset(self, name: str, programs: Sequence[str]) -> Model:
        """With no programs named, it is for them all."""
        self._catalog.check_programs(name, programs, changes_answers=False)
        for group in self._catalog.registration(name).grouped(programs):
            version = self._catalog.registration(name).version_for(*group)
            model = await self._catalog.retune(name, version, {}, lambda _: None, group)
        return model

    @asynccontextmanager
    async def _storing(
        self, tuned: Version, best: Tuning | None, folder: Path
    ) -> AsyncIterator[None]:
        """Store the winner's file, and delete it again unless the block puts it to use."""
        if not (file := best.file if best else None):
            yield
            return
        try:
            with self._leftovers.protecting([file]):
                chunks = payloads.chunks_of_file(folder / file.name)
                await self._blobs.receive(file.digest, file.size, chunks)
                yield
        finally:
            await self._leftovers.release(tuned.forms)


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
    wanted = options.tolerance
    if options.concurrency and options.goal == "latency":
        raise InvalidArgument("latency is tuned for one caller; for more, make the goal throughput")
    if options.concurrency > _MOST_CALLERS:
        raise InvalidArgument(f"a model is tuned for at most {_MOST_CALLERS} callers")
    for name, share in ("min_cosine", wanted.cosine), ("min_agreement", wanted.agreement):
        if share is not None and not 0 < share <= 1:
            raise InvalidArgument(
                f"{name} is above 0 and at most 1, such as 0.98, and not {share:g}"
            )
    if wanted.error is not None and not 0 <= wanted.error < math.inf:
        raise InvalidArgument(f"max_error is a number from 0, and not {wanted.error:g}")
    if options.budget <= 0:
        raise InvalidArgument("the budget must be some time, such as 10m")
    if not 0 < options.duration <= _LONGEST_TRIAL:
        raise InvalidArgument(f"a trial must take some time, and at most {_LONGEST_TRIAL} seconds")
