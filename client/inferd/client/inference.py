"""The calls that run a model."""

import sys
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, TypeAlias

from msgspec.structs import replace

from inferd.analysis.trace.file import Trace
from inferd.client.arguments import OPENTELEMETRY, build_request, traceparent
from inferd.client.base import Base
from inferd.errors import InvalidArgument
from inferd.transport.channel import Channel
from inferd.transport.routing import InFlightCall, Router
from inferd.transport.waiting import deadline_after
from inferd.types import Priority
from inferd.wire.codec import Payload
from inferd.wire.frames import MAX_PLANS, NORMAL, PRIORITIES, Request, Tensor
from inferd.wire.prepared import Layout, Plan

Feeds: TypeAlias = Iterable[Mapping[str, object]] | AsyncIterable[Mapping[str, object]]

_LISTS = (type(None), list, tuple)
_NO_PLAN = None, None
_MAX_MODELS = 256
_WINDOW = 24
_WINDOW_BYTES = 256 << 20


class InferenceCalls(Base):
    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._plans = _Plans()
        self._routers = [Router(channel) for _ in PRIORITIES]

    async def infer(
        self,
        model: str,
        inputs: Mapping[str, object],
        *,
        outputs: Sequence[str] | None = None,
        version: int | None = None,
        priority: Priority = "normal",
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """Run a model, and return its outputs by name: all of them, or those in `outputs`.

        A tensor is a numpy array, a sequence a list, a map a dict and an absent optional None.
        Nested lists of numbers are converted to the type that the model takes, if they fit it.
        """
        deadline = None if timeout is None else deadline_after(timeout)
        arguments: object = None
        is_plain = type(model) is str and type(inputs) is dict and type(outputs) in _LISTS
        if is_plain and not (OPENTELEMETRY in sys.modules and traceparent()):
            wanted = [*outputs] if outputs else None
            arguments = [*inputs], wanted, version, type(version), priority, timeout is None
            planned, plan = self._plans.get(model, _NO_PLAN)
            if plan and planned == arguments and (frame := plan.inputs.pack([*inputs.values()])):
                router = self._routers[plan.request.priority]
                return await router.call_prepared(plan, frame, deadline)
        request, payload = build_request(model, inputs, outputs, version, priority)
        request.has_deadline = timeout is not None
        if arguments and not payload.size and self._channel.is_local:
            self._plans.consider(request, arguments)
        return await self._routers[request.priority].call(request, payload, deadline)

    async def infer_many(
        self,
        model: str,
        inputs: Feeds,
        *,
        outputs: Sequence[str] | None = None,
        version: int | None = None,
        priority: Priority = "normal",
        timeout: float | None = None,
    ) -> AsyncGenerator[dict[str, Any]]:
        """Yield the outputs for each of the inputs, in order. The timeout is for each wait.

        It reads ahead, so that the engine always has work. A failure is raised in its own place,
        after the outputs of all the inputs before it.
        """
        calls: deque[InFlightCall] = deque()
        failure = None
        try:
            async with aclosing(_requests(model, inputs, outputs, version, priority)) as requests:
                async for each in requests:
                    if isinstance(each, Exception):
                        failure = each
                        break
                    each[0].has_deadline = timeout is not None
                    router = self._routers[each[0].priority]
                    while calls and not _fits(len(calls), each[1]):
                        yield await calls.popleft().finish(deadline_after(timeout))
                    while (
                        not (call := await router.start(*each, deadline_after(timeout))) and calls
                    ):
                        yield await calls.popleft().finish(deadline_after(timeout))
                    if call:
                        calls.append(call)
                    else:
                        yield await router.call(*each, deadline_after(timeout), True)
            while calls:
                yield await calls.popleft().finish(deadline_after(timeout))
        finally:
            for call in calls:
                call.abandon()
        if failure:
            raise failure

    async def profile(
        self,
        model: str,
        inputs: Mapping[str, object],
        *,
        outputs: Sequence[str] | None = None,
        version: int | None = None,
        timeout: float | None = None,
    ) -> tuple[dict[str, Any], Trace]:
        """As `infer`, and also return this one call's trace. It needs and disturbs no capture."""
        deadline = deadline_after(timeout)
        request, payload = build_request(model, inputs, outputs, version)
        result, reply = await self._routers[NORMAL].by_grpc(
            request, payload, deadline, profile=True
        )
        return result, Trace(reply.trace)


class _Plans(dict[str, tuple[object, Plan]]):
    """By model: the other arguments of a call that was repeated, and the plan for it."""

    def __init__(self) -> None:
        self._last_seen: dict[str, object] = {}

    def consider(self, request: Request, arguments: object) -> None:
        """Make a plan for a call that is like its model's last, so that no one-off pays for it."""
        model, inputs = request.model, request.inputs.values()
        seen = arguments, [(v.dtype, v.shape) for v in inputs if type(v) is Tensor]
        if self._last_seen.get(model) != seen:
            if len(self._last_seen) >= _MAX_MODELS:
                self._last_seen.clear()
                self.clear()
            self._last_seen[model] = seen
            return
        number = old[1].number if (old := self.get(model)) else len(self) % MAX_PLANS
        if layout := Layout.of(number, request.inputs):
            self[model] = arguments, Plan(number, replace(request, plan=number), layout)


def _fits(in_flight: int, payload: Payload) -> bool:
    return in_flight < 2 or (in_flight < _WINDOW and in_flight * payload.size < _WINDOW_BYTES)


async def _requests(
    model: str,
    inputs: Feeds,
    outputs: Sequence[str] | None,
    version: int | None,
    priority: Priority,
) -> AsyncGenerator[tuple[Request, Payload] | Exception]:
    """Each with a copy of its tensors, since whoever gives them may fill the same arrays again."""

    def take(feed: Mapping[str, object]) -> tuple[Request, Payload]:
        request, payload = build_request(model, feed, outputs, version, priority)
        return request, payload.detach()

    try:
        if isinstance(inputs, AsyncIterable):
            async for feed in inputs:
                yield take(feed)
        elif isinstance(inputs, Iterable) and not isinstance(inputs, Mapping):
            for feed in inputs:
                yield take(feed)
        else:
            kind = type(inputs).__name__
            raise InvalidArgument(f"give a list or an iterator of dicts of inputs, not {kind}")
    except Exception as failure:
        yield failure
