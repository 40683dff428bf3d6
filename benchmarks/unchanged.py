"""Programs that know nothing of inferd, by themselves and under `infer-ctl exec`."""

import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

import footprint
import inferd
import libraries
from failures import BenchmarkError, run
from inferd.units import format_duration, format_size
from scorecard import Figure, Section, announce, at_least, at_most, met_if, score
from servers import Server
from turns import PAUSE_S, Timing, turn
from worker import Worker, start_worker

_PYTHON = Path(__file__).parents[1] / ".venv-libraries/bin/python"
_FEED = {"texts": np.array(libraries.TEXTS[:1])}
_WORKERS = 8
_LONGEST_CONSTRUCTION = 0.010
_STEPS = ("import onnxruntime", "The first session", "Another", "One after all have gone")
_CONSTRUCTING = """
import json, sys, time

def timed(step):
    start = time.perf_counter()
    result = step()
    times.append(time.perf_counter() - start)
    return result

times = []
ort = timed(lambda: __import__("onnxruntime"))
sessions = [timed(lambda: ort.InferenceSession(sys.argv[1])) for _ in range(2)]
sessions.clear()
time.sleep(2.5)
timed(lambda: ort.InferenceSession(sys.argv[1]))
print(json.dumps(times))
"""


def measure(quick: bool) -> Iterator[Section]:
    with tempfile.TemporaryDirectory(prefix="inferd-bench-") as folder:
        model = libraries.minilm(folder) / "model.onnx"
        yield _constructing(model, rounds=1 if quick else 9)
        yield _fastembed(folder, rounds=1 if quick else 4, seconds=1 if quick else 5)
        yield chromadb(folder, rounds=1 if quick else 8, target=3)


def _constructing(model: Path, rounds: int) -> Section:
    announce("the making of a session")

    def times(python: list[str | Path]) -> list[float]:
        return json.loads(subprocess.check_output([*python, "-c", _CONSTRUCTING, model]))

    with _daemon() as (server, under_exec):
        times(under_exec)
        footprint.wait_for_compilers(server)
        ours, peers = np.median([[times(under_exec), times([_PYTHON])] for _ in range(rounds)], 0)
    figures = []
    for step, own, peer in zip(_STEPS, ours, peers, strict=True):
        target = ("under 10 ms", met_if(own < _LONGEST_CONSTRUCTION)) if figures else ()
        shown = f"{format_duration(own)} / {format_duration(peer)}"
        figures.append(Figure(step, own, shown, *target))
    return Section("A warm MiniLM in a new process: under exec / alone", figures)


def _fastembed(folder: str, rounds: int, seconds: float) -> Section:
    """The teams never live at the same time, since PSS would split their libraries between them."""
    announce("fastembed workers")
    shared, *peers = teams = ["under exec", "fastembed", "fastembed, one thread"]
    calls, sizes, outputs = defaultdict(int), defaultdict(list), []
    for _ in range(rounds):
        for team in teams:
            with ExitStack() as stack:
                server, python, client = None, [_PYTHON], team
                if team == shared:
                    (server, python), client = stack.enter_context(_daemon()), "fastembed"
                start = partial(start_worker, client, folder, _FEED, python)
                workers = [stack.enter_context(start()) for _ in range(_WORKERS)]
                turn(workers, 0)
                if server:
                    footprint.wait_for_compilers(server)
                calls[team] += len(turn(workers, seconds))
                processes = [*workers, server] if server else workers
                sizes[team].append(sum(footprint.pss(each.pid) for each in processes))
                outputs += [worker.last_outputs()["vectors"] for worker in workers]
        teams.append(teams.pop(0))
    _check_alike(outputs)
    rates = {team: count / (rounds * seconds) for team, count in calls.items()}
    memory = {team: int(np.median(each)) for team, each in sizes.items()}
    return Section(
        f"{_WORKERS} fastembed workers: texts a second / PSS",
        [
            *(Figure(t, n, f"{n:.0f} / {format_size(memory[t])}") for t, n in rates.items()),
            at_most("PSS against the smaller", memory[shared] / min(map(memory.get, peers)), 0.5),
            at_least("Speed against the faster", rates[shared] / max(map(rates.get, peers)), 1),
        ],
    )


def chromadb(folder: str, rounds: int, target: float, trims: bool = False) -> Section:
    announce("chromadb queries")
    start, seconds = partial(start_worker, "chromadb", folder, _FEED), 2
    with _daemon() as (server, under_exec), start(under_exec) as ours, start([_PYTHON]) as peer:
        times: dict[Worker, list[int]] = {ours: [], peer: []}
        turn([ours, peer], 0)
        if trims:
            with inferd.connect(server.local) as client:
                (model,) = client.models()
                client.update(model.name, trim_padding="attention_mask", programs=model.used_by)
            turn([ours], 0)
        footprint.wait_for_compilers(server)
        for worker in [ours, peer] * rounds:
            time.sleep(PAUSE_S)
            times[worker] += turn([worker], seconds)
        _check_alike([worker.last_outputs()["found"] for worker in times])
    own, alone = (Timing.of(each, rounds * seconds).p50 for each in times.values())
    shown = f"{format_duration(own)} / {format_duration(alone)}"
    figures = [Figure("Under exec / alone", own, shown), at_least("Speed-up", alone / own, target)]
    return Section("A chromadb query, p50" + ", with its padding trimmed" * trims, figures)


@contextmanager
def _daemon() -> Iterator[tuple[Server, list[str | Path]]]:
    """One with default settings, and the command that starts a Python which uses it."""
    with inferd.embedded() as client:
        status, program = client.status(), Path(sys.executable).with_name("infer-ctl")
        address = status.addresses[0]
        yield Server(status.pid, "", address), [program, "exec", "--address", address, _PYTHON]
        if not client.models():
            raise BenchmarkError("the program's model did not run in the daemon")


def _check_alike(outputs: list[np.ndarray]) -> None:
    if not all(np.allclose(each, outputs[0], rtol=1e-4, atol=1e-5) for each in outputs):
        raise BenchmarkError("the program's outputs under exec differ from its own")


if __name__ == "__main__":
    run(partial(score, __doc__, measure))
