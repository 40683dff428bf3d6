"""`trace start` and `stop`: captures, each of which ends as a stored trace.

One runs at a time, but one with `slower_than` is meant to be left on, so another may run beside it.
"""

import asyncio
import re
import secrets
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from inferd.errors import Error, FailedPrecondition, Internal, InvalidArgument, NotFound
from inferd.types import Capture, CaptureOptions
from inferd_daemon.ipc.channel import explain
from inferd_daemon.logs import log
from inferd_daemon.traces.recordings import Recording, Recordings
from inferd_daemon.traces.store import TraceStore

_SMALLEST = 4096
_ID = re.compile("[A-Za-z0-9-]{0,64}")


class CaptureControl:
    def __init__(
        self, recordings: Recordings, store: TraceStore, scratch: Path, group: asyncio.TaskGroup
    ) -> None:
        self._recordings, self._store, self._scratch, self._group = (
            recordings,
            store,
            scratch,
            group,
        )
        self._running: dict[str, Recording] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._unstopped: list[str] = []
        """For a `stop` that names none: those running or ended by themselves, oldest first."""
        self._finishing: dict[str, asyncio.Task[tuple[Capture, Exception | None]]] = {}

    def recover(self) -> None:
        """Store what the captures of a daemon that died had recorded."""
        for capture in self._store.captures():
            if capture.state == "recording":
                recording = self._store.recording(capture.id)
                recording.spoil("the daemon died during the capture")
                self._store.update(capture, recording)
                self._begin_finishing(recording)

    def running(self) -> tuple[Capture, ...]:
        return tuple(self._describe(self._store.get(id)) for id in self._running)

    def list(self) -> list[Capture]:
        return [self._describe(capture) for capture in self._store.captures()]

    async def start(self, options: CaptureOptions, id: str) -> Capture:
        _check(options)
        if not _ID.fullmatch(id):
            raise InvalidArgument(
                f"a capture's id is up to 64 letters, digits and dashes: {id!r:.80}"
            )
        running = [each.header for each in self._running.values()]
        watches = [options.slower_than, *(each.slower_than for each in running)]
        if len(running) > 1 or watches == [None, None]:
            raise FailedPrecondition(
                f"capture {running[-1].id} is running, and only one runs at a time, or two if one "
                "of them has --slower-than; end it with `infer-ctl trace stop`"
            )
        if any(capture.id == id for capture in self._store.captures()):
            raise FailedPrecondition(f"there is a trace {id} already")
        recording = self._recordings.prepare(self._store.folder, id)
        options = self._recordings.bounded(options)
        recording.header = replace(
            recording.header, sample=options.sample or 1, slower_than=options.slower_than
        )
        capture = Capture(
            id=recording.id,
            state="recording",
            options=options,
            start_time=recording.header.start_time,
        )
        self._store.add(capture, recording)
        self._running[recording.id] = recording
        self._unstopped = list(self._running)
        recording.on_full = lambda: self._end(recording)
        try:
            await self._recordings.start(recording, options)
        except BaseException:
            if self._is_running(recording):
                del self._running[recording.id]
                self._claim(recording.id)
                self._store.remove(recording.id)
            raise
        if options.duration and self._is_running(recording):
            loop = asyncio.get_running_loop()
            self._timers[recording.id] = loop.call_later(options.duration, recording.on_full)
        log.info("trace started", trace=capture.id, models=list(options.models))
        return capture

    async def stop(self, id: str = "") -> Capture:
        id = id or next(reversed(self._unstopped), "")
        if not id:
            raise FailedPrecondition(
                "no capture is running; start one with `infer-ctl trace start`"
            )
        if recording := self._running.get(id):
            self._end(recording)
        self._claim(id)
        return await self._settled(id)

    def release(self, capture: Capture) -> None:
        """End a capture whose lease has ended, unless it is over already."""
        running = self._running.get(capture.id)
        if running and running.header.start_time == capture.start_time:
            self._end(running)
            self._claim(capture.id)

    async def open(self, id: str) -> BinaryIO:
        """Open a trace's file, or for the running capture a snapshot of it."""
        if recording := self._running.get(id):
            snapshot = self._scratch / f"{secrets.token_hex(8)}.json"
            try:
                await self._recordings.flush(recording, stop=False)
                await self._recordings.write(recording, snapshot)
                if self._is_running(recording):  # If not, its spool may have gone meanwhile.
                    return snapshot.open("rb")
            except Error:
                if self._is_running(recording):
                    raise
            finally:
                snapshot.unlink(missing_ok=True)
        if (await self._settled(id)).state == "failed":  # Its spool is still there.
            self._begin_finishing(self._store.recording(id))
            _, error = await asyncio.shield(self._finishing[id])
            if error:
                kind = type(error) if isinstance(error, Error) else Internal
                raise kind(f"trace {id} cannot be written: {error}")
        try:
            return self._store.path(id).open("rb")
        except FileNotFoundError:
            raise NotFound(f"the file of trace {id} is gone from the daemon's state_dir") from None

    async def remove(self, id: str) -> None:
        if id in self._running:
            raise FailedPrecondition(f"capture {id} is running; end it with `infer-ctl trace stop`")
        await self._settled(id)
        self._store.remove(id)
        self._claim(id)

    async def close(self) -> None:
        """Store the running captures, and wait for every trace that is being written."""
        for recording in list(self._running.values()):
            self._end(recording)
        if self._finishing:
            await asyncio.wait(self._finishing.values())

    def _is_running(self, recording: Recording) -> bool:
        return self._running.get(recording.id) is recording

    def _claim(self, id: str) -> None:
        self._unstopped = [each for each in self._unstopped if each != id]

    def _end(self, recording: Recording) -> None:
        if self._is_running(recording):
            del self._running[recording.id]
            if timer := self._timers.pop(recording.id, None):
                timer.cancel()
            self._begin_finishing(recording)

    def _begin_finishing(self, recording: Recording) -> None:
        if recording.id not in self._finishing:
            self._finishing[recording.id] = self._group.create_task(self._finish(recording))

    async def _finish(self, recording: Recording) -> tuple[Capture, Exception | None]:
        """Write a capture's trace. Return the capture, and the error if that failed."""
        error = None
        capture, path = self._store.get(recording.id), self._store.path(recording.id)
        end_time = capture.end_time or datetime.now(UTC)
        try:
            await self._recordings.flush(recording, stop=True)
            written = await self._recordings.write(recording, path)
            tally, problem = written.tally, written.problem
            capture = replace(
                capture, state="incomplete" if problem else "complete", problem=problem
            )
            log.info("trace stored", trace=capture.id, runs=tally.runs, path=str(path))
        except Exception as exception:  # Even a bug here must not end the daemon.
            error = exception if isinstance(exception, OSError) else explain(exception)
            tally, capture = recording.tally(), replace(capture, state="failed", problem=str(error))
            log.error("cannot write a trace", trace=capture.id, reason=str(error))
        capture = replace(capture, end_time=end_time, **tally._asdict())
        if self._store.update(capture, recording) and capture.state != "failed":
            await recording.discard()
        del self._finishing[recording.id]
        self._store.expire()
        return capture, error

    async def _settled(self, id: str) -> Capture:
        if task := self._finishing.get(id):
            return (await asyncio.shield(task))[0]
        return self._store.get(id)

    def _describe(self, capture: Capture) -> Capture:
        if capture.state != "recording":
            return capture
        recording = self._store.recording(capture.id)
        if problem := recording.header.problem:  # It is being recovered, and a pull waits for that.
            capture = replace(capture, state="incomplete", problem=problem)
        return replace(capture, **recording.tally()._asdict())


def _check(options: CaptureOptions) -> None:
    if options.max_size is not None and options.max_size < _SMALLEST:
        raise InvalidArgument(f"a capture's max_size must be at least {_SMALLEST} bytes")
    for name in ("duration", "runs", "sample"):
        if (value := getattr(options, name)) is not None and value <= 0:
            raise InvalidArgument(f"a capture's {name} must be more than 0")
    if options.slower_than is not None and options.slower_than < 0:
        raise InvalidArgument("a capture's slower_than cannot be negative")
