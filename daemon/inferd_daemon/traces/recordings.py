"""Captures in progress, of every kind: commanding the engines, and the spools that they write."""

import asyncio
import os
import shutil
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec.structs import replace

from inferd.analysis.trace.format import FORMAT_VERSION, Header
from inferd.errors import FailedPrecondition, Internal
from inferd.names import new_trace_id
from inferd.types import CaptureOptions
from inferd.version import __version__
from inferd_daemon.ipc.commands import CaptureFull, FlushCapture, Notice, StartCapture
from inferd_daemon.supervisor.engine import Engine, Observer
from inferd_daemon.supervisor.engines import Engines
from inferd_daemon.supervisor.processes import WorkerDied, Workers
from inferd_daemon.traces import spool
from inferd_daemon.traces.spool import Tally, WriteTrace, Written

_SAMPLE_OF_SLOW = 100


class Recording:
    """A folder of spools, and what is needed to make a trace of it."""

    def __init__(self, folder: Path, origin_ns: int, header: Header) -> None:
        self.id, self.folder, self.origin_ns, self.header = header.id, folder, origin_ns, header
        self.on_full: Callable[[], object] = lambda: None
        self.starting = asyncio.Lock()
        """A stop waits for this lock, or a slow engine could start the capture after its stop."""

    def spoil(self, problem: str) -> None:
        self.header = replace(self.header, complete=False, problem=problem)

    def tally(self) -> Tally:
        tallies = [spool.tally(folder) for folder in self.folder.glob("*/")]
        return Tally(*(sum(each[n] for each in tallies) for n in range(len(Tally._fields))))

    def is_empty(self) -> bool:
        return not any(self.folder.glob("*/*.records"))

    async def discard(self) -> None:
        await asyncio.to_thread(shutil.rmtree, self.folder, ignore_errors=True)


class Recordings(Observer):
    """Keeps recordings going through an engine's restart."""

    def __init__(self, engines: Engines, writers: Workers, max_size: int) -> None:
        self._engines, self._writers, self.max_size = engines, writers, max_size
        self._live: dict[str, tuple[Recording, StartCapture]] = {}
        engines.observers.append(self)

    def prepare(self, parent: Path, id: str = "") -> Recording:
        """A new recording, with a folder of its own in `parent`."""
        now, hello = datetime.now(UTC), self._engines.first.hello
        header = Header(
            format_version=FORMAT_VERSION,
            id=id or new_trace_id(),
            start_time=now,
            host=socket.gethostname(),
            runs=0,
            dropped_runs=0,
            complete=True,
            profiler=hello.profiler,
            versions={
                "inferd": __version__,
                "onnxruntime": hello.runtime_version,
                "linux": os.uname().release,
            },
            device={"device": "cpu", **msgspec.to_builtins(hello.cpu)},
            models=(),
            accelerators={e.device: _facts(e) for e in self._engines if e.device != "cpu"},
        )
        return Recording(parent / f"{header.id}.spool", time.monotonic_ns(), header)

    def bounded(self, options: CaptureOptions) -> CaptureOptions:
        sample = options.sample or (None if options.slower_than is None else _SAMPLE_OF_SLOW)
        return replace(options, max_size=options.max_size or self.max_size, sample=sample)

    async def start(
        self,
        recording: Recording,
        options: CaptureOptions,
        *,
        profile_loads: bool = False,
        private: bool = False,
    ) -> None:
        """Every request that arrives after this returns is seen by the recording."""
        if options.cuda_gpu_trace:
            self._require_cuda()
        recording.folder.mkdir(parents=True)
        command = StartCapture(
            recording.id, str(recording.folder), self.bounded(options), profile_loads, private
        )
        self._live[recording.id] = recording, command
        try:
            async with recording.starting:
                for engine in self._engines:
                    # One that is left out is told when it comes back.
                    if not (engine.problem or (engine.is_idle and not options.cuda_gpu_trace)):
                        await engine.ask_again(command)
        except BaseException:
            await self.flush(recording, stop=True)  # So that its folder can go.
            raise

    async def flush(self, recording: Recording, *, stop: bool) -> None:
        """Wait until the spool has every request that has been answered."""
        try:
            async with recording.starting:
                live = recording.id in self._live
            for engine in self._engines if live else ():
                await engine.ask_if_up(FlushCapture(recording.id, stop))
        finally:
            if stop and self._live.pop(recording.id, None) is not None:
                # In case a new engine has taken it up meanwhile.
                for engine in self._engines:
                    engine.tell(FlushCapture(recording.id, stop=True))

    async def write(self, recording: Recording, path: Path) -> Written:
        task = WriteTrace(str(recording.folder), recording.origin_ns, recording.header, str(path))
        try:
            written: Written = await self._writers.run(task, Written)
        except WorkerDied as death:
            raise Internal(f"the process that writes traces {death}") from None
        return written

    def engine_started(self, engine: Engine) -> None:
        for recording, command in self._live.values():
            if engine.device != "cpu":
                accelerators = recording.header.accelerators | {engine.device: _facts(engine)}
                recording.header = replace(recording.header, accelerators=accelerators)
            engine.tell(command)

    def engine_died(self, engine: Engine, how: str) -> None:
        for recording, _ in self._live.values():
            recording.spoil(f"the engine {how} during the capture")

    def engine_said(self, engine: Engine, notice: Notice) -> None:
        if isinstance(notice, CaptureFull) and notice.id in self._live:
            self._live[notice.id][0].on_full()

    def _require_cuda(self) -> None:
        if not any(engine.hello.gpu and not engine.problem for engine in self._engines):
            absent = [engine.problem for engine in self._engines if engine.hello.gpu]
            absent += [why for name, why in self._engines.absent.items() if name.startswith("cuda")]
            why = absent[0] if absent else "the daemon was started with no CUDA device"
            raise FailedPrecondition(
                f"a CUDA GPU trace needs an engine on a CUDA device, but {why}"
            )


class CallProfiles:
    def __init__(self, recordings: Recordings, scratch: Path) -> None:
        self._recordings, self._scratch = recordings, scratch

    @asynccontextmanager
    async def recording(self) -> AsyncIterator[Recording]:
        """A private recording of the one request that carries its id, apart from `trace start`."""
        recording = self._recordings.prepare(self._scratch)
        try:
            await self._recordings.start(recording, CaptureOptions(), private=True)
            yield recording
        finally:
            await self._recordings.flush(recording, stop=True)
            await recording.discard()

    async def finish(self, recording: Recording) -> bytes:
        await self._recordings.flush(recording, stop=True)
        await self._recordings.write(recording, path := recording.folder / "trace.json")
        return await asyncio.to_thread(path.read_bytes)


def _facts(engine: Engine) -> dict[str, object]:
    return {"name": engine.hello.name, **msgspec.to_builtins(engine.hello.gpu or {})}
