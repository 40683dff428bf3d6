"""What ties a session to its engine: a lane or a gRPC stream of its own. It ends when that does."""

import socket
from contextlib import suppress
from typing import Any, Protocol, TypeAlias

from inferd import errors
from inferd.transport.connection import Connection, time_left
from inferd.transport.lanes import open_lane
from inferd.transport.streams import receive_outputs, with_chunks
from inferd.v1 import sessions_pb2 as pb
from inferd.wire import protos
from inferd.wire.codec import Payload, decode_all, expect_chunks
from inferd.wire.frames import Failure, Reply, Request, Step
from inferd.wire.lane import ANSWERS, Lane

Result: TypeAlias = tuple[dict[str, Any], int]
"""The outputs, and the version that gave them."""

_ATTEMPTS = 5


class Tether(Protocol):
    async def exchange(
        self, step: Step, payload: Payload, deadline: float | None
    ) -> Result | Failure:
        """A failure leaves the session as it was. An error ends it."""

    def interrupt(self) -> None:
        """End an exchange that another thread or task is in."""

    def close(self) -> None: ...

    def close_in_child(self) -> None: ...


async def open_tether(connection: Connection, first: Request, deadline: float | None) -> Tether:
    if connection.is_local:
        device = await _place(connection, first, "", deadline)
        if lane := await open_lane(connection, device, deadline):
            return _ByLane(connection, lane, device)
    return _ByStream(connection)


class _ByLane:
    def __init__(self, connection: Connection, lane: Lane, device: str) -> None:
        self._connection, self._lane, self._device = connection, lane, device

    async def exchange(
        self, step: Step, payload: Payload, deadline: float | None
    ) -> Result | Failure:
        lane = self._lane
        if payload.size:
            payload.write(lane.arena.reserve(0, payload.size))
        for _ in range(_ATTEMPTS):
            with suppress(OSError):  # The engine may have left word of why it hung up.
                lane.send(step, payload.size)
            if not await self._connection.transport.wait_for_frame(lane, time_left(deadline)):
                raise errors.timed_out()
            try:
                answer = lane.receive(ANSWERS)
            except OSError:
                raise errors.state_lost() from None
            if type(answer) is Reply:
                outputs = decode_all(answer.outputs, lane.payload(answer))
                lane.arena.trim(answer.payload_offset + answer.payload_size)
                return outputs, answer.version
            if isinstance(answer, Failure):
                if answer.reason == errors.StateLost.reason:
                    raise errors.StateLost(answer.message)
                return answer
            try:
                await _place(self._connection, step.request, self._device, deadline)
            except errors.Error as error:
                return Failure(error.reason, str(error))
        return Failure(
            errors.Unavailable.reason, "the engine does not take up the call; see the log"
        )

    def interrupt(self) -> None:
        with suppress(OSError):
            self._lane.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._lane.close()

    close_in_child = close


class _ByStream:
    def __init__(self, connection: Connection) -> None:
        expect_chunks()
        self._stream = connection.transport.duplex(connection.sessions.RunSession)

    async def exchange(
        self, step: Step, payload: Payload, deadline: float | None
    ) -> Result | Failure:
        protos.fill_step((head := pb.RunSessionRequest()).head, step)
        await self._stream.send(with_chunks(head, payload), time_left(deadline))
        response = await self._stream.receive(time_left(deadline))
        if response.HasField("failure"):
            return Failure(response.failure.reason, response.failure.message)
        reply = protos.reply_from_proto(response.head)
        return await receive_outputs(reply, b"", self._stream, deadline), reply.version

    def close(self) -> None:
        self._stream.close()

    interrupt = close

    def close_in_child(self) -> None:
        """Ending the stream would reset the parent's."""


async def _place(
    connection: Connection, request: Request, device: str, deadline: float | None
) -> str:
    asked = pb.PlaceSessionRequest(model=request.model, version=request.version, device=device)
    return str((await connection.call(connection.sessions.PlaceSession, asked, deadline)).device)
