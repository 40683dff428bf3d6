"""The calls that tune a model."""

from collections.abc import Mapping
from functools import partial

from inferd import errors
from inferd.calls.arguments import Duration
from inferd.calls.connection import deadline_after
from inferd.calls.models import ModelCalls
from inferd.calls.progress import OnProgress, follow, ignore
from inferd.calls.requests import prepare
from inferd.calls.streams import with_chunks
from inferd.types import Goal, Model, TuneOptions, TuneReport
from inferd.units import parse_duration
from inferd.v1 import tuning_pb2 as pb
from inferd.wire import protos
from inferd.wire.messages import build, read


class TuningCalls(ModelCalls):
    async def tune(
        self,
        name: str,
        inputs: Mapping[str, object],
        *,
        goal: Goal = "latency",
        concurrency: int | None = None,
        duration: Duration = "2s",
        dry_run: bool = False,
        progress: OnProgress | None = None,
        timeout: float | None = None,
    ) -> TuneReport:
        """Time a model on typical inputs under other options, and serve it with the best.

        `duration` is for each trial. The options that the model was loaded with stay as they are.
        """
        if goal not in ("latency", "throughput"):
            raise errors.InvalidArgument(f"a goal is latency or throughput, not {goal!r:.40}")
        options = TuneOptions(goal, concurrency or 0, parse_duration(duration), dry_run)
        request, payload = prepare(name, inputs, None, None)
        protos.fill_request((head := build(pb.TuneHead, options=options)).call, request)
        parts = partial(with_chunks, pb.TuneModelRequest(head=head), payload)
        receive = partial(follow, TuneReport, progress or ignore)
        method = self._connection.tuning.TuneModel
        return await self._connection.stream(method, parts, receive, deadline_after(timeout))

    async def reset_tuning(self, name: str, *, timeout: float | None = None) -> Model:
        """Serve a model as it was before any tuning."""
        request = build(pb.ResetTuningRequest, name=name)
        response = await self._call(self._connection.tuning.ResetTuning, request, timeout)
        return read(response.model, Model)
