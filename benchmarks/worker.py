"""A contender's client in a process of its own, which times calls when told to.

The driver writes a number of calls on a line, and the worker answers with a line of JSON: their
times. Tensors travel as .npz files, because the two ends may have different numpy versions. A
worker stops when its input closes, so it never outlives its driver.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from contenders import CONTENDERS, Call, Tensors
from failures import BenchmarkError

STOP_TIMEOUT_S = 30


@dataclass(frozen=True)
class Worker:
    """The driver's end."""

    contender: str
    _process: subprocess.Popen[bytes]
    _folder: Path

    def time_calls(self, count: int) -> list[int]:
        """Make `count` calls, one after another, and return the nanoseconds that each took."""
        assert self._process.stdin
        assert self._process.stdout
        with suppress(BrokenPipeError):  # Reported below, as a missing answer.
            os.write(self._process.stdin.fileno(), b"%d\n" % count)
        answer = self._process.stdout.readline()
        if not answer:
            raise BenchmarkError(f"'{self.contender}' stopped early; see its messages above")
        return json.loads(answer)

    def last_outputs(self) -> Tensors:
        """What the latest timed call returned."""
        return _read_tensors(self._folder / "outputs.npz")


@contextmanager
def start_worker(contender: str, model: Path, feed: Tensors, *, python: Path) -> Iterator[Worker]:
    with tempfile.TemporaryDirectory(prefix="inferd-bench-") as folder:
        np.savez(Path(folder, "feed.npz"), **feed)
        with subprocess.Popen(
            [python, __file__, contender, model, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C reaches only the driver, which stops its workers.
        ) as process:
            try:
                yield Worker(contender, process, Path(folder))
            finally:
                try:
                    process.communicate(timeout=STOP_TIMEOUT_S)
                except subprocess.TimeoutExpired:
                    process.kill()


def _read_tensors(path: Path) -> Tensors:
    with np.load(path) as archive:
        return dict(archive)


def _time_calls(call: Call, feed: Tensors, count: int) -> tuple[list[int], Tensors]:
    times, outputs = [], {}
    for _ in range(count):
        start = time.perf_counter_ns()
        outputs = call(feed)
        times.append(time.perf_counter_ns() - start)
    return times, outputs


def _work(contender: str, model: Path, folder: Path) -> None:
    # Keep the pipe for answers: whatever a library or a server prints goes to standard error.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    feed = _read_tensors(folder / "feed.npz")
    with answers, CONTENDERS[contender](model) as call:
        for line in sys.stdin:
            times, outputs = _time_calls(call, feed, int(line))
            np.savez(folder / "outputs.npz", **outputs)
            print(json.dumps(times), file=answers, flush=True)


if __name__ == "__main__":
    try:
        _work(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
