"""A contender's client in a process of its own, which times calls when told to.

The driver writes an order as a line of JSON, and the worker answers with the times of its calls.
Tensors travel as .npz files, because the two ends may have different numpy versions. A worker stops
when its input closes, so it never outlives its driver.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from contenders import CLIENTS, Call, Tensors
from failures import BenchmarkError
from peer_envs import triton_python

STOP_TIMEOUT_S = 30


@dataclass(frozen=True)
class Worker:
    """The driver's end."""

    client: str
    _process: subprocess.Popen[bytes]
    _folder: Path

    @property
    def pid(self) -> int:
        return self._process.pid

    def order(self, start: float, end: float, pause: float = 0) -> None:
        """Have it call from one moment of the monotonic clock to another, pausing after each."""
        assert self._process.stdin
        with suppress(BrokenPipeError):  # Reported by `times`, as a missing answer.
            os.write(self._process.stdin.fileno(), f"{[start, end, pause]}\n".encode())

    def times(self) -> list[int]:
        """Wait for the order's end, and return the nanoseconds that each call took."""
        assert self._process.stdout
        if not (answer := self._process.stdout.readline()):
            raise BenchmarkError(f"'{self.client}' stopped early; see its messages above")
        return json.loads(answer)

    def last_outputs(self) -> Tensors:
        return _read_tensors(self._folder / "outputs.npz")


@contextmanager
def start_worker(
    client: str, target: str, feed: Tensors, python: Sequence[str | Path] = ()
) -> Iterator[Worker]:
    """`python` is the command that starts its interpreter, if that is not the usual one."""
    python = python or [triton_python() if client.startswith("tritonclient") else sys.executable]
    with tempfile.TemporaryDirectory(prefix="inferd-bench-") as folder:
        np.savez(Path(folder, "feed.npz"), **feed)
        with subprocess.Popen(
            [*python, __file__, client, target, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C reaches only the driver, which stops its workers.
        ) as process:
            try:
                yield Worker(client, process, Path(folder))
            finally:
                try:
                    process.communicate(timeout=STOP_TIMEOUT_S)
                except subprocess.TimeoutExpired:
                    process.kill()


def _read_tensors(path: Path) -> Tensors:
    with np.load(path) as archive:
        return dict(archive)


def _time_calls(
    call: Call, feed: Tensors, start: float, end: float, pause: float
) -> tuple[list[int], Tensors]:
    """Calls begin at once, to warm up. Only those that end between the two moments count."""
    times, start_ns, end_ns = [], start * 1e9, end * 1e9
    while True:
        before = time.monotonic_ns()
        outputs = call(feed)
        after = time.monotonic_ns()
        if after > end_ns:
            return times, outputs
        if after > start_ns:
            times.append(after - before)
        if pause:
            time.sleep(pause)


def _work(client: str, target: str, folder: Path) -> None:
    # Keep the pipe for answers: whatever a library prints goes to standard error.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    feed = _read_tensors(folder / "feed.npz")
    with answers, CLIENTS[client](target) as call:
        for line in sys.stdin:
            times, outputs = _time_calls(call, feed, *json.loads(line))
            np.savez(folder / "outputs.npz", **outputs)
            print(json.dumps(times), file=answers, flush=True)


if __name__ == "__main__":
    _work(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
