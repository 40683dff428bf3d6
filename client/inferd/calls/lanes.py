"""A client's pool of lanes."""

import threading
import time
from collections import deque
from concurrent.futures import Future
from contextlib import suppress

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
    """Lends each lane to one call at a time. Past `MAX_LANES` calls at once, a call waits."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._idle: deque[Lane] = deque()
        self._all: set[Lane] = set()
        self._waiters: deque[Future[None]] = deque()
        self._room = threading.Semaphore(MAX_LANES)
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
        while not self._closed and time.monotonic() >= self._paused_until:
            # Queue first and look second, so that a release in between is not missed.
            turn: Future[None] = Future()
            turn.set_running_or_notify_cancel()
            self._waiters.append(turn)
            lane, served = None, False
            try:
                lane = self.take_idle()
                if not (served := lane is not None or self._room.acquire(blocking=False)):
                    await self._connection.transport.wait(turn, time_left(deadline))
                    if time_left(deadline) == 0:
                        raise timed_out()
            except BaseException:
                self._leave_queue(turn, pass_on=True)
                raise
            self._leave_queue(turn, pass_on=served)
            if served:
                return lane or await self._open(deadline)
        self._wake()
        return None

    def release(self, lane: Lane) -> None:
        self._idle.append(lane)
        if self._closed:
            self.discard_idle()
        elif self._waiters:
            self._wake()

    def discard(self, lane: Lane) -> None:
        lane.close()
        self._all.discard(lane)
        self._room.release()
        self._wake()

    def discard_idle(self) -> None:
        while lane := self.take_idle():
            self.discard(lane)

    def close(self) -> None:
        self._closed = True
        self.discard_idle()
        self._wake()

    def close_in_child(self) -> None:
        """After a fork, drop the copies of the parent's lanes, those in use too. Takes no lock."""
        self._closed = True
        self._idle.clear()
        self._waiters.clear()
        while self._all:
            self._all.pop().close()

    def _leave_queue(self, turn: Future[None], *, pass_on: bool) -> None:
        try:
            self._waiters.remove(turn)
        except ValueError:
            if pass_on:  # It was woken for a lane that it will not take.
                self._wake()

    def _wake(self) -> None:
        with suppress(IndexError):
            self._waiters.popleft().set_result(None)

    async def _open(self, deadline: float | None) -> Lane | None:
        connection, arena, lane = self._connection, None, None
        try:
            request = inference_pb2.OpenLaneRequest(protocol_versions=[PROTOCOL_VERSION])
            grant = await connection.call(connection.inference.OpenLane, request, deadline)
            arena = Arena.create()
            lane = Lane.connect(grant.socket_path, grant.ticket, arena)
            left = time_left(deadline)
            patience = _HANDSHAKE_SECONDS if left is None else min(left, _HANDSHAKE_SECONDS)
            came = await connection.transport.wait_for_frame(lane, patience)
            if came and isinstance(lane.receive(ANSWERS), Welcome):
                self._all.add(lane)
                return lane
        except (errors.Unavailable, errors.DeadlineExceeded):
            raise
        except (errors.Error, OSError):
            pass  # Such as in a container that sees only the daemon's socket.
        finally:
            if lane not in self._all:
                if unfinished := lane or arena:
                    unfinished.close()
                self._room.release()
                self._wake()
        self._paused_until = time.monotonic() + _PAUSE_SECONDS
        return None
