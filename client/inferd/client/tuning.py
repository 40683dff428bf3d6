"""The calls that tune a model."""

import os
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from inferd.analysis.trace.file import Trace, every_kept_input
from inferd.client import arguments
from inferd.client.arguments import Duration, build_request
from inferd.client.base import OnProgress, follow, ignore
from inferd.client.compiler import receive_files
from inferd.client.text import TextCalls
from inferd.errors import InvalidArgument
from inferd.files import saving
from inferd.transport.grpc_connections import with_chunks
from inferd.transport.waiting import deadline_after
from inferd.types import Accuracy, Goal, Model, TuneOptions, TuneReport
from inferd.units import parse_duration
from inferd.v1 import tuning_pb2 as pb
from inferd.wire import protos
from inferd.wire.codec import Payload
from inferd.wire.messages import build, read

Feed: TypeAlias = Mapping[str, object]


class TuningCalls(TextCalls):
    async def tune(
        self,
        name: str,
        inputs: Feed | Iterable[Feed] | Iterable[str | tuple[str, str]] | Trace,
        *,
        min_cosine: float | None = None,
        min_agreement: float | None = None,
        max_error: float | None = None,
        goal: Goal = "latency",
        concurrency: int | None = None,
        duration: Duration = "2s",
        budget: Duration = "10m",
        programs: str | Sequence[str] = (),
        path: str | os.PathLike[str] | None = None,
        random: bool = False,
        dry_run: bool = False,
        progress: OnProgress | None = None,
        timeout: float | None = None,
    ) -> TuneReport:
        """Time a model in other forms and under other options, and serve it with the best.

        `inputs` are those of one call or of many, or a trace that kept them. A text model also
        takes texts, and a reranker pairs of a query and a document. With no tolerance,
        outputs move by float rounding at most. `duration` is for each trial, and `budget` for all.
        The winner is also saved at `path`. The options that the model was loaded with stay.
        Set `random` if inputs are made up, since those say nothing of a lossy form.
        """
        if goal not in ("latency", "throughput"):
            raise InvalidArgument(f"a goal is latency or throughput, not {goal!r:.40}")
        options = TuneOptions(
            goal=goal,
            concurrency=concurrency or 0,
            duration=parse_duration(duration),
            dry_run=dry_run,
            tolerance=Accuracy(min_cosine, min_agreement, max_error),
            budget=parse_duration(budget),
            programs=tuple(arguments.names(programs, "programs")),
            export=path is not None,
            random=random,
        )
        head, payload = build(pb.TuneHead, options=options), Payload()
        feeds = _feeds(name, inputs)
        if all(isinstance(each, str | tuple) and each != () for each in feeds):
            feeds = await self._feeds_of_texts(name, feeds, timeout)
        for number, feed in enumerate(feeds):
            request, _ = build_request(name, feed, None, None, payload=payload)
            protos.fill_request(head.more_calls.add() if number else head.call, request)
        head.call.payload_size = payload.size
        parts = partial(with_chunks, pb.TuneModelRequest(head=head), payload)
        with ExitStack() as stack:  # The file is begun first, so that a wrong path wastes no work.
            file = None if path is None else stack.enter_context(saving(Path(path).expanduser()))
            if file:
                file.write_bytes(b"")
            receive = partial(_receive, file, progress or ignore)
            return await self._channel.stream(parts, receive, deadline_after(timeout))

    async def reset_tuning(
        self, name: str, *, programs: str | Sequence[str] = (), timeout: float | None = None
    ) -> Model:
        """Serve a model as it was before any tuning: to these programs, or else to all."""
        named = arguments.names(programs, "programs")
        response = await self._call(
            build(pb.ResetTuningRequest, name=name, programs=named), timeout
        )
        return read(response.model, Model)


def _feeds(name: str, inputs: Any) -> list[Any]:
    if isinstance(inputs, Trace):
        return every_kept_input(inputs.iter_events(), name)
    is_one = isinstance(inputs, Mapping | str) or not isinstance(inputs, Iterable)
    if not (feeds := [inputs] if is_one else list(inputs)):
        raise InvalidArgument("a model is tuned on the inputs of at least one call")
    return feeds


async def _receive(
    path: Path | None, progress: OnProgress, events: AsyncGenerator[Any]
) -> TuneReport:
    report = await follow(TuneReport, progress, events)
    if path and report.file:
        await receive_files([report.file], lambda *_: path.open("wb"), progress, events)
    return report
