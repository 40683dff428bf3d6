"""Deciding which call runs next.

The scheduler has no thread: each call waits, and then runs, on its caller's thread.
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

_STARVATION_NS = 10**9
"""A priority that has been passed over for this long gets one run."""
_GONE = "the caller has gone"


class Scheduler:
    """Grants a limited number of slots, one for each run.

    A call that is suspected of a crash runs with no other run or load beside it.
    """

    def __init__(self, slots: int, max_queue: int) -> None:
        self._max_slots, self.max_queue = slots, max_queue
        self._lock = threading.Lock()
        self._running: set[Slot] = set()
        self.queues = Queues()
        self._suspects: deque[Call] = deque()
        """Suspects in order of arrival. The first may be running."""
        self._loads = 0
        self._no_suspects = threading.Condition(self._lock)
        self._clock_ns = 0
        """The `served_ns` of the model that began a run last. An idle model saves up no credit."""

    def enter(self, call: Call, may_join: bool) -> Slot | None:
        """Wait for a slot. None means that the call has already run, in a batch led by another."""
        caller, queue = call.caller, None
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
                queue = self._enqueue(call, may_join)
            timeout_ns = self._recheck(queue)
        while not caller.sleep(timeout_ns):
            with self._lock:
                timeout_ns = self._recheck(queue)
        if call.refusal:
            raise call.refusal
        return call.slot

    def leave(self, slot: Slot) -> None:
        calls, now_ns = slot.calls, monotonic_ns()
        first = calls[0]
        policy = first.runner.policy
        with self._lock:
            self._running.remove(slot)
            policy.finish(len(calls), now_ns - slot.start_ns, now_ns)
            if slot.is_typical and first.run_ns:
                size = sum([call.input_size() for call in calls])
                elapsed_ns, single_threaded = (
                    first.run_ns[1] - first.run_ns[0],
                    slot.runner is not first.runner,
                )
                policy.recent.append((size, len(calls), elapsed_ns, single_threaded))
            size = len(calls)
            for call in calls:
                call.slot = call.caller.call = None
                if call.row and (run_ns := call.run_ns):
                    call.row.count_slot(slot.start_ns - call.queued_ns, run_ns[1] - run_ns[0], size)
                    size = 0
            if slot.stopped:
                first.caller.options.terminate = False
            if first.request.suspect:
                self._suspects.popleft()
                self._no_suspects.notify_all()
            if self.queues.size or self._suspects:
                gathering = self.queues.in_batch_window(first.runner)
                self._dispatch()
                for call in gathering:
                    if call.slot is None:
                        call.caller.wake.put(False)  # It has to wake when the window closes.
        for call in calls[1:]:
            call.caller.wake.put(True)

    def hang_up(self, caller: Caller) -> None:
        """Drop a caller's call from the queue, or stop its run unless other callers share it."""
        with self._lock:
            caller.gone = True
            if (call := caller.call) is None:
                return
            if call.slot is None:
                self._refuse(call, Cancelled(_GONE))
                self._dispatch()
            elif all(each.caller.gone for each in call.slot.calls):
                call.slot.stop(Cancelled(_GONE))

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
        """Stop the runs that began too long ago, and return them, even if stopped before."""
        with self._lock:
            overdue = [slot for slot in self._running if slot.start_ns < started_before_ns]
            for slot in overdue:
                slot.stop(slot.stopped or why(slot))
            return overdue

    def _recheck(self, queue: "ModelQueue | None") -> int:
        """Dispatch, and return what is left of the queue's batch window, or 0."""
        timeout_ns = queue.batch_window_ns() if queue else 0
        self._dispatch()
        return timeout_ns

    def _enqueue(self, call: Call, may_join: bool) -> "ModelQueue":
        runner = call.runner
        call.batch_key, call.rows = batches.batch_key(call) if may_join else (None, 0)
        runner.policy.served_ns = max(runner.policy.served_ns, self._clock_ns)
        queue = self.queues.add(call)
        if queue.size > self.max_queue:
            priority = PRIORITIES[call.request.priority]
            self._refuse(queue.excess(call), overloaded(runner.name, priority, self.max_queue))
        return queue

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
        return len(self._running) < self._max_slots and not self._suspects

    def _begin(self, calls: list[Call]) -> Slot:
        policy = (runner := calls[0].runner).policy
        slot = Slot(
            calls,
            (policy.calls > 1 and policy.goes_single_threaded() and runner.single_threaded)
            or runner,
        )
        self._running.add(slot)
        policy.runs += 1
        if policy.served_ns < self._clock_ns:
            policy.served_ns = self._clock_ns
        self._clock_ns = policy.served_ns
        for call in calls:
            call.slot = slot
        return slot


