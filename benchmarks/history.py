"""Measure what the always-on history costs a call, against a commit that kept only latencies.

Two daemons can differ for good by where their memory lies, so several pairs are started. Within a
pair they take short turns, and the same client code calls both. Exits with status 1 unless every
target is met.
"""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from unittest import mock

import numpy as np

import inferd
import workloads
from failures import run
from paired import Change
from peer_envs import check_out
from scorecard import Figure, Section, announce, score

WITHOUT = "2f48fa6"
TURN_SECONDS = 0.05


def measure(quick: bool) -> Iterator[Section]:
    pairs = 2 if quick else 20
    with tempfile.TemporaryDirectory(prefix="inferd-bench-") as folder:
        old_code = check_out(WITHOUT, folder)

        announce("a tiny call")
        tiny = workloads.relu(Path(folder))
        times = [_pair(tiny, old_code, 1 if quick else 2, n) for n in range(2 * pairs)]
        added = _interval([(new - old) * 1e6 for new, old in times])
        text = f"{added.value:+.2f} µs ({added.low:+.2f} to {added.high:+.2f})"
        without = fmean(old for _, old in times) * 1e6
        yield Section(
            "A tiny call's mean time",
            [
                Figure("without the history", without, f"{without:.1f} µs"),
                Figure("what it adds", added.value, text, "2 µs", added.within(-np.inf, 2)),
            ],
        )

        announce("MiniLM")
        times = [_pair(workloads.minilm(), old_code, 1 if quick else 8, n) for n in range(pairs)]
        change = _interval([old / new - 1 for new, old in times])
        figure = Figure(
            "its change", change.value, str(change), "-1%", change.within(-0.01, np.inf)
        )
        yield Section("MiniLM's throughput, with one caller", [figure])


def _pair(
    work: workloads.Workload, old_code: dict[str, str], seconds: float, number: int
) -> list[float]:
    """The mean seconds of a call, with the history and without. A mean feels the summing too."""
    variables = [{}, old_code]
    with ExitStack() as stack:
        calls = {}
        for side in (0, 1) if number % 2 else (1, 0):
            with mock.patch.dict(os.environ, variables[side]):
                client = stack.enter_context(inferd.embedded())
            client.load(work.model, name="m")
            calls[side] = partial(client.infer, "m", work.feed)
        spent, made = [0.0, 0.0], [0, 0]
        for turn in range(-8, round(seconds / TURN_SECONDS)):
            side, count, start = (turn + 1) // 2 % 2, 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < TURN_SECONDS:
                calls[side]()
                count += 1
            if turn >= 0:
                spent[side], made[side] = spent[side] + elapsed, made[side] + count
    return [spent[side] / made[side] for side in (0, 1)]


def _interval(values: list[float]) -> Change:
    margin = 2.1 * stdev(values) / len(values) ** 0.5  # Student's t at 95%, for twenty.
    return Change(mean := fmean(values), mean - margin, mean + margin)


if __name__ == "__main__":
    run(partial(score, __doc__, measure))
