"""The daemon's own lanes, by which calls that came over gRPC reach an engine."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from inferd.errors import EngineCrashed, Overloaded
from inferd.wire.frames import PRIORITIES, Answer, Request, RunningAlone, Step, Welcome
from inferd.wire.lane import ANSWERS, SPIN_SECONDS, Arena, Lane
from inferd_daemon.ipc.commands import Admit
from inferd_daemon.supervisor.engine import Engine

_QUEUES = 4
"""How many models' queues the calls of one priority may fill."""
_MAX_IDLE = 96
_LARGE = 256 << 10
"""Calls with more input share carriers of their own, or in time each would keep that memory."""
_LARGEST_CALLS, _LEAST_ROOM = 4, 1 << 30
"""The inputs of all the calls under way may take as much as so many calls, or so many bytes."""


class LaneBroke(Exception):
    """The engine died, or had died, before it answered."""

    def __init__(self, *, sent: bool, alone: bool = False) -> None:
        self.sent, self.alone = sent, alone


async def issue_ticket(engine: Engine, *, for_daemon: bool) -> bytes:
    ticket = secrets.token_bytes(16)
    await engine.ask(Admit(ticket, for_daemon))
    return ticket


class Carrier:
    """Shared memory and a lane for it. The memory, with the inputs in it, outlives the lane."""

    def __init__(self) -> None:
        self.arena = Arena.create()
        self.used = 0
        self._lane: Lane | None = None
        self._engine: Engine | None = None
        self.in_flight = self._answers_come_fast = False

    async def exchange(self, engine: Engine, frame: Request | Step, *, poll: bool) -> Answer:
        """With `poll`, an answer that is likely to come at once is awaited without the loop."""
        self.in_flight = True
        sent = alone = False
        try:
            lane = self._lane if self._lane and self._engine is engine else await self._open(engine)
            lane.send(frame, (frame.request if isinstance(frame, Step) else frame).payload_size)
            sent = True
            sent_at = perf_counter()
            if poll and self._answers_come_fast and lane.spin():
                answer = lane.receive(ANSWERS)
            else:
                answer = await _receive(lane)
            self._answers_come_fast = perf_counter() - sent_at < 1.5 * SPIN_SECONDS
            while isinstance(answer, RunningAlone):
                alone = True
                answer = await _receive(lane)
        except (ConnectionError, BlockingIOError, EngineCrashed):
            self._disconnect()
            self.in_flight = False
            raise LaneBroke(sent=sent, alone=alone) from None
        self.in_flight = False
        return answer

    def close(self) -> None:
        self._disconnect()
        self.arena.close()

    async def _open(self, engine: Engine) -> Lane:
        self._disconnect()
        ticket = await issue_ticket(engine, for_daemon=True)
        self._lane, self._engine = Lane.connect(engine.socket_path, ticket, self.arena), engine
        if not isinstance(await _receive(self._lane), Welcome):
            raise ConnectionRefusedError  # The ticket was from an engine that has died since.
        return self._lane

    def _disconnect(self) -> None:
        if self._lane:
            self._lane.socket.close()
            self._lane = None


class Carriers:
    """Calls wait in an engine's queues and not here, where priorities would count for nothing."""

    def __init__(self, max_queue: int, max_request_size: int) -> None:
        self._room = max(_LARGEST_CALLS * max_request_size, _LEAST_ROOM)
        self._idle: tuple[list[Carrier], list[Carrier]] = [], []
        self.max_queue, self._lent = max_queue, [0] * len(PRIORITIES)

    def has_one_borrower(self) -> bool:
        return sum(self._lent) == 1

    @contextmanager
    def admit(self, priority: int, size: int) -> Iterator[None]:
        """Count a call against the limits."""
        if self._lent[priority] >= (limit := _QUEUES * self.max_queue + _MAX_IDLE):
            raise Overloaded(
                f"the daemon is overloaded: {limit} gRPC calls of {PRIORITIES[priority]} "
                "priority are under way, which is all that its max_queue allows; try again later"
            )
        if size > self._room:
            raise Overloaded(
                f"the daemon is overloaded: the gRPC calls under way have {_LARGEST_CALLS} times "
                "its max_request_size of inputs; try again later"
            )
        self._room -= size
        self._lent[priority] += 1
        try:
            yield
        finally:
            self._room += size
            self._lent[priority] -= 1

    @contextmanager
    def borrow(self, priority: int, size: int) -> Iterator[Carrier]:
        """A borrower that is cancelled in mid-call closes the lane, which stops the run."""
        with self.admit(priority, size):
            idle = self._idle[size > _LARGE]
            carrier = idle.pop() if idle else Carrier()
            try:
                yield carrier
            finally:
                if carrier.in_flight or len(idle) >= _MAX_IDLE:
                    carrier.close()
                else:
                    carrier.arena.trim(carrier.used)
                    idle.append(carrier)

    def close(self) -> None:
        for idle in self._idle:
            while idle:
                idle.pop().close()


async def _receive(lane: Lane) -> Answer:
    await lane.readable()
    return lane.receive(ANSWERS)
