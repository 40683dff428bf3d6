"""The call that compares two models, or one model in two settings."""

import os
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from msgspec.structs import replace

from inferd import errors, sources
from inferd.analysis import comparison
from inferd.analysis.comparison import Comparison, Side, Speed
from inferd.analysis.intermediates import Intermediates, Selection
from inferd.analysis.timer import CallTimer
from inferd.client.arguments import Duration, Size
from inferd.client.base import OnProgress, ignore
from inferd.client.inference import InferenceCalls
from inferd.client.intermediates import IntermediateCalls, over, patterns
from inferd.transport.waiting import Deadline, deadline_after, time_left
from inferd.types import File, Model, ModelOptions, Progress
from inferd.units import parse_duration, parse_size
from inferd.v1 import intermediates_pb2, models_pb2
from inferd.wire.messages import build, read

Feed: TypeAlias = Mapping[str, object]
Options: TypeAlias = ModelOptions | Mapping[str, Any] | None

DEFAULT_LIMIT = "1GB"
DEFAULT_DURATION = "2s"

_FEWEST_ROUNDS = 5
_SAMPLES_IN_DURATION = 40


class _LoadedSide(NamedTuple):
    side: Side
    model: Model


class ComparisonCalls(IntermediateCalls, InferenceCalls):
    async def compare(
        self,
        a: sources.ModelSource,
        b: sources.ModelSource,
        inputs: Feed | Callable[[Model], Feed] | None = None,
        *,
        options_a: Options = None,
        options_b: Options = None,
        tensors: str | Sequence[str] = (),
        limit: Size = DEFAULT_LIMIT,
        duration: Duration = DEFAULT_DURATION,
        progress: OnProgress | None = None,
        timeout: float | None = None,
    ) -> Comparison:
        """Run two served models or sources on the same inputs, and measure B against A.

        Inputs are random unless given, or made by a function of the signature that both share.
        `tensors` and `limit` choose among A's inner tensors, and the timing takes `duration`.
        What has to be loaded is a temporary model, which ends with the call.
        """
        selection = Selection(parse_size(limit), patterns(tensors), as_float=True)
        seconds, report = parse_duration(duration), progress or ignore
        deadline = deadline_after(timeout)
        async with (
            self._loaded_side(a, options_a, report, deadline) as (side_a, model_a),
            self._loaded_side(b, options_b, report, deadline) as (side_b, model_b),
        ):
            shared = replace(model_a, inputs=comparison.shared_inputs(model_a, model_b))
            feed = (inputs or _random)(shared) if inputs is None or callable(inputs) else inputs
            answers = [await self._answer(model, feed, deadline) for model in (model_a, model_b)]
            of_a, of_b = await self._intermediates_of_both(
                model_a, model_b, feed, selection, report, deadline
            )
            report(Progress("timing"))
            speed = await self._time_both(model_a, model_b, feed, seconds, deadline)
        report(Progress("comparing"))
        layers = await self._channel.waiter.offload(
            lambda: comparison.layer_differences(of_a, of_b)
        )
        known_to_b = {layer.name for layer in layers} | {tensor.name for tensor in of_b.left_out}
        outputs = comparison.output_differences(*answers)
        return Comparison(
            a=side_a,
            b=side_b,
            inputs={name: value.shape for name, value in feed.items() if type(value) is np.ndarray},
            verdict=comparison.verdict(outputs),
            outputs=outputs,
            layers=layers,
            first_growth=next((layer for layer in layers if layer.lost_db), None),
            unmatched=tuple(name for name in of_a.values if name not in known_to_b),
            left_out=tuple(tensor.name for tensor in (*of_a.left_out, *of_b.left_out)),
            speed=speed,
        )

    @asynccontextmanager
    async def _loaded_side(
        self,
        source: sources.ModelSource,
        given: Options,
        progress: OnProgress,
        deadline: Deadline,
    ) -> AsyncIterator[_LoadedSide]:
        """The served model if it has these options, and otherwise one loaded for the block."""
        served = await self._served(source, time_left(deadline))
        options = over(served, given)
        if served and options == served.options:
            yield _LoadedSide(Side(served.name, served.device, options), served)
            return
        if served:
            label, uploaded, files = served.name, [], await self._files(served, deadline)
        else:
            found, _ = await self._upload_model(source, progress, time_left(deadline))
            label, uploaded = found.description, found.files
            files = [local.file for local in uploaded]
        name = f"compare-{os.urandom(6).hex()}"
        request = build(
            models_pb2.LoadModelRequest, name=name, files=files, source=label, options=options
        )
        try:
            model = await self._load(request, uploaded, progress, deadline, temporary=True)
            yield _LoadedSide(Side(label, model.device, options), model)
        except errors.Error as error:
            raise type(error)(str(error).replace(name, label)) from None
        finally:
            await self._channel.release((Model, name))

    async def _files(self, model: Model, deadline: Deadline) -> list[File]:
        request = intermediates_pb2.ListModelFilesRequest(name=model.name, version=model.version)
        response = await self._channel.call(request, deadline)
        return [read(file, File) for file in response.files]

    async def _answer(self, model: Model, feed: Feed, deadline: Deadline) -> dict[str, Any]:
        return await self.infer(
            model.name, feed, version=model.version, timeout=time_left(deadline)
        )

    async def _intermediates_of_both(
        self,
        a: Model,
        b: Model,
        feed: Feed,
        selection: Selection,
        progress: OnProgress,
        deadline: Deadline,
    ) -> tuple[Intermediates, Intermediates]:
        """The selection of A's tensors, and those of B's that have the same names."""
        of_a = await self._inspect(a.name, a.version, feed, selection, progress, deadline)
        if not of_a.values:
            return of_a, Intermediates((), (), (), {})
        same = replace(selection, patterns=(), names=tuple(of_a.values))
        return of_a, await self._inspect(b.name, b.version, feed, same, progress, deadline)

    async def _time_both(
        self, a: Model, b: Model, feed: Feed, seconds: float, deadline: Deadline
    ) -> Speed:
        times: tuple[list[float], list[float]] = [], []
        order, end = list(zip((a, b), times, strict=True)), time.perf_counter() + seconds
        while len(times[0]) < _FEWEST_ROUNDS or time.perf_counter() < end:
            for model, own in order:
                own.append(
                    await self._median_time(model, feed, seconds / _SAMPLES_IN_DURATION, deadline)
                )
            order.reverse()  # So that a drift in the machine's speed favours neither.
        return Speed.of(*times)

    async def _median_time(
        self, model: Model, feed: Feed, seconds: float, deadline: Deadline
    ) -> float:
        """Time calls for a while. The first is left out, since it refills the CPU's caches."""
        timer = CallTimer(time.perf_counter(), seconds, finish_last=True)
        await self._answer(model, feed, deadline)
        for _ in timer:
            await self._answer(model, feed, deadline)
        return float(np.median(timer.times))


def _random(model: Model) -> Feed:
    from inferd.inputs.random import random_inputs  # Or every command would pay for its import.

    return random_inputs(model.inputs)
