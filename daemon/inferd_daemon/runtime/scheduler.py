"""Deciding whose turn it is to run. It has no thread: each call waits, and runs, on its lane's.

The calls that wait, and which of them go next.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import zip_longest
from time import monotonic_ns

from inferd.errors import Cancelled, Error
from inferd.wire.frames import PRIORITIES
from inferd_daemon.ipc.limits import overloaded
from inferd_daemon.runtime import batches
from inferd_daemon.runtime.calls import Call, Caller, Slot
from inferd_daemon.runtime.runner import Runner

_PATIENCE_NS = 10**9
"""A priority that has been passed over for so long gets one turn."""


def slots_for(kind: str, cores: int) -> int:
    """How many runs may go on at once."""
    return {
        "cpu": max(2, cores),  # With one, a long run would hold up every other model.
        "cuda": 2,  # One copies while the other computes.
        "webgpu": 1,  # Its sessions share one queue of commands.
    }[kind]


class ModelQueue:
    """The calls of one priority to one model. Their callers take turns."""

    def __init__(self, runner: Runner, priority: int) -> None:
        self.policy, self._urgent = runner.policy, priority == 0
        self.size = 0
        self._by_caller: dict[str, list[Call]] = {}

    def add(self, call: Call) -> None:
        self._by_caller.setdefault(_who(call), []).append(call)
        self.size += 1

    def remove(self, call: Call) -> None:
        """Its caller goes to the back."""
        calls = self._by_caller.pop(_who(call))
        calls.remove(call)
        if calls:
            self._by_caller[_who(call)] = calls
        self.size -= 1

    def excess(self, newcomer: Call) -> Call:
        """The call to refuse when the line is too long: the last of whoever has most in it."""
        return max([self._by_caller[_who(newcomer)], *self._by_caller.values()], key=len)[-1]

    def first(self) -> Call:
        return next(iter(self._by_caller.values()))[0]

    def is_ready(self) -> bool:
        return self.policy.has_room() and not self.gathering_ns()

    def gathering_ns(self) -> int:
        return 0 if self._urgent else self.policy.gathering_ns(self.size)

    def next_batch(self) -> list[Call]:
        """The call whose turn it is, and those that it can take along."""
        in_turn = (call for rank in zip_longest(*self._by_caller.values()) for call in rank if call)
        calls = [first := next(in_turn)]
        if first.batch_key is not None:
            most_calls = self.policy.most_calls()
            if self.policy.runs and self.size <= most_calls * 3 // 2:
                most_calls = self.size  # The few left behind would wait out a whole run.
            room = self.policy.most_rows(first.input_size() // first.rows) - first.rows
            for call in in_turn:
                if room <= 0 or len(calls) == most_calls:
                    break
                if call.batch_key == first.batch_key and call.rows <= room:
                    calls.append(call)
                    room -= call.rows
        return calls


class Queues:
    """A higher priority goes first. Within one, the model that has had the least time does."""

    def __init__(self) -> None:
        self.size = 0
        self._lines: list[dict[Runner, ModelQueue]] = [{} for _ in PRIORITIES]
        self._served_at = [0] * len(PRIORITIES)

    def add(self, call: Call) -> ModelQueue:
        lines = self._lines[priority := call.request.priority]
        if not lines:
            self._served_at[priority] = monotonic_ns()
        line = lines.get(call.runner) or lines.setdefault(
            call.runner, ModelQueue(call.runner, priority)
        )
        line.add(call)
        self.size += 1
        return line

    def remove(self, call: Call) -> None:
        lines = self._lines[call.request.priority]
        (line := lines[call.runner]).remove(call)
        self.size -= 1
        if not line.size:
            del lines[call.runner]

    def held(self, runner: Runner) -> list[Call]:
        """A call from each of a model's lines whose batch is being held."""
        lines = (lines[runner] for lines in self._lines if runner in lines)
        return [line.first() for line in lines if line.gathering_ns()]

    def take(self) -> list[Call]:
        """The calls for the next run. There are none if each model with a line is fully busy."""
        now = monotonic_ns()
        for priority in self._order(now):
            lines = self._lines[priority].values()
            if ready := [line for line in lines if line.is_ready()]:
                calls = min(ready, key=lambda line: line.policy.served_ns).next_batch()
                for call in calls:
                    self.remove(call)
                self._served_at[priority] = now
                return calls
        return []

    def _order(self, now: int) -> Iterator[int]:
        waiting = [priority for priority, lines in enumerate(self._lines) if lines]
        yield from (each for each in waiting[1:] if now - self._served_at[each] > _PATIENCE_NS)
        yield from waiting


