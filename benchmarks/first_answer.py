"""From request to first answer: an evicted model, against a new session on its source file."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

import inferd
from contenders import Tensors
from failures import BenchmarkError
from inferd.units import format_duration
from scorecard import Figure, Section, announce, met_if
from turns import PAUSE_S
from workloads import Workload

THREADS = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class PeerTurn:
    load_s: float
    run_s: float
    outputs: Tensors


@dataclass(frozen=True)
class OurTurn:
    evicted_s: float
    warm_s: float
    outputs: Tensors


def compare(client: inferd.Client, workload: Workload, rounds: int, target: int | None) -> Section:
    announce(workload.title)
    client.load(workload.model, name="m", options={"threads": THREADS})
    peers: list[PeerTurn] = []
    ours: list[OurTurn] = []
    turns: list[Callable[[], None]] = [
        lambda: peers.append(_peer_turn(workload)),
        lambda: ours.append(_our_turn(client, workload.feed)),
    ]
    for _ in range(rounds):
        for turn in turns:
            turn()
        turns.reverse()
    return Section(f"{workload.title}, {THREADS} threads", _figures(peers, ours, target))


def _peer_turn(workload: Workload) -> PeerTurn:
    import onnxruntime  # Not before `contenders` has turned its telemetry off.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    time.sleep(PAUSE_S)
    start = time.perf_counter()
    session = onnxruntime.InferenceSession(workload.model, options, ["CPUExecutionProvider"])
    loaded = time.perf_counter()
    arrays = session.run(None, workload.feed)
    answered = time.perf_counter()
    names = [output.name for output in session.get_outputs()]
    return PeerTurn(loaded - start, answered - loaded, dict(zip(names, arrays, strict=True)))


def _our_turn(client: inferd.Client, feed: Tensors) -> OurTurn:
    client.unload("m")
    time.sleep(PAUSE_S)
    if (state := client.model("m").state) != "cold":
        raise BenchmarkError(f"the model is {state} after it was unloaded, and should be cold")
    start = time.perf_counter()
    outputs = client.infer("m", feed)
    answered = time.perf_counter()
    client.infer("m", feed)
    return OurTurn(answered - start, time.perf_counter() - answered, outputs)


def _figures(peers: list[PeerTurn], ours: list[OurTurn], target: int | None) -> list[Figure]:
    peer = median(turn.load_s + turn.run_s for turn in peers)
    evicted = median(turn.evicted_s for turn in ours)
    times = {
        "plain session, load and run": peer,
        "  its load": median(turn.load_s for turn in peers),
        "  its run": median(turn.run_s for turn in peers),
        "inferd, evicted": evicted,
        "inferd, warm": median(turn.warm_s for turn in ours),
    }
    speedup = peer / evicted
    goal = (f"at least {target}x", met_if(speedup >= target)) if target else ()
    same = sum(_identical(a.outputs, b.outputs) for a, b in zip(peers, ours, strict=True))
    return [
        *(Figure(label, seconds, format_duration(seconds)) for label, seconds in times.items()),
        Figure("speed-up", speedup, f"{speedup:.2f}x", *goal),
        Figure(
            "rounds with bit-identical outputs",
            same,
            f"{same} of {len(ours)}",
            "all",
            met_if(same == len(ours)),
        ),
    ]


def _identical(first: Tensors, second: Tensors) -> bool:
    def bits(outputs: Tensors) -> dict[str, object]:
        return {name: (each.dtype, each.shape, each.tobytes()) for name, each in outputs.items()}

    return bits(first) == bits(second)
