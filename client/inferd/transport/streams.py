"""Calls by gRPC, on streams that stay open: opening one takes longer than a small model runs."""

import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from inferd import errors
from inferd.transport.connection import Connection, time_left
from inferd.transport.duplex import Duplex
from inferd.transport.failures import was_cut_off
from inferd.transport.pool import Pool
from inferd.v1.inference_pb2 import StreamInferRequest
from inferd.wire import protos
from inferd.wire.codec import Payload, decode_all, expect_chunks
from inferd.wire.frames import Reply, Request
from inferd.wire.lane import NOTHING

T = TypeVar("T")
Parts: TypeAlias = Callable[[], Iterator[Any]]

_BALANCED_SECONDS = 2.0
"""A balancer picks a daemon for each stream. One that lasted could be neither drained nor moved."""


class Streams(Pool[Duplex]):
    """Of one RPC, whose calls are safe to repeat."""

    def __init__(self, connection: Connection, method: Any) -> None:
        super().__init__(connection)
        self._method = method
        self._born = WeakKeyDictionary[Duplex, float]()

    async def exchange(
        self,
        parts: Parts,
        receive: Callable[[Duplex, float | None], Awaitable[T]],
        deadline: float | None,
        sent_on: Duplex | None = None,
    ) -> T:
        begun = [sent_on] if sent_on else []

        async def attempt(left: float | None) -> T:
            may_be_stale = bool(self._idle)
            stream = begun.pop() if begun else await self.send(parts, deadline)
            try:
                answer = await receive(stream, deadline)
            except BaseException as failure:
                self.discard(stream)
                if not was_cut_off(failure):
                    raise
                self.discard_idle()  # It broke while idle, and so have they.
                if may_be_stale:
                    return await attempt(left)
                raise
            self.release(stream)
            return answer

        return await self._connection.persist(attempt, deadline)

    async def send(self, parts: Parts, deadline: float | None) -> Duplex:
        """If the stream fails, that shows when its answer is read."""
        while (stream := self.take_idle() or await self.acquire(deadline)) and self._is_spent(
            stream
        ):
            self.discard(stream)
        if stream is None:
            raise errors.FailedPrecondition("this client is closed")
        try:
            await stream.send(parts(), time_left(deadline))
        except BaseException:
            self.discard(stream)
            raise
        return stream

    async def _open(self, deadline: float | None) -> Duplex:
        expect_chunks()
        stream = self._connection.transport.duplex(self._method)
        if self._connection.is_balanced:
            self._born[stream] = time.monotonic()
        return stream

    def _is_spent(self, stream: Duplex) -> bool:
        age = time.monotonic() - self._born[stream] if self._connection.is_balanced else 0
        return age > _BALANCED_SECONDS or stream.has_ended()


def call_parts(request: Request, payload: Payload, profile: bool = False) -> Parts:
    head = StreamInferRequest()
    protos.fill_request(head.head, request)
    head.head.profile = profile
    return partial(with_chunks, head, payload)


def with_chunks(head: Any, payload: Payload) -> Iterator[Any]:
    yield head
    for chunk in payload.chunks():
        yield type(head)(chunk=chunk)


async def receive_reply(stream: Duplex, deadline: float | None) -> tuple[dict[str, Any], Reply]:
    """The outputs, and what else the daemon said."""
    reply = protos.reply_from_proto((await stream.receive(time_left(deadline))).head)
    return await receive_outputs(reply, b"", stream, deadline), reply


async def receive_outputs(
    reply: Reply, first_chunk: bytes, stream: Duplex, deadline: float | None
) -> dict[str, Any]:
    size, received = reply.payload_size, len(first_chunk)
    payload = np.empty(size, np.uint8).data if size else NOTHING
    if received:
        payload[:received] = first_chunk
    while received < size:
        chunk = (await stream.receive(time_left(deadline))).chunk
        payload[received : received + len(chunk)] = chunk
        received += len(chunk)
    return decode_all(reply.outputs, payload)
