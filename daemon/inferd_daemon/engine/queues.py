"""The calls that wait, and which of them go next."""

from collections.abc import Iterator
from itertools import zip_longest
from time import monotonic_ns

from inferd.wire.frames import PRIORITIES
from inferd_daemon.engine.call import Call
from inferd_daemon.engine.runner import Runner

_PATIENCE_NS = 10**9
"""A priority that has been passed over for so long gets one turn."""


class Line:
    """The calls of one priority to one model. Their callers take turns."""

    def __init__(self, runner: Runner, priority: int) -> None:
        self.pacing, self._urgent = runner.pacing, priority == 0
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
        return self.pacing.has_room() and not self.gathering_ns()

    def gathering_ns(self) -> int:
        return 0 if self._urgent else self.pacing.gathering_ns(self.size)

    def next_batch(self) -> list[Call]:
        """The call whose turn it is, and those that it can take along."""
        in_turn = (call for rank in zip_longest(*self._by_caller.values()) for call in rank if call)
        calls = [first := next(in_turn)]
        if first.likeness is not None:
            most_calls = self.pacing.most_calls()
            if self.pacing.runs and self.size <= most_calls * 3 // 2:
                most_calls = self.size  # The few left behind would wait out a whole run.
            room = self.pacing.most_rows(first.input_size() // first.rows) - first.rows
            for call in in_turn:
                if room <= 0 or len(calls) == most_calls:
                    break
                if call.likeness == first.likeness and call.rows <= room:
                    calls.append(call)
                    room -= call.rows
        return calls


class Queues:
    """A higher priority goes first. Within one, the model that has had the least time does."""

    def __init__(self) -> None:
        self.size = 0
        self._lines: list[dict[Runner, Line]] = [{} for _ in PRIORITIES]
        self._served_at = [0] * len(PRIORITIES)

    def add(self, call: Call) -> Line:
        lines = self._lines[priority := call.request.priority]
        if not lines:
            self._served_at[priority] = monotonic_ns()
        line = lines.get(call.runner) or lines.setdefault(call.runner, Line(call.runner, priority))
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
                calls = min(ready, key=lambda line: line.pacing.served_ns).next_batch()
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
