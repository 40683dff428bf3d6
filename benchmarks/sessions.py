"""Compare Whisper's decoding in a session with onnxruntime in process, and with plain calls.

Needs the model that `make whisper` exports. Exits with status 1 unless every target is met.
"""

import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from unittest import mock

from msgspec import msgpack

import inferd
from failures import BenchmarkError, WorkloadUnavailable, run
from inferd.units import format_duration, format_size
from inferd.wire.frames import Reply
from inferd.wire.lane import Lane
from scorecard import Figure, Section, announce, at_most, met_if, score
from turns import PAUSE_S

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "build/whisper"
sys.path.append(str(ROOT / "examples/whisper"))

import audio  # noqa: E402
import transcribe as whisper  # noqa: E402

PEER, SESSION, PLAIN = "onnxruntime in process", "in a session", "with no session"


def measure(quick: bool) -> Iterator[Section]:
    if not (FOLDER / whisper.MODELS["decoder"]).exists():
        raise WorkloadUnavailable("there is no exported Whisper; run `make whisper`")
    steps, rounds = (10, 1) if quick else (200, 9)
    announce(f"{steps} decoding steps")
    own, empty = whisper.in_process(FOLDER), whisper.empty_cache(FOLDER)
    with inferd.embedded() as client:
        features = audio.log_mel(audio.speak(client))
        for name, file in whisper.MODELS.items():
            client.load(FOLDER / file, name)

        @contextmanager
        def decoding(way: str) -> Iterator[Iterator[int]]:
            """The encoder has run, and the decoder's first step is next."""
            with client.session(whisper.CARRY) as session:
                others = whisper.carrying(own if way == PEER else client.infer)
                infer = session.infer if way == SESSION else others
                yield whisper.decode(infer, whisper.encode(infer, features), empty)

        times = {way: [] for way in (PEER, SESSION, PLAIN)}
        order, heard = list(times), set()
        for _ in range(1 + rounds):
            for way in order:
                with decoding(way) as tokens:
                    time.sleep(PAUSE_S)
                    start = time.perf_counter()
                    heard.add(tuple(islice(tokens, steps)))
                    times[way].append(time.perf_counter() - start)
            order.append(order.pop(0))
        if len(heard) != 1:
            raise BenchmarkError(f"the contenders gave different tokens: {heard}")
        crossed = {}
        for way in SESSION, PLAIN:
            with decoding(way) as tokens:
                crossed[way] = [_crossing(tokens) for _ in range(steps)]

    def ratio(way: str) -> float:
        return statistics.median(
            a / b for a, b in zip(times[way][1:], times[PEER][1:], strict=True)
        )

    medians = {way: statistics.median(seconds[1:]) for way, seconds in times.items()}
    yield Section(
        f"whisper-tiny, {steps} decoding steps",
        [
            *(Figure(way, seconds, format_duration(seconds)) for way, seconds in medians.items()),
            at_most("a session against in process", ratio(SESSION), 1.1),
            Figure("no session against in process", ratio(PLAIN), f"{ratio(PLAIN):.2f}x"),
        ],
    )
    yield Section("Bytes across the lane in a step", list(_sizes(crossed)))


def _sizes(crossed: dict[str, list[int]]) -> Iterator[Figure]:
    """The first step takes the prompt, and so is not like the others."""
    for way, (_, second, *_, last) in crossed.items():
        shown = "{:,} B".format if way == SESSION else format_size
        yield Figure(f"{way}, the second", second, shown(second))
        verdict = ("no more", met_if(last <= second)) if way == SESSION else ()
        yield Figure(f"{way}, the last", last, shown(last), *verdict)


def _crossing(tokens: Iterator[int]) -> int:
    """The frames and the payloads of one step, both ways."""
    sizes, send, receive = [], Lane.send, Lane.receive

    def sending(lane, frame, used=0):
        sizes.append(len(msgpack.encode(frame)) + used)
        send(lane, frame, used)

    def receiving(lane, decoder):
        if isinstance(frame := receive(lane, decoder), Reply):
            sizes.append(len(msgpack.encode(frame)) + frame.payload_size)
        return frame

    with mock.patch.multiple(Lane, send=sending, receive=receiving):
        next(tokens)
    return sum(sizes)


if __name__ == "__main__":
    run(partial(score, __doc__, measure))
