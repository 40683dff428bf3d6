"""inferd against onnxruntime in process, on one GPU. `make bench-gpu` runs it for each provider."""

import argparse
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from rich.console import Console

import failures
import inferd
from contenders import MODEL
from gpu_kit import models
from gpu_kit.part import Part
from gpu_kit.results import HARDWARE
from inferd.units import format_size
from scorecard import Figure, Section, at_least, at_most, tabulate
from turns import Timing, take_turns, turn
from worker import Worker, start_worker
from workloads import Workload

COUNTS = (1, 4, 8)
PEER, INFERD = "in process", "inferd"
ROUNDS, SECONDS = 6, 0.5


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    part = Part.current()
    parser.add_argument(
        "--quick",
        action=argparse.BooleanOptionalAction,
        default=part.kind != HARDWARE,
        help="only show that the benchmark runs, which is the default without a GPU",
    )
    quick = parser.parse_args().quick
    console = Console(highlight=False, markup=False, width=100)
    with tempfile.TemporaryDirectory(prefix="inferd-bench-") as folder:
        workloads = _workloads(Path(folder), quick)
        for workload in workloads:
            part.record(workload.title, "not reached")
        for workload in workloads:
            console.print(f"Measuring {workload.title}")
            part.record(workload.title, "unfinished")
            try:
                figures = _measure(part, workload, *((1, 1) if quick else (ROUNDS, SECONDS)))
            except (failures.BenchmarkError, inferd.Error) as error:
                console.print(f"error: {error}")
                part.record(workload.title, "failed", message=str(error))
                continue
            console.print(tabulate([Section(f"{workload.title} ({part.kind})", figures)]))
            if quick:
                console.print("A quick run measures too little to judge any target by.")
                part.record(workload.title, "passed")
                continue
            part.record(workload.title, "passed", figures=[asdict(each) for each in figures])
            for each in figures:
                if each.outcome:
                    label = f"{workload.title}: {each.label}"
                    part.record(label, each.outcome, measured=each.shown, target=each.target)
    return 0


def _workloads(folder: Path, quick: bool) -> list[Workload]:
    side = 32 if quick else 224
    encoder, network = folder / "encoder.onnx", folder / "network.onnx"
    encoder.write_bytes(models.encoder() if quick else models.encoder(width=384, layers=6))
    network.write_bytes(models.convolutional() if quick else models.convolutional(side, 64, 4))
    return [
        Workload("Encoder, 16 tokens", encoder, models.sentences()),
        Workload(f"Convolutional network, {side}x{side}", network, models.images(side=side)),
    ]


def _measure(part: Part, workload: Workload, rounds: int, seconds: float) -> list[Figure]:
    def timed(teams: dict[str, Sequence[Worker]], rounds: int = rounds) -> dict[str, Timing]:
        return take_turns(workload, teams, rounds, seconds, tolerance=models.TOLERANCE)

    def workers(stack: ExitStack, client: str, target: str, count: int) -> list[Worker]:
        return [
            stack.enter_context(start_worker(client, target, workload.feed)) for _ in range(count)
        ]

    def grow(client: str, target: str, before: int | None) -> tuple[list[Worker], dict[int, int]]:
        """Start a team, and read the card's memory at each size. All else is idle meanwhile."""
        team, taken = list[Worker](), {}
        for count in COUNTS:
            team += workers(stack, client, target, count - len(team))
            for length in (0, seconds):
                turn(team, length)
            if before is not None and (now := part.memory_used()) is not None:
                taken[count] = now - before
        return team, taken

    path, empty = str(workload.model), part.memory_used()
    with ExitStack() as stack:
        ways = [f"{PEER}, {part.provider}{way}" for way in ("", ", IOBinding")]
        trial = timed({way: workers(stack, way, path, 1) for way in ways}, min(rounds, 2))
        best = min(ways, key=lambda way: trial[way].p50)

    with ExitStack() as stack:
        peers, theirs = grow(best, path, empty)
        before = part.memory_used()
        client = stack.enter_context(inferd.embedded(device=part.device))
        client.load(workload.model, MODEL, device=part.device)
        callers, ours = grow(INFERD, client.status().addresses[0], before)
        timings = {n: timed({PEER: peers[:n], INFERD: callers[:n]}) for n in COUNTS}

    figures = [Figure("the faster peer", None, best)]
    for count, pair in timings.items():
        for name, taken in ((PEER, theirs), (INFERD, ours)):
            figures += _describe(f"{count} x {name}", pair[name], taken.get(count))
    one, most = timings[1], timings[count := COUNTS[-1]]
    gain = most[INFERD].throughput / most[PEER].throughput
    return [
        *figures,
        at_most("one caller's p50, over in process", one[INFERD].p50 / one[PEER].p50, 1.05),
        at_least(f"throughput, over {count} processes'", gain, 3),
        _memory_share(f"GPU memory, over {count} processes'", ours.get(count), theirs.get(count)),
    ]


def _describe(label: str, timing: Timing, memory: int | None) -> list[Figure]:
    return [
        Figure(f"{label}: p50", timing.p50, f"{timing.p50 * 1e3:.3f} ms"),
        Figure(f"{label}: p99", timing.p99, f"{timing.p99 * 1e3:.3f} ms"),
        Figure(f"{label}: calls a second", timing.throughput, f"{timing.throughput:,.0f}"),
        Figure(f"{label}: GPU memory", memory, format_size(memory) if memory else "unknown"),
    ]


def _memory_share(label: str, ours: int | None, theirs: int | None) -> Figure:
    target = 0.25
    if ours is None or theirs is None or min(ours, theirs) <= 0:
        why = "no NVML for this device" if None in (ours, theirs) else "the card's use did not grow"
        return Figure(label, None, why, f"at most {target}x", "unresolved")
    return at_most(label, ours / theirs, target)


if __name__ == "__main__":
    failures.run(main)
