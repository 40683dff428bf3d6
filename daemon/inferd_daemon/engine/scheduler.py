"""Deciding whose turn it is to run. It has no thread: each call waits, and runs, on its lane's."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic_ns

from inferd.errors import Cancelled, Error
from inferd.wire.frames import PRIORITIES
from inferd_daemon.engine import batches
from inferd_daemon.engine.call import Call, Caller, Turn
from inferd_daemon.engine.queues import Line, Queues
from inferd_daemon.ipc.limits import overloaded

_GONE = "the caller has gone"


class Scheduler:
    """Lets so many runs go on at once. A suspect of a crash has no run or load beside it."""

    def __init__(self, slots: int, max_queue: int) -> None:
        self._slots, self.max_queue = slots, max_queue
        self._lock = threading.Lock()
        self._running: set[Turn] = set()
        self.queues = Queues()
        self._suspects: deque[Call] = deque()
        """The first may be running."""
        self._loads = 0
        self._no_suspects = threading.Condition(self._lock)
        self._clock_ns = 0
        """The `served_ns` of the model that began a run last. An idle model saves up no credit."""

    def enter(self, call: Call, may_join: bool) -> Turn | None:
        """Wait for a turn. None means that another call took this one along, and is done."""
        caller, line = call.caller, None
        with self._lock:
            if caller.gone:
                raise Cancelled(_GONE)
            caller.call = call
            call.runner.pacing.arrive()
            if call.request.suspect:
                self._suspects.append(call)
            elif not (self._running or self.queues.size or self._suspects):
                return self._begin([call])
            else:
                line = self._queue(call, may_join)
            patience_ns = self._look_again(line)
        while not caller.sleep(patience_ns):
            with self._lock:
                patience_ns = self._look_again(line)
        if call.refusal:
            raise call.refusal
        return call.turn

    def leave(self, turn: Turn) -> None:
        calls, now_ns = turn.calls, monotonic_ns()
        first = calls[0]
        pacing = first.runner.pacing
        with self._lock:
            self._running.remove(turn)
            pacing.finish(len(calls), now_ns - turn.start_ns, now_ns)
            if turn.is_typical and first.run_ns:
                size = sum([call.input_size() for call in calls])
                elapsed_ns, narrow = (
                    first.run_ns[1] - first.run_ns[0],
                    turn.runner is not first.runner,
                )
                pacing.recent.append((size, len(calls), elapsed_ns, narrow))
            size = len(calls)
            for call in calls:
                call.turn = call.caller.call = None
                if call.row and (run_ns := call.run_ns):
                    call.row.count_turn(turn.start_ns - call.queued_ns, run_ns[1] - run_ns[0], size)
                    size = 0
            if turn.stopped:
                first.caller.options.terminate = False
            if first.request.suspect:
                self._suspects.popleft()
                self._no_suspects.notify_all()
            if self.queues.size or self._suspects:
                held = self.queues.held(first.runner)
                self._dispatch()
                for call in held:
                    if call.turn is None:
                        call.caller.wake.put(False)  # To keep the time until its batch is due.
        for call in calls[1:]:
            call.caller.wake.put(True)

    def hang_up(self, caller: Caller) -> None:
        """Drop a caller's call from the queue, or stop its run unless others have a part in it."""
        with self._lock:
            caller.gone = True
            if (call := caller.call) is None:
                return
            if call.turn is None:
                self._refuse(call, Cancelled(_GONE))
                self._dispatch()
            elif all(each.caller.gone for each in call.turn.calls):
                call.turn.stop(Cancelled(_GONE))

    @contextmanager
    def loading(self) -> Iterator[None]:
        with self._lock:
            self._no_suspects.wait_for(lambda: not self._suspects)
            self._loads += 1
        try:
            yield
        finally:
            with self._lock:
                self._loads -= 1
                self._dispatch()

    def stop_overdue(self, started_before_ns: int, why: Callable[[Turn], Error]) -> list[Turn]:
        """Returns those runs, stopped now or earlier."""
        with self._lock:
            overdue = [turn for turn in self._running if turn.start_ns < started_before_ns]
            for turn in overdue:
                turn.stop(turn.stopped or why(turn))
            return overdue

    def _look_again(self, line: Line | None) -> int:
        """Returns how soon to do so once more, if the line's batch is being held."""
        patience_ns = line.gathering_ns() if line else 0
        self._dispatch()
        return patience_ns

    def _queue(self, call: Call, may_join: bool) -> Line:
        runner = call.runner
        call.likeness, call.rows = batches.likeness(call) if may_join else (None, 0)
        runner.pacing.served_ns = max(runner.pacing.served_ns, self._clock_ns)
        line = self.queues.add(call)
        if line.size > self.max_queue:
            priority = PRIORITIES[call.request.priority]
            self._refuse(line.excess(call), overloaded(runner.name, priority, self.max_queue))
        return line

    def _refuse(self, call: Call, why: Error) -> None:
        (self._suspects if call.request.suspect else self.queues).remove(call)
        self._no_suspects.notify_all()
        call.refusal, call.caller.call = why, None
        call.runner.pacing.calls -= 1
        call.caller.wake.put(True)

    def _dispatch(self) -> None:
        if self._suspects and not (self._running or self._loads):
            self._begin([self._suspects[0]]).calls[0].caller.wake.put(True)
        while self._is_free() and (calls := self.queues.take()):
            self._begin(calls)
            calls[0].caller.wake.put(True)

    def _is_free(self) -> bool:
        return len(self._running) < self._slots and not self._suspects

    def _begin(self, calls: list[Call]) -> Turn:
        pacing = (runner := calls[0].runner).pacing
        turn = Turn(calls, (pacing.calls > 1 and pacing.goes_narrow() and runner.narrow) or runner)
        self._running.add(turn)
        pacing.runs += 1
        if pacing.served_ns < self._clock_ns:
            pacing.served_ns = self._clock_ns
        self._clock_ns = pacing.served_ns
        for call in calls:
            call.turn = turn
        return turn
