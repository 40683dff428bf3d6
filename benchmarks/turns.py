"""Time contenders in turns, so that a noisy moment on the machine falls on all of them alike."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from contenders import Tensors, in_process
from failures import BenchmarkError
from worker import Worker
from workloads import Workload

K = TypeVar("K")

# Thread pools spin for a while after their last call; the next contender should not pay for that.
PAUSE_S = 0.15
WARM_UP_SHARE = 0.2


@dataclass(frozen=True)
class Timing:
    p50: float
    p99: float
    """In seconds."""
    throughput: float
    """Calls a second."""

    @classmethod
    def of(cls, times_ns: list[int], seconds: float) -> "Timing":
        if not times_ns:
            raise BenchmarkError("a contender finished no call in its turns")
        p50, p99 = np.percentile(times_ns, [50, 99]) / 1e9
        return cls(float(p50), float(p99), len(times_ns) / seconds)


def take_turns(
    workload: Workload,
    teams: Mapping[K, Sequence[Worker]],
    rounds: int,
    seconds: float,
    tolerance: float = 0,
) -> dict[K, Timing]:
    """The workers of a team call at the same time, for so many seconds in each round.

    An output may differ from the CPU's by rounding, and by `tolerance` times its largest value.
    """
    with in_process(str(workload.model)) as call:
        expected = call(workload.feed)
    for workers in teams.values():  # Everyone is up before anyone is timed.
        turn(workers, 0)
    times, order = defaultdict[K, list[int]](list), list(teams)
    for _ in range(rounds):
        for name in order:
            time.sleep(PAUSE_S)
            times[name] += turn(teams[name], seconds)
            for worker in teams[name]:
                _check_outputs(worker, expected, tolerance)
        order.append(order.pop(0))  # Someone else opens the next round.
    return {name: Timing.of(times[name], rounds * seconds) for name in teams}


def turn(workers: Sequence[Worker], seconds: float, pause: float = 0) -> list[int]:
    start = time.monotonic() + WARM_UP_SHARE * seconds
    for worker in workers:
        worker.order(start, start + seconds, pause)
    return [each for worker in workers for each in worker.times()]


def _check_outputs(worker: Worker, expected: Tensors, tolerance: float) -> None:
    outputs = worker.last_outputs()
    if outputs.keys() != expected.keys():
        raise BenchmarkError(
            f"'{worker.client}' returned {list(outputs)}, but the model has {list(expected)}"
        )
    for name, array in expected.items():
        limit = 1e-5 + tolerance * np.abs(array).max()
        try:
            np.testing.assert_allclose(outputs[name], array, rtol=1e-4, atol=limit, strict=True)
        except AssertionError as error:
            raise BenchmarkError(
                f"output '{name}' of '{worker.client}' differs from onnxruntime's:{error}"
            ) from None
