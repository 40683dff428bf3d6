"""Deciding which call runs next.

The scheduler has no thread: each call waits, and then runs, on its caller's thread.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import zip_longest
from time import monotonic, monotonic_ns

from inferd.errors import Cancelled, Error
from inferd.wire.frames import HIGH, PRIORITIES
from inferd_daemon.ipc.counters import Work, WorkInProgress
from inferd_daemon.ipc.limits import overloaded
from inferd_daemon.runtime import batches
from inferd_daemon.runtime.calls import Call, Caller, Slot
from inferd_daemon.runtime.runner import Runner

_STARVATION_NS = 10**9
"""A priority that has been passed over for this long gets one run."""
_GONE = "the caller has gone"


class Scheduler:
    """Grants a limited number of slots, one for each run.

    A call or a load that is suspected of a crash runs with no other run or load beside it.
    """

    def __init__(self, slots: int, max_queue: int, work: WorkInProgress | None = None) -> None:
        self._max_slots, self.max_queue = slots, max_queue
        self._lock = threading.Lock()
        self._running: set[Slot] = set()
        self.queues = Queues()
        self._suspects: deque[object] = deque()
        """Suspect calls, and tokens for suspect loads, in order. The first may be running."""
        self._ahead: set[Slot] = set()
        """The runs that the first suspect found. Others may start for as long as one goes on."""
        self._isolated: set[int] = set()
        self._isolated_until = 0.0
        self._loads = 0
        self._changed = threading.Condition(self._lock)
        self._cells = (work or WorkInProgress.scratch()).cells
        self._free_cells = list(range(len(self._cells)))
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
                call.work, call.is_alone = Work.SUSPECT_CALL, True
            elif self._isolated:
                call.is_alone = self._is_isolated(call.runner.tag + call.work)
            if call.is_alone:
                self._add_suspect(call)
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
            if self._ahead:
                self._ahead.discard(slot)
            self._cells[slot.cell] = 0
            self._free_cells.append(slot.cell)
            policy.finish(slot, now_ns)
            size = len(calls)
            for call in calls:
                call.slot = call.caller.call = None
                if call.row and (run_ns := call.run_ns):
                    call.row.count_slot(slot.start_ns - call.queued_ns, run_ns[1] - run_ns[0], size)
                    size = 0
            if slot.stopped:
                first.caller.options.terminate = False
            if self._suspects:
                if first.is_alone:
                    self._suspects.popleft()
                self._changed.notify_all()
            if self.queues.size or self._suspects:
                gathering = self.queues.in_batch_window(first.runner)
                self._dispatch(first.runner.name)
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

    def under_way(self) -> list[Call]:
        """The calls that are running or waiting."""
        with self._lock:
            return [*(call for slot in self._running for call in slot.calls), *self.queues]

    def isolate(self, suspects: Iterable[int], seconds: float) -> None:
        with self._lock:
            self._isolated, self._isolated_until = set(suspects), monotonic() + seconds

    @contextmanager
    def loading(self, tag: int) -> Iterator[Callable[[Work], None]]:
        """Wait until a load may begin. Yields a function that notes what it goes on to do."""
        token = object()

        def may_begin() -> bool:
            if not is_alone:  # It leaves cells for the runs.
                return not self._suspects and len(self._free_cells) > self._max_slots
            return self._suspects[0] is token and not (self._running or self._loads)

        def note(work: Work) -> None:
            self._cells[cell] = tag + work

        with self._lock:
            if is_alone := self._is_isolated(tag + Work.LOAD):
                self._add_suspect(token)
            self._changed.wait_for(may_begin)
            self._loads, cell = self._loads + 1, self._free_cells.pop()
        try:
            note(Work.LOAD)
            yield note
            self._isolated.discard(tag + Work.LOAD)
        finally:
            with self._lock:
                self._loads, self._cells[cell] = self._loads - 1, 0
                self._free_cells.append(cell)
                if is_alone:
                    self._suspects.popleft()
                self._changed.notify_all()
                self._dispatch()

    def stop_overdue(self, started_before_ns: int, why: Callable[[Slot], Error]) -> list[Slot]:
        """Stop the runs that began too long ago, and return them, even if stopped before."""
        with self._lock:
            overdue = [slot for slot in self._running if slot.start_ns < started_before_ns]
            for slot in overdue:
                slot.stop(slot.stopped or why(slot))
            return overdue

    def _add_suspect(self, suspect: object) -> None:
        if not self._suspects:
            self._ahead = self._running.copy()
        self._suspects.append(suspect)

    def _is_isolated(self, work: int) -> bool:
        if monotonic() > self._isolated_until:
            self._isolated.clear()
        return work in self._isolated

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
        (self._suspects if call.is_alone else self.queues).remove(call)
        self._changed.notify_all()
        call.refusal, call.caller.call = why, None
        call.runner.policy.calls -= 1
        call.caller.wake.put(True)

    def _dispatch(self, ended: str = "") -> None:
        """Grant the free slots. `ended` is the model whose run has just left one."""
        is_quiet = self._suspects and not (self._running or self._loads)
        if is_quiet and isinstance(suspect := self._suspects[0], Call):
            self._begin([suspect])
            suspect.caller.wake.put(True)
        while self._is_free() and (calls := self.queues.take()):
            for call in calls:
                call.behind = ended
            self._begin(calls)
            calls[0].caller.wake.put(True)

    def _is_free(self) -> bool:
        return len(self._running) < self._max_slots and (not self._suspects or bool(self._ahead))

    def _begin(self, calls: list[Call]) -> Slot:
        policy = (runner := (first := calls[0]).runner).policy
        copy = policy.calls > 1 and policy.goes_single_threaded(first) and runner.single_threaded
        slot = Slot(calls, copy or runner, cell := self._free_cells.pop())
        self._cells[cell] = runner.tag + first.work
        self._running.add(slot)
        policy.running.append(slot)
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

    def __iter__(self) -> Iterator[Call]:
        queues = (queue for each in self._by_priority for queue in each.values())
        return (call for queue in queues for call in queue.in_order())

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
            if ready := [(queue, call) for queue in queues if (call := queue.next_call())]:
                queue, first = min(ready, key=lambda pair: pair[0].policy.served_ns)
                calls = queue.batch_for(first)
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
        self.policy, self._urgent = runner.policy, priority == HIGH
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

    def batch_window_ns(self) -> int:
        return 0 if self._urgent else self.policy.batch_window_ns(self.size)

    def next_call(self) -> Call | None:
        """The first call that may run now. One that has to wait holds up only those of its size."""
        is_gathering, waiting = bool(self.batch_window_ns()), set[int]()
        for call in self.in_order():
            if call.size_class() not in waiting:
                if self.policy.may_run(call, is_gathering):
                    return call
                waiting.add(call.size_class())
        return None

    def batch_for(self, first: Call) -> list[Call]:
        """A call, and the others that can be batched with it."""
        calls, policy = [first], self.policy
        if first.batch_key is not None and policy.is_worth_batching(first):
            max_calls = policy.max_calls(first)
            if policy.running and self.size <= max_calls * 3 // 2:
                max_calls = self.size  # The few left behind would wait out a whole run.
            room = policy.max_rows(first.input_size() // first.rows) - first.rows
            for call in self.in_order():
                if room <= 0 or len(calls) == max_calls:
                    break
                fits = call.batch_key == first.batch_key and call.rows <= room
                if fits and call is not first and policy.may_share_a_run(first, call):
                    calls.append(call)
                    room -= call.rows
        return calls

    def in_order(self) -> Iterator[Call]:
        return (call for rank in zip_longest(*self._by_caller.values()) for call in rank if call)


def _caller_name(call: Call) -> str:
    """The calling process. For a call that came by gRPC, the daemon names the connection."""
    return call.caller.name or call.request.peer
