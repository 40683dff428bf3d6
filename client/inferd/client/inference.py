"""The calls that run a model."""

from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, TypeAlias

from inferd.analysis.trace.file import Trace
from inferd.client.arguments import prepare
from inferd.client.base import Base
from inferd.errors import InvalidArgument
from inferd.transport.connection import Connection, deadline_after
from inferd.transport.paths import Flight, Paths
from inferd.transport.streams import call_parts, receive_reply
from inferd.types import Priority
from inferd.wire.codec import Payload
from inferd.wire.frames import NORMAL, PRIORITIES, Request

Feeds: TypeAlias = Iterable[Mapping[str, object]] | AsyncIterable[Mapping[str, object]]

_WINDOW = 24
_WINDOW_BYTES = 256 << 20


class InferenceCalls(Base):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._paths = [Paths(connection) for _ in PRIORITIES]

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
        request, payload = prepare(model, inputs, outputs, version, priority)
        return await self._paths[request.priority].call(request, payload, deadline)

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
        flights: deque[Flight] = deque()
        try:
            async with aclosing(_requests(model, inputs, outputs, version, priority)) as requests:
                async for each in requests:
                    if isinstance(each, Exception):
                        flights.append(Flight.failed(each))
                        break
                    request, payload = each
                    paths = self._paths[request.priority]
                    while flights and not (paths.has_room() and _fits(len(flights), payload)):
                        yield await flights.popleft().land(deadline_after(timeout))
                    flights.append(await paths.launch(request, payload, deadline_after(timeout)))
            while flights:
                yield await flights.popleft().land(deadline_after(timeout))
        finally:
            for flight in flights:
                flight.abandon()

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
        request, payload = prepare(model, inputs, outputs, version)
        parts, streams = call_parts(request, payload, profile=True), self._paths[NORMAL].streams
        result, reply = await streams.exchange(parts, receive_reply, deadline)
        return result, Trace(reply.trace)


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
        request, payload = prepare(model, feed, outputs, version, priority)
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
