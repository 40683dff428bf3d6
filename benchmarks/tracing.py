"""Measure what tracing costs one caller of MiniLM: while it is on, afterwards, and to report.

Exits with status 1 unless every target is met.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from statistics import median

import inferd
import long_capture
from contenders import Tensors
from failures import BenchmarkError, run
from inferd.units import format_duration
from paired import Change, Times, alternate, change, latency, throughput
from scorecard import Figure, Outcome, Section, announce, met_if, score
from workloads import Workload, minilm

TRACED, CONTROL = 1, 2
"""Places among three daemons. The first is the reference, and is never traced either."""

AFTERWARDS = 0.01
START_SECONDS = 0.05
CAPTURES = [
    # The options, the blocks of rounds, and the most throughput that the capture may cost.
    ("sample=100", {"sample": 100}, 40, 0.05),
    ("every run", {}, 6, None),
    ("slower_than=100ms", {"slower_than": "100ms"}, 20, None),
]


def measure(quick: bool) -> Iterator[Section]:
    workload = minilm()
    yield from compare_daemons(workload, quick)
    yield from long_capture.measure(workload, events=20_000 if quick else 1_000_000)


def compare_daemons(workload: Workload, quick: bool) -> Iterator[Section]:
    with ExitStack() as stack:
        clients = [stack.enter_context(inferd.embedded()) for _ in range(3)]
        for client in clients:
            client.load(workload.model, name="m")
        callers = [partial(client.infer, "m", workload.feed) for client in clients]

        def period(title: str, blocks: int) -> Times:
            announce(title)
            alternate(callers, 1)  # Whatever came before has time to die down.
            return alternate(callers, 3 if quick else blocks)

        before, costs = period("before any trace", 60), []
        for label, options, blocks, most in CAPTURES:
            clients[TRACED].start_trace(**options)
            during = period(f"a capture with {label}", blocks)
            if not clients[TRACED].stop_trace().runs and "slower_than" not in options:
                raise BenchmarkError(f"the capture with {label} recorded nothing")
            moved = change(throughput, TRACED, before, during)
            goal = (f"{-most:.0%} or better", moved.within(-most, float("inf"))) if most else ()
            costs.append(_figure(label, moved, *goal))
        yield Section("Throughput during a capture", costs)
        yield starts(clients[TRACED], workload.feed, trials=2 if quick else 10)
        yield afterwards(before, period("after the traces", 60))


def starts(client: inferd.Client, feed: Tensors, trials: int) -> Section:
    announce("the start of a trace")
    times, caught = [], 0
    for _ in range(trials):
        start = time.perf_counter()
        capture = client.start_trace()
        times.append(time.perf_counter() - start)
        client.infer("m", feed)
        client.stop_trace()
        caught += client.pull_trace(capture.id).report().profiled_runs == 1
    command, _ = long_capture.infer_ctl("trace", "start", "--address", client.address)
    client.stop_trace()

    typical, worst = median(times), max(times)
    target, in_time = f"within {START_SECONDS * 1000:.0f} ms", met_if(worst <= START_SECONDS)
    every_time = met_if(caught == trials)
    return Section(
        "Starting a trace",
        [
            Figure("start_trace, median", typical, format_duration(typical)),
            Figure("start_trace, slowest", worst, format_duration(worst), target, in_time),
            Figure("the next call is traced", caught, f"{caught} of {trials}", "all", every_time),
            Figure("infer-ctl trace start, all told", command, format_duration(command)),
        ],
    )


def afterwards(before: Times, after: Times) -> Section:
    traced, control = (change(latency, caller, before, after) for caller in (TRACED, CONTROL))
    # If a daemon that nothing happened to moved as far, this run cannot tell.
    steady = abs(control.value) <= AFTERWARDS
    outcome = traced.within(-AFTERWARDS, AFTERWARDS) if steady else "unresolved"
    return Section(
        "Latency after, against before",
        [
            _figure("a daemon that was traced", traced, f"within {AFTERWARDS:.0%}", outcome),
            _figure("control: one that was not", control),
        ],
    )


def _figure(label: str, moved: Change, target: str = "", outcome: Outcome | None = None) -> Figure:
    return Figure(label, moved.value, str(moved), target, outcome, (moved.low, moved.high))


if __name__ == "__main__":
    run(partial(score, __doc__, measure))
