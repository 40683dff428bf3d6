"""Measure how the time of six commands grows from a usual size to ten times that.

Each also runs on next to nothing, and that time is taken off both. Exits with status 1 unless
every ratio is near enough to ten.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np

import growth_inputs
import inferd
from failures import BenchmarkError, run
from inferd.cli.main import main as infer_ctl
from inferd.units import format_duration
from scorecard import Figure, Section, announce, at_most, score

LINEAR = 13
"""The most that ten times the work may cost."""

Timer = Callable[[], float]


def measure(quick: bool) -> Iterator[Section]:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    with tempfile.TemporaryDirectory(prefix="inferd-bench-") as name:
        folder, rounds = Path(name), 1 if quick else 3
        yield graph(folder, 10 if quick else 500, rounds)
        yield from traces(folder, 2 if quick else 30, rounds)
        yield from daemons(folder, 2 if quick else 30, rounds)
        yield history(folder, 10 if quick else growth_inputs.MINUTES, rounds)


def graph(folder: Path, layers: int, rounds: int) -> Section:
    files = [growth_inputs.model(folder / f"u{n}.onnx", n) for n in (1, layers, 10 * layers)]
    timers = [partial(_command, "model", "graph", file) for file in files]
    return _compare("model graph", f"{2 * layers:,} nodes", timers, rounds)


def traces(folder: Path, runs: int, rounds: int) -> Iterator[Section]:
    with inferd.embedded() as client:
        files = [
            growth_inputs.trace(client, folder / f"trace{index}.json", *size)
            for index, size in enumerate([(1, 1, 5), (3, 100, runs), (30, 100, runs)])
        ]
    usual = f"3 models, with 200 nodes and {runs} runs each"
    timers = [partial(_command, "trace", "report", file) for file in files]
    yield _compare("trace report", usual, timers, rounds)
    timers = [partial(_command, "trace", "diff", file, file) for file in files]
    yield _compare("trace diff", usual, timers, rounds)


def daemons(folder: Path, models: int, rounds: int) -> Iterator[Section]:
    settings = [growth_inputs.settings(folder / f"models{n}", n) for n in (1, models, 10 * models)]
    starts, usual = [partial(_start, each) for each in settings], f"{models} configured models"
    yield _section("a first start, which compiles", usual, *(start() for start in starts))
    yield _compare("a later start", usual, starts, rounds)
    with ExitStack() as stack:
        addresses = [_serve(stack, each) for each in settings]
        timers = [partial(_command, "model", "list", "--address", each) for each in addresses]
        yield _compare("model list", usual, timers, 3 * rounds)


def history(folder: Path, minutes: int, rounds: int) -> Section:
    with ExitStack() as stack:
        timers = []
        for size in (1, 1), (2, minutes), (20, minutes):
            state_dir = folder / f"history{size[0]}"
            with inferd.embedded(state_dir=state_dir):  # It makes the database.
                pass
            growth_inputs.add_history(state_dir, *size)
            address = _serve(stack, {"state_dir": state_dir})
            timers.append(partial(_command, "history", "--address", address))
        return _compare("history", f"2 models, for {minutes:,} minutes", timers, rounds)


def _compare(title: str, usual_size: str, timers: Sequence[Timer], rounds: int) -> Section:
    """The machine's speed drifts, so each long run is set against the short ones around it."""

    def short_runs() -> list[list[float]]:
        return [[timers[0](), timers[1]()] for _ in range(rounds)]

    announce(title)
    timers[0]()  # It pays for the imports.
    times, before = [], short_runs()
    for _ in range(rounds):
        tenfold, after = timers[2](), short_runs()
        times.append([*np.mean(before + after, axis=0), tenfold])
        before = after
    return _section(title, usual_size, *np.mean(times, axis=0))


def _section(title: str, usual_size: str, fixed: float, usual: float, tenfold: float) -> Section:
    named = {"its fixed cost": fixed, usual_size: usual, "ten times that": tenfold}
    figures = [Figure(label, value, format_duration(value)) for label, value in named.items()]
    label = "their ratio, less the fixed cost"
    if usual <= fixed:
        return Section(title, [*figures, Figure(label, None, "lost in noise", "", "unresolved")])
    return Section(title, [*figures, at_most(label, (tenfold - fixed) / (usual - fixed), LINEAR)])


def _command(*words: str | Path) -> float:
    """It runs in this process, since Python's start varies by as much as a usual size takes."""
    start = time.perf_counter()
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
        if infer_ctl([*map(str, words)]):
            raise BenchmarkError(f"infer-ctl {words[0]} failed; see its messages above")
    return time.perf_counter() - start


def _start(settings: dict[str, Path]) -> float:
    start = time.perf_counter()
    with inferd.embedded(**settings) as client:
        ready = time.perf_counter()
        if failed := client.status().failed_models:
            raise BenchmarkError(f"the daemon could not load {failed}")
    return ready - start


def _serve(stack: ExitStack, settings: dict[str, Path]) -> str:
    """Start a daemon that lasts as long as the stack, and return its address."""
    return stack.enter_context(inferd.embedded(**settings)).status().addresses[0]


if __name__ == "__main__":
    run(partial(score, __doc__, measure))
