"""Measure how long calls wait for an operator's commands, and short calls for long ones.

Exits with status 1 unless every target is met.
"""

import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.synchronize import Barrier, Event
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import numpy as np

import inferd
import workloads
from contenders import Tensors
from failures import BenchmarkError, run
from inferd.units import format_duration
from scorecard import Figure, Section, announce, at_most, score

BESIDE_COMMANDS, BESIDE_LONG_CALLS = 3, 1.2
"""The targets."""
CALL_INTERVAL = 0.002
SHORT_TOKENS, LONG_TOKENS = 16, 512

T = TypeVar("T")
Step = Callable[[inferd.Client, int], object]
"""What another process repeats. It gets its client, and the number of the repeat."""
_processes = multiprocessing.get_context("forkserver")


def measure(quick: bool) -> Iterator[Section]:
    rounds, seconds = (1, 0.3) if quick else (4, 2.5)
    yield commands(rounds, seconds)
    for long_callers in 1, 6:
        yield mixed_lengths(long_callers, 2 * rounds, seconds)


def commands(rounds: int, seconds: float) -> Section:
    """The peer is the same commands given to a second daemon, which is the same load on the CPU."""
    minilm, figures = workloads.minilm(), []
    steps: dict[str, Step] = {
        "loaded and removed": partial(_load, minilm.model),
        "swapped": partial(_swap, minilm.model),
        "evicted and called": partial(_evict, minilm.feed),
        "traced": partial(_trace, minilm.feed),
    }
    with inferd.embedded() as own, inferd.embedded() as other, TemporaryDirectory() as folder:
        own.load((small := workloads.relu(Path(folder))).model, "small")
        for client in own, other:
            client.load(minilm.model, "large")
        for title, step in steps.items():
            announce(f"a small model while MiniLM is {title}")
            times: dict[inferd.Client, list[float]] = {own: [], other: []}
            for client in _in_turns(own, other, rounds):
                with _repeating(client, [step]):
                    times[client] += _on_schedule(partial(own.infer, "small", small.feed), seconds)
            figures += _compare(f"{title}, p99", times[own], times[other], 99, BESIDE_COMMANDS)
    return Section("A small model's calls while MiniLM is: in its daemon / in another", figures)


def mixed_lengths(long_callers: int, rounds: int, seconds: float) -> Section:
    title = f"Short calls beside {long_callers} of long ones: by default / with batching off"
    announce(title)
    model, pauses = workloads.minilm().model, np.random.default_rng(0)
    short, long = (workloads.minilm(tokens).feed for tokens in (SHORT_TOKENS, LONG_TOKENS))
    times: dict[str, list[float]] = {"auto": [], "off": []}
    with inferd.embedded() as client:
        for mode in times:
            client.load(model, mode, options={"batching": mode})
        for mode in _in_turns("auto", "off", rounds):
            with _repeating(client, [partial(_call, mode, long)] * long_callers):
                end = time.perf_counter() + seconds
                while (start := time.perf_counter()) < end:
                    client.infer(mode, short)
                    times[mode].append(time.perf_counter() - start)
                    time.sleep(pauses.uniform(0, 0.01))
    compare = partial(_compare, ours=times["auto"], peers=times["off"], target=BESIDE_LONG_CALLS)
    return Section(title, [each for p in (50, 99) for each in compare(f"p{p}", percentile=p)])


def _load(model: Path, client: inferd.Client, _: int) -> None:
    client.load(model, "new", options={"optimization": "basic"})
    client.remove("new")  # With its cache entry, so that the next load compiles again.


def _swap(model: Path, client: inferd.Client, number: int) -> None:
    client.load(model, "large", options={"max_batch": 8 + number % 2})


def _evict(feed: Tensors, client: inferd.Client, _: int) -> None:
    client.unload("large")
    client.infer("large", feed)


def _trace(feed: Tensors, client: inferd.Client, _: int) -> None:
    with client.trace(model="large") as capture:
        for _ in range(10):
            client.infer("large", feed)
    client.remove_trace(capture.id)


def _call(name: str, feed: Tensors, client: inferd.Client, _: int) -> None:
    client.infer(name, feed)


def _in_turns(first: T, second: T, rounds: int) -> Iterator[T]:
    """Each goes first in half of the rounds."""
    return itertools.islice(itertools.cycle([first, second, second, first]), 2 * rounds)


def _on_schedule(call: Callable[[], object], seconds: float) -> Iterator[float]:
    """Time each call from when it was due, so that a stall counts for every call that it delays."""
    start = time.perf_counter()
    for due in np.arange(start, start + seconds, CALL_INTERVAL):
        time.sleep(max(due - time.perf_counter(), 0))
        call()
        yield time.perf_counter() - due


@contextmanager
def _repeating(client: inferd.Client, steps: Sequence[Step]) -> Iterator[None]:
    """Have a process repeat each step on a client's daemon. The block begins once all do."""
    begun, over = _processes.Barrier(len(steps) + 1), _processes.Event()
    with ExitStack() as stack:
        address = client.status().addresses[0]
        workers = [
            _processes.Process(target=_repeat, args=(address, s, begun, over)) for s in steps
        ]
        for worker in workers:
            worker.start()
            stack.callback(worker.join)
        stack.callback(over.set)
        begun.wait(120)
        yield
    if any(worker.exitcode for worker in workers):
        raise BenchmarkError("a process of the benchmark failed; see its messages above")


def _repeat(address: str, step: Step, begun: Barrier, over: Event) -> None:
    with inferd.connect(address) as client:
        step(client, 0)
        begun.wait()
        for number in itertools.takewhile(lambda _: not over.is_set(), itertools.count(1)):
            step(client, number)


def _compare(
    label: str, ours: list[float], peers: list[float], percentile: int, target: float
) -> list[Figure]:
    own, peer = (float(np.percentile(times, percentile)) for times in (ours, peers))
    shown = f"{format_duration(own)} / {format_duration(peer)}"
    return [Figure(label, own, shown), at_most("  their ratio", own / peer, target)]


if __name__ == "__main__":
    run(partial(score, __doc__, measure))
