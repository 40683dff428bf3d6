"""The timing loop that `bench` and `compare` share."""

import time
from collections.abc import Iterator


class CallTimer:
    """Times each pass through `for _ in timer`, until a period of `time.perf_counter` is over.

    Only the passes that end within the period count, so those before it are a warm-up. With
    `finish_last`, the pass that is under way at the end counts too, and there is at least one.
    """

    def __init__(self, start: float, duration: float, *, finish_last: bool = False) -> None:
        self._start, self._end, self._finish_last = start, start + duration, finish_last
        self._refused = False
        self.times: list[float] = []
        self.refusals = 0

    def __iter__(self) -> Iterator[None]:
        while (before := time.perf_counter()) < self._end or (self._finish_last and not self.times):
            self._refused = False
            yield
            after = time.perf_counter()
            if self._refused:
                self.refusals += before > self._start
            elif self._start < after and (after <= self._end or self._finish_last):
                self.times.append(after - before)

    def refuse(self) -> None:
        """Count the current pass as a refusal, and leave its time out."""
        self._refused = True
