"""Watching a quantity, such as a process's memory, for its highest value."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import inferd


@dataclass
class Peak:
    value: int


@contextmanager
def watching(read: Callable[[], int], *, every: float) -> Iterator[Peak]:
    """Sample on a thread while the block runs. A reading that fails is raised when it ends."""
    peak, finished = Peak(read()), threading.Event()

    def sample() -> None:
        while not finished.wait(every):
            peak.value = max(peak.value, read())
        peak.value = max(peak.value, read())

    with ThreadPoolExecutor(1) as pool:
        sampler = pool.submit(sample)
        try:
            yield peak
        finally:
            finished.set()
        sampler.result()


def engine_growth(client: inferd.Client) -> Callable[[], int]:
    """Reads the bytes by which the engine has grown in RAM since now, mapped files included."""
    (engine,) = client.status().engines
    statm = Path(f"/proc/{engine.pid}/statm")

    def resident() -> int:
        return int(statm.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    baseline = resident()
    return lambda: resident() - baseline
