"""Memory and descriptors. A new process starts afresh, so only the last one's life is judged."""

import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

from harness import memory_of


class Reading(NamedTuple):
    memory: float
    descriptors: float


class Gauge:
    def __init__(self, name):
        self.name, self._pid, self._readings = name, None, []
        self._born = self._age = 0.0

    def read(self, pid):
        if pid != self._pid:
            self._pid, self._born, self._readings = pid, time.monotonic(), []
        with suppress(OSError):
            descriptors = len(list(Path(f"/proc/{pid}/fd").iterdir()))
            self._readings.append(Reading(memory_of(pid), descriptors))
            self._age = time.monotonic() - self._born

    def judge(self, board, growth):
        """The first third is warm-up. The others' medians hide what comes and goes with a call."""
        third = len(self._readings) // 3
        before, after = (
            Reading(*map(median, zip(*part, strict=True)))
            for part in (self._readings[third:-third], self._readings[-third:])
        )
        memory = f"{before.memory / 1e6:.1f} -> {after.memory / 1e6:.1f} MB"
        descriptors = f"{before.descriptors:.0f} -> {after.descriptors:.0f} descriptors"
        if after.memory > before.memory + growth.memory:
            board.violate("memory grows", f"in the {self.name}, {memory}")
        if after.descriptors > before.descriptors + growth.descriptors:
            board.violate("descriptors grow", f"in the {self.name}, {descriptors}")
        return f"{memory}, {descriptors}, in a life of {self._age:.0f} s"
