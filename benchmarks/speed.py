"""Compare inferd with Triton, and with onnxruntime in process, taking turns in one run.

Exits with status 1 unless every target is met.
"""

import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import footprint
import latency
import throughput
import workloads
from failures import WorkloadUnavailable, run
from peer_envs import SERVER_VERSION
from scorecard import Figure, Section, score


def measure(quick: bool) -> Iterator[Section]:
    rounds = 1 if quick else 10
    with tempfile.TemporaryDirectory(prefix="inferd-bench-") as folder:
        yield latency.relu(workloads.relu(Path(folder)), rounds)
        yield latency.pooling(workloads.pooling(Path(folder)), rounds)
        yield latency.as_a_drop_in(workloads.relu(Path(folder)), rounds)
    try:
        minilm = workloads.minilm()
    except WorkloadUnavailable as error:
        yield Section(str(error), [Figure("MiniLM's targets", None, "", outcome="unresolved")])
        return
    yield latency.minilm(minilm, rounds)
    yield throughput.against_triton(minilm, rounds, len(os.sched_getaffinity(0)))
    yield from throughput.under_pressure(minilm, max(rounds // 2, 1))
    yield from footprint.at_rest(minilm, max(rounds // 2, 1))


if __name__ == "__main__":
    run(
        partial(score, __doc__, measure, Triton=f"{SERVER_VERSION} (Python backend)", KServe="0.21")
    )
