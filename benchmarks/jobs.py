"""Compare jobs with direct calls, and time listings in a large store.

Exits with status 1 unless every target is met.
"""

import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np

import footprint
import inferd
import workloads
from contenders import MODEL, Tensors, in_process
from failures import run
from inferd.units import format_duration
from scorecard import Figure, Section, announce, at_least, met_if, score
from servers import inferd_server

_CLIENTS = 8
_QUICK_ENOUGH = 0.1


def measure(quick: bool) -> Iterator[Section]:
    with ProcessPoolExecutor(_CLIENTS, multiprocessing.get_context("spawn")) as pool:
        yield _against_calls(pool, 160 if quick else 10_000, 1 if quick else 2)
        yield _listing(pool, 800 if quick else 100_000)


def _against_calls(pool: ProcessPoolExecutor, count: int, rounds: int) -> Section:
    announce(f"{count:,} jobs, and as many calls")
    workload, seconds = workloads.minilm(), {_call: 0.0, _submit_and_fetch: 0.0}
    with in_process(str(workload.model)) as call:
        expected = call(workload.feed)
    with inferd_server(workload.model) as server:

        def turn(way, each: int) -> float:
            start = time.perf_counter()
            tasks = [pool.submit(way, server.local, workload.feed, each) for _ in range(_CLIENTS)]
            answers = [task.result() for task in tasks]
            elapsed = time.perf_counter() - start
            for answer in answers:
                for name, array in expected.items():
                    np.testing.assert_allclose(answer[name], array, rtol=1e-4, atol=1e-5)
            return elapsed

        turn(_call, 100)
        footprint.wait_for_compilers(server)
        for number in range(rounds):
            for way in list(seconds)[:: -1 if number % 2 else 1]:
                seconds[way] += turn(way, count // _CLIENTS)
    direct, queued = (rounds * count / each for each in seconds.values())
    return Section(
        f"{workload.title}, {_CLIENTS} client processes, {count:,} requests",
        [
            Figure("direct calls a second", direct, f"{direct:,.0f}"),
            Figure("jobs a second, to the last result", queued, f"{queued:,.0f}"),
            at_least("jobs against calls", queued / direct, 0.7),
        ],
    )


def _listing(pool: ProcessPoolExecutor, count: int) -> Section:
    announce(f"listings among {count:,} jobs")
    with tempfile.TemporaryDirectory(prefix="inferd-bench-") as folder:
        workload = workloads.relu(Path(folder))
        with inferd_server(workload.model) as server, inferd.connect(server.local) as client:
            first, start = client.submit(MODEL, workload.feed, group="first"), time.perf_counter()
            share = partial(_submit, server.local, workload.feed)
            for id in pool.map(share, [count // _CLIENTS] * _CLIENTS):
                client.job(id).wait()
            rate = count / (time.perf_counter() - start)
            questions = {
                "listing the newest 100": client.jobs,
                "listing a group that has only the oldest": partial(client.jobs, group="first"),
                "listing a state that none is in": partial(client.jobs, state="failed"),
                "finding one job by its id": partial(client.job, first.id),
            }
            figures = [_timed(label, question) for label, question in questions.items()]
    made = Figure("Relu jobs submitted and run, a second", rate, f"{rate:,.0f}")
    return Section(f"A store of {count:,} jobs", [made, *figures])


def _timed(label: str, question) -> Figure:
    times = []
    for _ in range(9):
        start = time.perf_counter()
        question()
        times.append(time.perf_counter() - start)
    median = statistics.median(times)
    return Figure(
        label, median, format_duration(median), "under 100 ms", met_if(median < _QUICK_ENOUGH)
    )


@cache
def _client(address: str) -> inferd.Client:
    return inferd.connect(address)


def _call(address: str, feed: Tensors, count: int) -> Tensors:
    for _ in range(count):
        answer = _client(address).infer(MODEL, feed)
    return answer


def _submit_and_fetch(address: str, feed: Tensors, count: int) -> Tensors:
    for job in [_client(address).submit(MODEL, feed) for _ in range(count)]:
        answer = job.result()
    return answer


def _submit(address: str, feed: Tensors, count: int) -> str:
    for _ in range(count):
        job = _client(address).submit(MODEL, feed)
    return job.id


if __name__ == "__main__":
    run(partial(score, __doc__, measure))
