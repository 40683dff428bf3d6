"""A capture that overflows its ring: what it takes while it runs, and what its report takes."""

import math
import os
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import inferd
from failures import BenchmarkError
from inferd.units import format_duration, format_size
from peaks import engine_growth, watching
from scorecard import Figure, Section, announce, bounded, met_if
from workloads import Workload

INFER_CTL = Path(sysconfig.get_path("scripts"), "infer-ctl")
REPORT_SECONDS, REPORT_BYTES = 10, 10**9
GROWTH_BYTES = 10**7
"""Stands for "one run's profile": its copies on the way to the disk, and the allocator's slack."""
HEADROOM = 1.12
"""A full ring drops a sixteenth of its runs at a time, and must still hold the events wanted."""
BATCH = 50


def measure(workload: Workload, events: int) -> Iterator[Section]:
    announce(f"a capture of {events:,} events")
    max_size = math.ceil(events * _bytes_per_event(workload) * HEADROOM)
    with tempfile.TemporaryDirectory(prefix="inferd-bench-") as folder:
        file = Path(folder, "trace.json")
        yield _capture(workload, max_size, Path(folder, "state"), file)
        yield _report(file, events)


def infer_ctl(*arguments: object) -> tuple[float, int]:
    """Run the command, and return its seconds and its peak of resident bytes.

    Linux starts a child's peak at its parent's, so call this before reading a large trace.
    """
    command = [str(word) for word in (INFER_CTL, *arguments)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise BenchmarkError(f"`{' '.join(command)}` failed; see its messages above")
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def _bytes_per_event(workload: Workload) -> float:
    """On a daemon of its own, so that the measured one has no memory left from an earlier trace."""
    with inferd.embedded() as client:
        client.load(workload.model, name="m")
        with client.trace() as capture:
            _call(client, workload)
            spooled = _running(client).size
        return spooled / len(client.pull_trace(capture.id).events)


def _capture(workload: Workload, max_size: int, state: Path, file: Path) -> Section:
    with inferd.embedded(state_dir=state) as client:
        client.load(workload.model, name="m")
        _call(client, workload)
        with (
            watching(engine_growth(client), every=0.005) as growth,
            watching(partial(_spool_size, state), every=0.02) as spool,
        ):
            client.start_trace(max_size=max_size)
            while (running := _running(client)).dropped_runs <= running.runs // 10:
                _call(client, workload)
        capture = client.stop_trace()
        infer_ctl("trace", "pull", capture.id, "-o", file, "--address", client.address)
    if not spool.value:
        raise BenchmarkError(f"found no spool to measure in {state}/traces")
    return Section(
        f"A ring: {capture.runs:,} runs kept, {capture.dropped_runs:,} dropped",
        [
            bounded("spool's peak, against max_size", spool.value, max_size),
            bounded("growth of the engine's memory", growth.value, GROWTH_BYTES),
            Figure("the trace file", capture.size, format_size(capture.size)),
        ],
    )


def _report(file: Path, wanted: int) -> Section:
    seconds, peak = infer_ctl("trace", "report", file)
    events = sum(1 for _ in inferd.Trace.open(file).iter_events())
    target, in_time = f"under {REPORT_SECONDS} s", met_if(seconds < REPORT_SECONDS)
    return Section(
        "infer-ctl trace report FILE",
        [
            Figure(
                "events", events, f"{events:,}", f"{wanted:,} or more", met_if(events >= wanted)
            ),
            Figure("time", seconds, format_duration(seconds), target, in_time),
            bounded("peak of resident memory", peak, REPORT_BYTES),
        ],
    )


def _call(client: inferd.Client, workload: Workload) -> None:
    for _ in range(BATCH):
        client.infer("m", workload.feed)


def _running(client: inferd.Client) -> inferd.Capture:
    if capture := client.status().capture:
        return capture
    raise BenchmarkError("the capture ended before it was stopped")


def _spool_size(state: Path) -> int:
    """Read from the disk, rather than taken from the daemon's word."""
    size = 0
    for path in list(state.glob("traces/*.spool/*/*")):
        with suppress(FileNotFoundError):  # The ring has just dropped it.
            size += path.stat().st_size
    return size
