"""Calls by gRPC, on streams that stay open: opening one takes longer than a small model runs."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from inferd import errors
from inferd.calls.connection import time_left
from inferd.calls.duplex import Duplex
from inferd.calls.pool import Pool
from inferd.v1.inference_pb2 import StreamInferRequest
from inferd.wire import protos
from inferd.wire.arena import NOTHING
from inferd.wire.codec import Payload, decode_all
from inferd.wire.frames import Reply, Request


class Streams(Pool[Duplex]):
    async def call(
        self,
        request: Request,
        payload: Payload,
        deadline: float | None,
        *,
        profile: bool = False,
        sent_on: Duplex | None = None,
    ) -> tuple[dict[str, Any], Reply]:
        """The outputs, and what else the daemon said."""
        begun = [sent_on] if sent_on else []

        async def attempt(_: float | None) -> tuple[dict[str, Any], Reply]:
            stream = begun.pop() if begun else await self.send(request, payload, deadline, profile)
            try:
                answer = await _receive(stream, deadline)
            except BaseException:
                self.discard(stream)
                raise
            self.release(stream)
            return answer

        return await self._connection.persist(attempt, deadline)

    async def send(
        self, request: Request, payload: Payload, deadline: float | None, profile: bool = False
    ) -> Duplex:
        """If the stream fails, that shows when its answer is read."""
        head = StreamInferRequest()
        protos.fill_request(head.head, request)
        head.head.profile = profile
        while (stream := self.take_idle() or await self.acquire(deadline)) and stream.has_ended():
            self.discard(stream)
        if stream is None:
            raise errors.FailedPrecondition("this client is closed")
        try:
            await stream.send(_parts(head, payload), time_left(deadline))
        except BaseException:
            self.discard(stream)
            raise
        return stream

    async def _open(self, deadline: float | None) -> Duplex:
        return self._connection.transport.duplex(self._connection.inference.StreamInfer)


def _parts(head: StreamInferRequest, payload: Payload) -> Iterator[StreamInferRequest]:
    yield head
    for chunk in payload.chunks():
        yield StreamInferRequest(chunk=chunk)


async def _receive(stream: Duplex, deadline: float | None) -> tuple[dict[str, Any], Reply]:
    reply = protos.reply_from_proto((await stream.receive(time_left(deadline))).head)
    size, received = reply.payload_size, 0
    payload = np.empty(size, np.uint8).data if size else NOTHING
    while received < size:
        chunk = (await stream.receive(time_left(deadline))).chunk
        payload[received : received + len(chunk)] = chunk
        received += len(chunk)
    return decode_all(reply.outputs, payload), reply
