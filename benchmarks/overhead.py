"""Measure what inferd adds to a script's start, to an idle machine, and to a load.

Exits with status 1 unless every target is met.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from unittest import mock

import footprint
import inferd
import workloads
from contenders import MODEL
from failures import run
from inferd.units import format_duration, format_size
from peer_envs import check_out
from scorecard import Figure, Section, announce, at_most, bounded, met_if, score
from servers import inferd_server

RELEASE = "80f048d"
"""The commit of release 0.1.0."""
PEAK = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
CALL = """
import sys, numpy, inferd
with inferd.connect(sys.argv[1]) as client:
    client.infer(sys.argv[2], {"x": numpy.ones((1, 16), "float32")})
"""


def measure(quick: bool) -> Iterator[Section]:
    rounds = 2 if quick else 20
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    with tempfile.TemporaryDirectory(prefix="inferd-bench-") as folder:
        yield script(workloads.relu(Path(folder)).model, rounds)
        yield idle(folder)
    yield loads(workloads.minilm().model, rounds)


def script(model: Path, rounds: int) -> Section:
    announce("a script that makes one call")
    times: tuple[list[float], list[float]] = [], []
    peaks = [0, 0]
    with inferd_server(model) as server:
        footprint.wait_for_compilers(server)
        arguments = server.local, MODEL
        for _ in range(rounds):
            for side, code in enumerate((CALL, "import numpy")):
                start = time.perf_counter()
                peak = subprocess.check_output(
                    [sys.executable, "-c", f"{code}\n{PEAK}", *arguments]
                )
                times[side].append(time.perf_counter() - start)
                peaks[side] = int(peak) << 10
    ours, floor = map(median, times)
    return Section(
        "A script that connects and makes one local call",
        [
            Figure("its time", ours, format_duration(ours)),
            Figure("one that only imports numpy", floor, format_duration(floor)),
            at_most("their ratio", ours / floor, 1.5),
            bounded("its further memory, at the peak", peaks[0] - peaks[1], 10_000_000),
        ],
    )


def idle(folder: str) -> Section:
    """One at a time, or each would have a share of the other's libraries."""
    announce("idle daemons")
    sizes = []
    for variables in ({}, check_out(RELEASE, folder)):
        with mock.patch.dict(os.environ, variables), inferd.embedded() as client:
            time.sleep(1)
            sizes.append(footprint.pss(client.status().pid))
    return Section(
        "An idle daemon with its engine",
        [
            Figure("PSS", sizes[0], format_size(sizes[0])),
            Figure("that of 0.1.0", sizes[1], format_size(sizes[1])),
            at_most("their ratio", sizes[0] / sizes[1], 0.75),
        ],
    )


def loads(model: Path, rounds: int) -> Section:
    """Only the `run` profiler primes a model, so the other shows a load without that."""
    announce("loads of MiniLM")
    with ExitStack() as stack:
        clients = [stack.enter_context(inferd.embedded(profiler=p)) for p in ("run", "session")]
        for client in clients:
            client.load(model, name="m")
        again = median(_time(partial(clients[0].load, model, name="m")) for _ in range(rounds))
        times: tuple[list[float], list[float]] = [], []
        for _ in range(3 * rounds):
            for client, own in zip(clients, times, strict=True):
                client.unload("m")
                own.append(_time(partial(client.load, model, name="m")))
    primed, plain = map(median, times)
    return Section(
        "Loading MiniLM",
        [
            Figure(
                "while it is warm", again, format_duration(again), "10 ms", met_if(again < 0.01)
            ),
            Figure("from the cache", primed, format_duration(primed)),
            Figure("the same, with no priming", plain, format_duration(plain)),
        ],
    )


def _time(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


if __name__ == "__main__":
    run(partial(score, __doc__, measure))