def _who(call: Call) -> str:
    """The calling process. For a call that came by gRPC, the daemon names the connection."""
    return call.caller.name or call.request.peer


_GONE = "the caller has gone"


class Scheduler:
    """Lets so many runs go on at once. A suspect of a crash has no run or load beside it."""

    def __init__(self, slots: int, max_queue: int) -> None:
        self._slots, self.max_queue = slots, max_queue
        self._lock = threading.Lock()
        self._running: set[Slot] = set()
        self.queues = Queues()
        self._suspects: deque[Call] = deque()
        """The first may be running."""
        self._loads = 0
        self._no_suspects = threading.Condition(self._lock)
        self._clock_ns = 0
        """The `served_ns` of the model that began a run last. An idle model saves up no credit."""

    def enter(self, call: Call, may_join: bool) -> Slot | None:
        """Wait for a turn. None means that another call took this one along, and is done."""
        caller, line = call.caller, None
        with self._lock:
            if caller.gone:
                raise Cancelled(_GONE)
            caller.call = call
            call.runner.policy.arrive()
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

    def leave(self, turn: Slot) -> None:
        calls, now_ns = turn.calls, monotonic_ns()
        first = calls[0]
        policy = first.runner.policy
        with self._lock:
            self._running.remove(turn)
            policy.finish(len(calls), now_ns - turn.start_ns, now_ns)
            if turn.is_typical and first.run_ns:
                size = sum([call.input_size() for call in calls])
                elapsed_ns, single_threaded = (
                    first.run_ns[1] - first.run_ns[0],
                    turn.runner is not first.runner,
                )
                policy.recent.append((size, len(calls), elapsed_ns, single_threaded))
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

    def stop_overdue(self, started_before_ns: int, why: Callable[[Slot], Error]) -> list[Slot]:
        """Returns those runs, stopped now or earlier."""
        with self._lock:
            overdue = [turn for turn in self._running if turn.start_ns < started_before_ns]
            for turn in overdue:
                turn.stop(turn.stopped or why(turn))
            return overdue

    def _look_again(self, line: ModelQueue | None) -> int:
        """Returns how soon to do so once more, if the line's batch is being held."""
        patience_ns = line.gathering_ns() if line else 0
        self._dispatch()
        return patience_ns

    def _queue(self, call: Call, may_join: bool) -> ModelQueue:
        runner = call.runner
        call.batch_key, call.rows = batches.batch_key(call) if may_join else (None, 0)
        runner.policy.served_ns = max(runner.policy.served_ns, self._clock_ns)
        line = self.queues.add(call)
        if line.size > self.max_queue:
            priority = PRIORITIES[call.request.priority]
            self._refuse(line.excess(call), overloaded(runner.name, priority, self.max_queue))
        return line

    def _refuse(self, call: Call, why: Error) -> None:
        (self._suspects if call.request.suspect else self.queues).remove(call)
        self._no_suspects.notify_all()
        call.refusal, call.caller.call = why, None
        call.runner.policy.calls -= 1
        call.caller.wake.put(True)

    def _dispatch(self) -> None:
        if self._suspects and not (self._running or self._loads):
            self._begin([self._suspects[0]]).calls[0].caller.wake.put(True)
        while self._is_free() and (calls := self.queues.take()):
            self._begin(calls)
            calls[0].caller.wake.put(True)

    def _is_free(self) -> bool:
        return len(self._running) < self._slots and not self._suspects

    def _begin(self, calls: list[Call]) -> Slot:
        policy = (runner := calls[0].runner).policy
        turn = Slot(
            calls,
            (policy.calls > 1 and policy.goes_single_threaded() and runner.single_threaded)
            or runner,
        )
        self._running.add(turn)
        policy.runs += 1
        if policy.served_ns < self._clock_ns:
            policy.served_ns = self._clock_ns
        self._clock_ns = policy.served_ns
        for call in calls:
            call.turn = turn
        return turn
