"""Tuned models against onnxruntime in process, on inputs that the tuning never saw."""

import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import inferd
import libraries
import unchanged
from contenders import MODEL, Call, Tensors, in_process
from failures import run
from inferd.analysis.comparison import output_differences
from inferd.units import format_duration
from scorecard import Figure, Section, announce, at_least, score
from turns import PAUSE_S

_FOLDER = Path(__file__).parents[1] / "build/tuning"
_CASES = [
    ("minilm", "MiniLM", {"min_cosine": 0.98}, 2),
    ("resnet", "ResNet-50", {"min_agreement": 0.98}, 2),
    ("resnet", "ResNet-50", {"min_cosine": 0.98}, None),
    ("whisper", "Whisper's encoder", {"min_cosine": 0.98}, None),
    ("piper", "A Piper voice", {"min_cosine": 0.98}, None),
]
_ROUNDS, _SHORTEST_TURN = 8, 1.0


def measure(quick: bool) -> Iterator[Section]:
    for name, title, tolerance, target in _CASES:
        announce(title)
        yield _tuned(_FOLDER / name, title, tolerance, target, "1s" if quick else "10m")
    with tempfile.TemporaryDirectory(prefix="inferd-bench-") as folder:
        libraries.minilm(folder)
        yield unchanged.chromadb(folder, 1 if quick else 8, target=5, trims=True)


def _tuned(folder: Path, title: str, tolerance: dict, target: float | None, budget: str) -> Section:
    model, feeds = (folder / "model.onnx").resolve(), _feeds(folder / "measure")
    with inferd.embedded() as client:
        client.load(model.read_bytes(), MODEL)
        start = time.monotonic()
        report = client.tune(MODEL, _feeds(folder / "tune"), budget=budget, **tolerance)
        elapsed, ours = time.monotonic() - start, partial(client.infer, MODEL)
        for trial in report.trials:
            accuracy = trial.accuracy.describe() if trial.accuracy else ""
            speed = f"{trial.speedup or 0:.2f}x"
            print(" ", trial.form or "options", speed, accuracy, trial.reason, file=sys.stderr)
        with in_process(str(model)) as peer:
            pairs = [(peer(feed), ours(feed)) for feed in feeds]
            times = [
                [_time(call, feeds[n::_ROUNDS]) for call in (peer, ours)] for n in range(_ROUNDS)
            ]
    alone, tuned = np.mean(times, axis=0)
    ratio = float(np.median([theirs / own for theirs, own in times]))
    ((kind, least),) = tolerance.items()
    found = {"cosine": min(each.cosine for pair in pairs for each in output_differences(*pair))}
    if "logits" in pairs[0][0]:
        found["agreement"] = np.mean(
            [a["logits"].argmax() == b["logits"].argmax() for a, b in pairs]
        )
    form = (report.best.form or "options only") if report.best else "untuned"
    return Section(
        f"{title}, with {kind}={least}",
        [
            Figure(f"Tuning, which chose: {form}", elapsed, format_duration(elapsed)),
            Figure("In process / tuned", tuned, " / ".join(map(format_duration, (alone, tuned)))),
            at_least("Speed-up", ratio, target)
            if target
            else Figure("Speed-up", ratio, f"{ratio:.2f}x"),
            *(Figure(f"Its {name} there", float(n), f"{n:.4f}") for name, n in found.items()),
        ],
    )


def _feeds(folder: Path) -> list[Tensors]:
    return [dict(np.load(path)) for path in sorted(folder.iterdir())]


def _time(call: Call, feeds: list[Tensors]) -> float:
    """The mean time of a call."""
    time.sleep(PAUSE_S)
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < _SHORTEST_TURN:
        count += len([call(feed) for feed in feeds])
    return (time.perf_counter() - start) / count


if __name__ == "__main__":
    run(partial(score, __doc__, measure))
