"""Running a call when its turn comes: by itself, or with those that waited beside it."""

import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic_ns
from typing import Any, NamedTuple

import onnxruntime

from inferd.errors import Error
from inferd_daemon.ipc.records import Batch, Profile
from inferd_daemon.runtime import batches
from inferd_daemon.runtime.calls import Call, Slot, new_id
from inferd_daemon.runtime.runner import Runner
from inferd_daemon.runtime.scheduler import Scheduler

_SWEEP_NS = 250_000_000
"""How long a thread may run models before it has the profiler sweep up after them."""


class Probe(NamedTuple):
    """How to make one profiled run."""

    twin: Runner | None
    """The session to run, if not the usual one."""
    options: onnxruntime.RunOptions
    finish: Callable[[int, int], Profile]
    """Takes the run's start and end."""


class Dispatcher:
    """A call may come back with its turn still running. Once it is answered, `dismiss` it."""

    def __init__(
        self,
        scheduler: Scheduler,
        is_worth_retrying: Callable[[Error], bool],
        sweep: Callable[[], None] = lambda: None,
        probe: Callable[[list[Call], bool], Probe | None] = lambda *_: None,
    ) -> None:
        self._scheduler, self._is_worth_retrying = scheduler, is_worth_retrying
        self._sweep, self._probe = sweep, probe

    def run(self, call: Call) -> list[Any]:
        """The outputs. The calls of a batch that fails run again singly, each to its own end."""
        call.queued_ns = monotonic_ns()
        turn = self._scheduler.enter(call, True)
        if turn is None or len(turn.calls) > 1:
            if turn:
                self._run_batch(turn)
            if call.results is not None:
                return call.results
            call.batch, turn = None, self._scheduler.enter(call, False)
            assert turn
        values = self._run(turn, call.feed)
        if self._scheduler.queues.size:  # If not, the answer is more urgent than the bookkeeping.
            self._scheduler.leave(turn)
        return values

    def run_suspect(self, call: Call, announce: Callable[[], None]) -> list[Any]:
        """Its turn lasts until it is answered, or it would be blamed for the next crash."""
        call.queued_ns = monotonic_ns()
        turn = self._scheduler.enter(call, False)
        assert turn
        with suppress(OSError):  # If the caller has gone, the run stops at once.
            announce()
        return self._run(turn, call.feed)

    def dismiss(self, call: Call) -> None:
        if call.turn:
            self._scheduler.leave(call.turn)

    def _run_batch(self, turn: Slot) -> None:
        calls = turn.calls
        try:
            batch = Batch(new_id(), len(calls), threading.get_native_id())
            for call in calls:
                call.batch = batch
            with suppress(Error, MemoryError):
                batches.part(calls, self._run(turn, batches.join(calls)))
        finally:
            self._scheduler.leave(turn)

    def _run(self, turn: Slot, feed: dict[str, Any]) -> list[Any]:
        calls, runner = turn.calls, turn.runner
        caller = (first := calls[0]).caller
        profiled = None
        if first.watch or len(calls) > 1:
            profiled = self._probe(calls, runner is not first.runner)
        if profiled:
            runner = profiled.twin or runner
            turn.use(profiled.options)
        # A profiled run would sweep too, but count the time as its first operator's.
        if caller.unswept_ns > (0 if profiled else _SWEEP_NS):
            caller.unswept_ns = 0
            with suppress(Exception):
                self._sweep()
        start_ns = monotonic_ns()
        try:
            try:
                return runner.run(first.names, feed, turn.options, first.keep)
            except Error as error:
                turn.is_typical = False
                if turn.stopped or len(calls) > 1 or not self._is_worth_retrying(error):
                    raise turn.stopped or error from None
                return runner.run(first.names, feed, turn.options, first.keep)
        finally:
            run_ns = start_ns, monotonic_ns()
            if not profiled:
                caller.unswept_ns += run_ns[1] - start_ns
            for call in calls:
                call.turn_ns, call.run_ns = turn.start_ns, run_ns
