"""Running a call when its turn comes: by itself, or with those that waited beside it."""

import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic_ns
from typing import Any

from inferd.errors import Error
from inferd_daemon.engine import batches
from inferd_daemon.engine.call import Call, Turn
from inferd_daemon.engine.recovery import Recovery
from inferd_daemon.engine.scheduler import Scheduler
from inferd_daemon.engine.watch import new_id, probe
from inferd_daemon.ipc.records import Batch


class Dispatcher:
    def __init__(self, scheduler: Scheduler, recovery: Recovery) -> None:
        self._scheduler, self._recovery = scheduler, recovery

    def run(self, call: Call) -> list[Any]:
        """The outputs. The calls of a batch that fails run again singly, each to its own end."""
        queued_ns, may_join = monotonic_ns(), True
        while call.results is None:
            call.queue_ns = queued_ns, queued_ns
            if turn := self._scheduler.enter(call, may_join=may_join):
                try:
                    if len(turn.calls) == 1:
                        call.batch = None
                        return self._run(turn, call.feed)
                    self._run_batch(turn)
                finally:
                    self._scheduler.leave(turn)
            may_join = False
        return call.results

    def run_suspect(self, call: Call, announce: Callable[[], None]) -> list[Any]:
        """The turn goes on until `dismiss`, or the call would be blamed for the next crash."""
        call.queue_ns = (queued_ns := monotonic_ns()), queued_ns
        turn = self._scheduler.enter(call, may_join=False)
        assert turn
        with suppress(OSError):  # If the caller has gone, the run stops at once.
            announce()
        return self._run(turn, call.feed)

    def dismiss(self, suspect: Call) -> None:
        if suspect.turn:
            self._scheduler.leave(suspect.turn)

    def _run_batch(self, turn: Turn) -> None:
        calls = turn.calls
        batch = Batch(new_id(), len(calls), threading.get_native_id())
        for call in calls:
            call.batch = batch
        with suppress(Error, MemoryError):
            batches.part(calls, self._run(turn, batches.join(calls)))

    def _run(self, turn: Turn, feed: dict[str, Any]) -> list[Any]:
        calls = turn.calls
        runner, names = calls[0].runner, calls[0].names
        size, watched = 0, False
        for call in calls:
            size += call.input_size()
            watched = watched or call.watch is not None
        turn_ns = start_ns = monotonic_ns()
        if profiled := watched and probe(calls, size):
            runner, start_ns = profiled.runner, monotonic_ns()
            turn.use(profiled.options)
        try:
            try:
                values = runner.run(names, feed, turn.options)
            except Error as error:
                if turn.stopped or len(calls) > 1 or not self._recovery.is_worth_retrying(error):
                    raise turn.stopped or error from None
                values = runner.run(names, feed, turn.options)
        finally:
            run_ns = start_ns, monotonic_ns()
            for call in calls:
                assert call.queue_ns
                call.queue_ns, call.run_ns = (call.queue_ns[0], turn_ns), run_ns
        if not profiled:
            runner.recent.append((size, run_ns[1] - start_ns))
        return values
