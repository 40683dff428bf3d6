"""Compare bulk inference on Dask with direct calls, and measure what a fleet costs.

Needs haproxy. Exits with status 1 unless every target is met.
"""

import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import dask.array as da
import distributed
import numpy as np

import footprint
import inferd
import inferd.dask
import workloads
from contenders import MODEL, Tensors
from failures import WorkloadUnavailable, run
from inferd.analysis.trace.merging import merge
from inferd.units import format_duration, format_size
from scorecard import Figure, Section, announce, at_least, score
from servers import inferd_server

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))

import balancer
import clusters
from processes import cpu_seconds

WORKERS, BATCH, CHUNK = 2, 32, 256


def measure(quick: bool) -> Iterator[Section]:
    if not shutil.which("haproxy"):
        raise WorkloadUnavailable("haproxy is not installed")
    with tempfile.TemporaryDirectory(prefix="inferd-bench-") as folder:
        relu, pooling = workloads.relu(Path(folder)), workloads.pooling(Path(folder))
        yield from _bulk(2 * CHUNK if quick else 16 * CHUNK, 1 if quick else 4, relu)
        yield from _fleet(relu, pooling, 0.3 if quick else 4)


def _bulk(rows: int, rounds: int, relu: workloads.Workload) -> Iterator[Section]:
    announce(f"{rows:,} rows on Dask, and by direct calls")
    minilm = workloads.minilm()
    feed = {name: array.repeat(rows, axis=0) for name, array in minilm.feed.items()}
    feed["input_ids"] = np.random.default_rng(0).integers(1000, 30000, (rows, 16))
    with (
        inferd_server(minilm.model) as server,
        clusters.cluster(WORKERS, INFERD_ADDRESS=server.local) as cluster,
        ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as pool,
        inferd.dask.load(minilm.model) as model,
    ):

        def on_dask() -> np.ndarray:
            arrays = {name: da.from_array(array, (CHUNK, -1)) for name, array in feed.items()}
            return inferd.dask.gather(model.map_array(arrays))["last_hidden_state"][-1]

        def directly(processes: int) -> np.ndarray:
            parts = zip(*(np.array_split(array, processes) for array in feed.values()), strict=True)
            shares = [dict(zip(feed, part, strict=True)) for part in parts]
            return list(pool.map(partial(_call, server.local), shares))[-1]

        ways = {
            "Dask": on_dask,
            "direct, 1 process": partial(directly, 1),
            f"direct, {WORKERS} processes": partial(directly, WORKERS),
        }
        expected, order, times = on_dask(), list(ways), {name: [] for name in ways}
        directly(WORKERS), footprint.wait_for_compilers(server)
        for _ in range(rounds):
            for name in order:
                seconds, last = _timed(ways[name])
                np.testing.assert_allclose(last, expected, atol=1e-4)
                times[name].append(seconds)
            order.append(order.pop(0))
        rates = {name: rows / statistics.median(seconds) for name, seconds in times.items()}
        ours, *direct = rates.values()
        figures = [Figure(f"{n}: rows a second", rate, f"{rate:,.0f}") for n, rate in rates.items()]
        yield Section(
            f"{minilm.title}, {rows:,} rows",
            [*figures, at_least("Dask against the better direct", ours / max(direct), 0.8)],
        )

        with inferd.dask.load(relu.model) as tiny:
            outputs = tiny.map_array(da.zeros((rows // 4, 16), dtype=np.float32, chunks=(1, 16)))
            before = time.process_time()
            distributed.wait(cluster.persist(outputs["y"]))
            spent = (time.process_time() - before) / (rows // 4)
        yield Section("Dask's scheduler, with its client", [_time("CPU for a chunk", spent)])


def _call(address: str, feed: Tensors) -> np.ndarray:
    """The results stay in this process, where Dask's are also brought to the benchmark's."""
    starts = range(0, len(feed["input_ids"]), BATCH)
    batches = ({name: array[n : n + BATCH] for name, array in feed.items()} for n in starts)
    with inferd.connect(address) as client:
        return [each["last_hidden_state"] for each in client.infer_many(MODEL, batches)][-1][-1]


def _fleet(
    relu: workloads.Workload, pooling: workloads.Workload, seconds: float
) -> Iterator[Section]:
    announce("three daemons behind HAProxy")
    models = {"relu": relu, "pooling": pooling}
    with (
        balancer.fleet(**{name: each.model.read_bytes() for name, each in models.items()}) as fleet,
        fleet.connect() as through,
        fleet.connect(fleet.addresses[0]) as direct,
    ):
        for name, workload in models.items():
            times, proxy_cpu, daemon_cpu = {through: [], direct: []}, 0.0, 0.0
            for _ in range(4):
                call = {client: partial(client.infer, name, workload.feed) for client in times}
                proxy_cpu += _repeat(call[through], seconds / 4, times[through], fleet.haproxy.pid)
                pid = fleet.daemons[0].process.pid
                daemon_cpu += _repeat(call[direct], seconds / 4, times[direct], pid)
            yield Section(
                f"{workload.title}, with TLS",
                [
                    _time("p50, straight to a daemon", statistics.median(times[direct])),
                    _time("p50, through HAProxy", statistics.median(times[through])),
                    _time("HAProxy's CPU for a call", proxy_cpu / len(times[through])),
                    _time("the daemon's CPU for a call", daemon_cpu / len(times[direct])),
                ],
            )
        before = cpu_seconds(fleet.haproxy.pid)
        time.sleep(idle := 5 * seconds)
        check = (cpu_seconds(fleet.haproxy.pid) - before) / idle / len(fleet.daemons)
        yield Section(
            "The fleet",
            [_time("HAProxy's CPU for a health check", check), *_commands(fleet, direct)],
        )


def _commands(fleet: balancer.Fleet, client: inferd.Client) -> Iterator[Figure]:
    """A hundred hosts are the three daemons, under as many names for their Unix sockets."""
    names = [fleet.folder / f"{number}.sock" for number in range(100)]
    for number, name in enumerate(names):
        name.symlink_to(fleet.daemons[number % 3].socket)
    for count in 10, 100:
        variables = os.environ | {"INFERD_ADDRESS": ",".join(map(str, names[:count]))}
        command = [Path(sys.executable).with_name("infer-ctl"), "status"]
        status = partial(subprocess.check_output, command, env=variables)
        yield _time(
            f"status of {count} addresses", statistics.median(_timed(status)[0] for _ in range(5))
        )

    client.load((minilm := workloads.minilm()).model, MODEL)
    with client.trace(MODEL) as capture:
        for _ in range(100):
            client.infer(MODEL, minilm.feed)
    trace = client.pull_trace(capture.id, path := fleet.folder / "trace.json")
    size = path.stat().st_size
    yield Figure("a trace of 100 MiniLM runs", size, format_size(size))
    seconds, whole = _timed(partial(merge, {str(number): trace for number in range(10)}))
    yield _time("merging ten of them", seconds)
    yield _time("the report of those", _timed(whole.report)[0])


def _repeat(call: Callable[[], object], seconds: float, times: list[float], pid: int) -> float:
    """Returns the CPU time that a process took meanwhile."""
    before, end = cpu_seconds(pid), time.monotonic() + seconds
    while time.monotonic() < end:
        times.append(_timed(call)[0])
    return cpu_seconds(pid) - before


def _timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def _time(label: str, seconds: float) -> Figure:
    return Figure(label, seconds, format_duration(seconds))


if __name__ == "__main__":
    run(partial(score, __doc__, measure))
