"""A client's pool of lanes to one engine."""

import socket
import threading
import time
from collections import deque
from concurrent.futures import Future

from inferd import errors
from inferd.address import UnixAddress
from inferd.calls.connection import Connection, time_left, timed_out
from inferd.v1 import inference_pb2
from inferd.wire.arena import Arena
from inferd.wire.frames import PROTOCOL_VERSION, Welcome
from inferd.wire.lane import ANSWERS, Lane

MAX_LANES = 32
_HANDSHAKE_SECONDS = 5.0
_PAUSE_SECONDS = 1.0


class LanePool:
    """Lends each lane to one call at a time. Past `MAX_LANES` calls at once, they wait in turn."""

    def __init__(self, connection: Connection, device: str) -> None:
        self._connection, self._device = connection, device
        self._lock = threading.Lock()
        self._idle: deque[Lane] = deque()
        self._all: set[Lane] = set()
        self._waiters: deque[Future[Lane | None]] = deque()
        """Each is handed a lane, or None for the room to open one."""
        self._room = MAX_LANES
        self._closed = not isinstance(connection.address, UnixAddress)
        self._paused_until = 0.0

    def take_idle(self) -> Lane | None:
        """The lane used last, whose thread in the engine is the likeliest to be awake."""
        try:
            return self._idle.pop()
        except IndexError:
            return None

    async def acquire(self, deadline: float | None) -> Lane | None:
        """An idle or a new lane, or None if the call has to go by gRPC."""
        if self._may_not_open():
            return None
        turn: Future[Lane | None] = Future()
        turn.set_running_or_notify_cancel()
        try:
            # Queue first and look second, so that a release in between is not missed.
            self._waiters.append(turn)
            self._hand_out()
            if not turn.done():
                await self._connection.transport.wait(turn, time_left(deadline))
            if not turn.done():
                raise timed_out()
        except BaseException:
            self._leave_queue(turn)
            raise
        return turn.result() or await self._open(deadline)

    def release(self, lane: Lane) -> None:
        self._idle.append(lane)
        if self._closed:
            self.discard_idle()
        elif self._waiters:
            self._hand_out()

    def discard(self, lane: Lane) -> None:
        with self._lock:
            self._all.discard(lane)
        lane.close()
        self._make_room()

    def discard_idle(self) -> None:
        while lane := self.take_idle():
            self.discard(lane)

    def close(self) -> None:
        """Calls in flight find their lanes broken, and those that wait find no lane to be had."""
        self._closed = True
        self.discard_idle()
        with self._lock:
            for lane in list(self._all):
                lane.socket.shutdown(socket.SHUT_RDWR)

    def close_in_child(self) -> None:
        """After a fork, drop the copies of the parent's lanes, those in use too."""
        self._closed, self._lock = True, threading.Lock()  # A thread of the parent may hold it.
        self._idle.clear()
        self._waiters.clear()
        while self._all:
            self._all.pop().close()

    def _may_not_open(self) -> bool:
        return self._closed or time.monotonic() < self._paused_until

    def _hand_out(self) -> None:
        """A waiter that was merely woken would lose each lane to the caller that released it."""
        with self._lock:
            while self._waiters and ((lane := self.take_idle()) or self._room):
                self._room -= lane is None
                self._waiters.popleft().set_result(lane)

    def _make_room(self) -> None:
        with self._lock:
            self._room += 1
        self._hand_out()

    def _leave_queue(self, turn: Future[Lane | None]) -> None:
        with self._lock:
            if not turn.done():
                self._waiters.remove(turn)
                return
        if lane := turn.result():
            self.release(lane)
        else:
            self._make_room()

    async def _open(self, deadline: float | None) -> Lane | None:
        connection, arena, lane = self._connection, None, None
        try:
            if self._may_not_open():
                return None
            request = inference_pb2.OpenLaneRequest(
                protocol_versions=[PROTOCOL_VERSION], device=self._device
            )
            grant = await connection.call(connection.inference.OpenLane, request, deadline)
            arena = Arena.create()
            lane = Lane.connect(grant.socket_path, grant.ticket, arena)
            left = time_left(deadline)
            patience = _HANDSHAKE_SECONDS if left is None else min(left, _HANDSHAKE_SECONDS)
            came = await connection.transport.wait_for_frame(lane, patience)
            if came and isinstance(lane.receive(ANSWERS), Welcome):
                self._all.add(lane)
                return lane
            raise ConnectionRefusedError
        except (errors.Unavailable, errors.DeadlineExceeded):
            raise
        except (errors.Error, OSError):  # Such as in a container that sees no engine's socket.
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
        finally:
            if lane not in self._all:
                if unfinished := lane or arena:
                    unfinished.close()
                self._make_room()
        return None
