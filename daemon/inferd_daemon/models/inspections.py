"""Running a model once in a compiler, for its inner tensors. No engine, name or cache changes."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct

from inferd.analysis.intermediates import Selection, Survey
from inferd.errors import InvalidArgument, ResourceExhausted, RunFailed
from inferd.types import File, ModelOptions
from inferd.units import format_size
from inferd.wire.frames import Request
from inferd_daemon.ipc import payloads
from inferd_daemon.ipc.children import OnStage
from inferd_daemon.ipc.limits import check_request
from inferd_daemon.ipc.tasks import Inspect
from inferd_daemon.models.builds import Builder, run_compiler
from inferd_daemon.models.catalog import Catalog
from inferd_daemon.models.leftovers import Leftovers
from inferd_daemon.models.planning import Planner
from inferd_daemon.storage.blobs import check_files
from inferd_daemon.supervisor.processes import WorkerDied

_MOST_AT_ONCE = 8
_MOST_PATTERNS, _LONGEST_PATTERN = 256, 1024


class Inspection(Struct, frozen=True):
    call: Request
    selection: Selection
    files: tuple[File, ...]
    """The model's files. If there are none, the call names a served model."""
    options: ModelOptions | None


class Inspector:
    def __init__(
        self,
        catalog: Catalog,
        planner: Planner,
        builder: Builder,
        leftovers: Leftovers,
        scratch: Path,
        max_size: int,
    ) -> None:
        self._catalog, self._planner, self._builder = catalog, planner, builder
        self._leftovers = leftovers
        self._scratch, self._max_size = scratch, max_size
        self._running = 0

    def files(self, name: str, version: int) -> tuple[File, ...]:
        return self._catalog.registration(name).version(version).files

    @contextmanager
    def destination(self) -> Iterator[Path]:
        """A path for one inspection's tensors, in a temporary folder that is deleted afterwards."""
        if self._running == _MOST_AT_ONCE:
            raise ResourceExhausted(
                f"the daemon takes {_MOST_AT_ONCE} calls for inner tensors at once; try again later"
            )
        self._running += 1
        try:
            with TemporaryDirectory(dir=self._scratch) as folder:
                yield Path(folder, "saved")
        finally:
            self._running -= 1

    async def inspect(
        self, inspection: Inspection, chunks: AsyncIterator[bytes], saved: Path, on_stage: OnStage
    ) -> Survey:
        """Take the chunks of the call's inputs, and write the chosen tensors to `saved`."""
        call, files, options = inspection.call, inspection.files, inspection.options
        self._check(inspection)
        if not files:
            version = self._catalog.registration(call.model).version(call.version)
            files, options = version.files, options or version.options
        check_files(files)
        with self._leftovers.protecting(files):
            await payloads.spool(chunks, call.payload_size, payload := saved.with_name("inputs"))
            plan = await self._planner.plan(files, options or ModelOptions())
            task = Inspect(
                source=await self._builder.stage(plan.files, plan.precompiled),
                recipe=plan.recipe,
                model=call.model,
                inputs=call.inputs,
                payload=str(payload),
                selection=inspection.selection,
                folder=str(saved.with_name("stages")),
                saved=str(saved),
            )
            on_stage("waiting for the compiler")
            try:
                survey: Survey = await run_compiler(plan, task, Survey, on_stage)
            except WorkerDied as death:
                raise RunFailed(
                    f"the process that ran model {call.model!r} for its inner tensors {death}; "
                    "check the inputs, or try smaller ones"
                ) from None
        return survey

    def _check(self, inspection: Inspection) -> None:
        selection = inspection.selection
        check_request(inspection.call, self._max_size)
        if selection.limit > self._max_size:
            raise ResourceExhausted(
                f"the limit on inner tensors is {format_size(selection.limit)}, and the daemon's "
                f"max_request_size is {format_size(self._max_size)}; ask for no more than that"
            )
        patterns = selection.patterns
        if len(patterns) > _MOST_PATTERNS or any(len(p) > _LONGEST_PATTERN for p in patterns):
            raise InvalidArgument(
                f"give at most {_MOST_PATTERNS} patterns, of up to {_LONGEST_PATTERN} characters"
            )
