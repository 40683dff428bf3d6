"""Calls by lane, straight to one engine."""

import socket
import time
from contextlib import ExitStack, closing
from typing import Any

from inferd import errors
from inferd.transport.connection import Connection, time_left
from inferd.transport.pool import Pool
from inferd.v1 import inference_pb2
from inferd.wire.codec import Payload, decode_all
from inferd.wire.frames import PROTOCOL_VERSION, Failure, Reply, Request, Welcome
from inferd.wire.lane import ANSWERS, NOTHING, Arena, Lane

_HANDSHAKE_SECONDS = 5.0
_PAUSE_SECONDS = 1.0


class Lanes(Pool[Lane]):
    def __init__(self, connection: Connection, device: str) -> None:
        super().__init__(connection)
        self._device = device
        self._paused_until = 0.0

    def may_open(self) -> bool:
        return (
            self._connection.is_local
            and not self._closed
            and time.monotonic() >= self._paused_until
        )

    def send(self, lane: Lane, request: Request, payload: Payload) -> bool:
        """Say whether it went. If not, the lane is gone."""
        try:
            if payload.size:
                payload.write(lane.arena.reserve(0, payload.size))
            lane.send(request, payload.size)
        except BaseException as failure:
            self.discard(lane)
            if not isinstance(failure, OSError):
                raise
            self.discard_idle()  # It broke while idle, so the other idle ones have too.
            return False
        return True

    async def receive(
        self, lane: Lane, request: Request, deadline: float | None
    ) -> dict[str, Any] | None:
        """The outputs, or None if the request has to go to the daemon. Gives the lane back."""
        reusable = False
        try:
            timeout = None if deadline is None else time_left(deadline)
            if not await self._connection.transport.wait_for_frame(lane, timeout):
                raise errors.timed_out()
            try:
                answer = lane.receive(ANSWERS)
            except OSError:
                self.discard_idle()
                request.suspect = True
                return None
            if type(answer) is Reply:
                if used := answer.payload_offset + answer.payload_size:
                    outputs = decode_all(answer.outputs, lane.payload(answer))
                    lane.arena.trim(used)
                else:
                    outputs = decode_all(answer.outputs, NOTHING)
                reusable = True
                return outputs
            lane.arena.trim(request.payload_size)
            reusable = True
            if isinstance(answer, Failure):
                raise errors.from_reason(answer.reason, answer.message)
            return None
        finally:
            if reusable:
                self.release(lane)
            else:
                self.discard(lane)

    def close(self) -> None:
        """Calls in flight find their lanes broken, and those that wait find no lane to be had."""
        super().close()
        with self._lock:
            for lane in list(self._all):
                lane.socket.shutdown(socket.SHUT_RDWR)

    def close_in_child(self) -> None:
        """After a fork, drop the copies of the parent's lanes, those in use too."""
        super().close_in_child()
        while self._all:
            self._all.pop().close()

    async def _open(self, deadline: float | None) -> Lane | None:
        if not self.may_open():
            return None
        if not (lane := await open_lane(self._connection, self._device, deadline)):
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
        return lane


async def open_lane(connection: Connection, device: str, deadline: float | None) -> Lane | None:
    """None if none is to be had, as in a container that does not see the engine's socket."""
    request = inference_pb2.OpenLaneRequest(protocol_versions=[PROTOCOL_VERSION], device=device)
    try:
        grant = await connection.call(connection.inference.OpenLane, request, deadline)
        with ExitStack() as unfinished:
            arena = unfinished.enter_context(closing(Arena.create()))
            lane = Lane.connect(grant.socket_path, grant.ticket, arena)
            unfinished.callback(lane.close)
            left = time_left(deadline)
            patience = _HANDSHAKE_SECONDS if left is None else min(left, _HANDSHAKE_SECONDS)
            came = await connection.transport.wait_for_frame(lane, patience)
            if not (came and isinstance(lane.receive(ANSWERS), Welcome)):
                return None
            unfinished.pop_all()
            return lane
    except (errors.Unavailable, errors.DeadlineExceeded):
        raise
    except (errors.Error, OSError):
        return None
