"""Time contenders in turns, so that a noisy moment on the machine falls on all of them alike."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from contenders import Tensors, in_process
from failures import BenchmarkError
from worker import Worker, start_worker
from workloads import Workload

# Thread pools spin for a while after their last call; the next contender should not pay for that.
PAUSE_S = 0.15


@dataclass(frozen=True)
class Latency:
    calls: int
    p50_us: float
    p99_us: float

    @classmethod
    def of(cls, times_ns: list[int]) -> "Latency":
        p50, p99 = np.percentile(times_ns, [50, 99]) / 1000
        return cls(len(times_ns), float(p50), float(p99))


def take_turns(workload: Workload, pythons: Mapping[str, Path], rounds: int) -> dict[str, Latency]:
    """Measure each contender named in `pythons`, under the interpreter given for it there."""
    with in_process(workload.model) as call:
        expected = call(workload.feed)

    times: dict[str, list[int]] = {contender: [] for contender in pythons}
    with ExitStack() as stack:
        workers = [
            stack.enter_context(start_worker(name, workload.model, workload.feed, python=python))
            for name, python in pythons.items()
        ]
        for worker in workers:  # Everyone is up and warm before anyone is timed.
            worker.time_calls(workload.burst)
        for _ in range(rounds):
            for worker in workers:
                time.sleep(PAUSE_S)
                worker.time_calls(workload.burst // 10)  # Warm again after the others' turns.
                times[worker.contender] += worker.time_calls(workload.burst)
                _check_outputs(worker, expected)
            workers.append(workers.pop(0))  # Someone else opens the next round.
    return {contender: Latency.of(each) for contender, each in times.items()}


def _check_outputs(worker: Worker, expected: Tensors) -> None:
    outputs = worker.last_outputs()
    if outputs.keys() != expected.keys():
        raise BenchmarkError(
            f"'{worker.contender}' returned {list(outputs)}, but the model has {list(expected)}"
        )
    for name, array in expected.items():
        try:
            np.testing.assert_allclose(outputs[name], array, rtol=1e-4, atol=1e-5, strict=True)
        except AssertionError as error:
            raise BenchmarkError(
                f"output '{name}' of '{worker.contender}' differs from onnxruntime's:{error}"
            ) from None