class Queues:
    """A higher priority goes first. Within one, the model that has had the least time does."""

    def __init__(self) -> None:
        self.size = 0
        self._by_priority: list[dict[Runner, ModelQueue]] = [{} for _ in PRIORITIES]
        self._served_at = [0] * len(PRIORITIES)

    def add(self, call: Call) -> "ModelQueue":
        queues = self._by_priority[priority := call.request.priority]
        if not queues:
            self._served_at[priority] = monotonic_ns()
        queue = queues.get(call.runner) or queues.setdefault(
            call.runner, ModelQueue(call.runner, priority)
        )
        queue.add(call)
        self.size += 1
        return queue

    def remove(self, call: Call) -> None:
        queues = self._by_priority[call.request.priority]
        (queue := queues[call.runner]).remove(call)
        self.size -= 1
        if not queue.size:
            del queues[call.runner]

    def in_batch_window(self, runner: Runner) -> list[Call]:
        """The first call of each of a model's queues whose batch window is open."""
        queues = (each[runner] for each in self._by_priority if runner in each)
        return [queue.first() for queue in queues if queue.batch_window_ns()]

    def take(self) -> list[Call]:
        """Remove and return the calls for the next run, or none if no model has room for one."""
        now = monotonic_ns()
        for priority in self._order(now):
            queues = self._by_priority[priority].values()
            if ready := [queue for queue in queues if queue.is_ready()]:
                calls = min(ready, key=lambda queue: queue.policy.served_ns).next_batch()
                for call in calls:
                    self.remove(call)
                self._served_at[priority] = now
                return calls
        return []

    def _order(self, now: int) -> Iterator[int]:
        waiting = [priority for priority, queues in enumerate(self._by_priority) if queues]
        yield from (each for each in waiting[1:] if now - self._served_at[each] > _STARVATION_NS)
        yield from waiting


class ModelQueue:
    """The waiting calls of one priority to one model. Callers are served round-robin."""

    def __init__(self, runner: Runner, priority: int) -> None:
        self.policy, self._urgent = runner.policy, priority == 0
        self.size = 0
        self._by_caller: dict[str, list[Call]] = {}

    def add(self, call: Call) -> None:
        self._by_caller.setdefault(_caller_name(call), []).append(call)
        self.size += 1

    def remove(self, call: Call) -> None:
        """Remove a call, and move its caller to the back."""
        calls = self._by_caller.pop(_caller_name(call))
        calls.remove(call)
        if calls:
            self._by_caller[_caller_name(call)] = calls
        self.size -= 1

    def excess(self, newcomer: Call) -> Call:
        """The call to refuse when the queue is full: the last of the caller that has most in it."""
        return max([self._by_caller[_caller_name(newcomer)], *self._by_caller.values()], key=len)[
            -1
        ]

    def first(self) -> Call:
        return next(iter(self._by_caller.values()))[0]

    def is_ready(self) -> bool:
        return self.policy.has_room() and not self.batch_window_ns()

    def batch_window_ns(self) -> int:
        return 0 if self._urgent else self.policy.batch_window_ns(self.size)

    def next_batch(self) -> list[Call]:
        """The next call, and the others that can be batched with it."""
        in_order = (
            call for rank in zip_longest(*self._by_caller.values()) for call in rank if call
        )
        calls = [first := next(in_order)]
        if first.batch_key is not None:
            max_calls = self.policy.max_calls()
            if self.policy.runs and self.size <= max_calls * 3 // 2:
                max_calls = self.size  # The few left behind would wait out a whole run.
            room = self.policy.max_rows(first.input_size() // first.rows) - first.rows
            for call in in_order:
                if room <= 0 or len(calls) == max_calls:
                    break
                if call.batch_key == first.batch_key and call.rows <= room:
                    calls.append(call)
                    room -= call.rows
        return calls


def _caller_name(call: Call) -> str:
    """The calling process. For a call that came by gRPC, the daemon names the connection."""
    return call.caller.name or call.request.peer
