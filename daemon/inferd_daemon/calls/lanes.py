"""The daemon's own lanes, by which jobs and calls that came over gRPC or HTTP reach an engine."""

import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from inferd.errors import EngineCrashed, Overloaded, Unavailable
from inferd.transport.asyncio_waiter import AsyncioWaiter
from inferd.transport.connections import LaneBroke, LaneConnection
from inferd.transport.pool import Pool
from inferd.wire.frames import PRIORITIES, Answer, Request, Step
from inferd_daemon.ipc.commands import Admit
from inferd_daemon.ipc.limits import InputBudget, affordable_lanes
from inferd_daemon.supervisor.engine import Engine

_QUEUES, _SPARE_CALLS = 4, 96
"""The calls of one priority may fill so many models' queues, and be so many more."""
_LARGE = 256 << 10
"""Calls with more input have a pool of their own, or in time every lane would hold that much."""


async def issue_ticket(engine: Engine, *, for_daemon: bool) -> bytes:
    ticket = secrets.token_bytes(16)
    await engine.ask(Admit(ticket, for_daemon))
    return ticket


class DaemonLane(LaneConnection):
    """A lane that can move to another engine, with a call's inputs still in its memory."""

    engine: Engine | None = None
    is_in_flight = False

    async def move_to(self, engine: Engine) -> None:
        with self._in_flight():
            ticket = await issue_ticket(engine, for_daemon=True)
            await self.connect(engine.socket_path, ticket, None)
            self.engine = engine

    async def deliver(self, engine: Engine, frame: Request | Step) -> tuple[Answer, memoryview]:
        if self.engine is not engine:
            await self.move_to(engine)
        with self._in_flight():
            request = frame.request if isinstance(frame, Step) else frame
            self.send_now(frame, request.payload_size)
            return await self.receive(None)

    @contextmanager
    def _in_flight(self) -> Iterator[None]:
        """A lane whose exchange is cancelled stays in flight, and so is not used again."""
        self.is_in_flight = True
        try:
            yield
        except (LaneBroke, EngineCrashed) as failure:
            self.engine, self.is_in_flight = None, False
            raise failure if isinstance(failure, LaneBroke) else LaneBroke(was_sent=False) from None
        self.is_in_flight = False


class Lanes:
    """Calls wait in an engine's queues and not here, where priorities would count for nothing.

    Only a low limit on descriptors makes them wait for a lane.
    """

    def __init__(self, max_queue: int, max_request_size: int) -> None:
        self.max_queue, self.waiter = max_queue, AsyncioWaiter()
        self._room = InputBudget(max_request_size)
        self._calls = [0] * len(PRIORITIES)
        size = max(affordable_lanes() // 2, 1)
        self._pools = [Pool[DaemonLane](self.waiter, size) for _ in ("small", "large")]

    def has_one_call(self) -> bool:
        return sum(self._calls) == 1

    @contextmanager
    def admit(self, priority: int, size: int) -> Iterator[None]:
        """Count a call against the limits."""
        if self._calls[priority] >= (limit := _QUEUES * self.max_queue + _SPARE_CALLS):
            raise Overloaded(
                f"the daemon is overloaded: {limit} remote calls of {PRIORITIES[priority]} "
                "priority are under way, which is all that its max_queue allows; try again later"
            )
        with self._room.hold(size):
            self._calls[priority] += 1
            try:
                yield
            finally:
                self._calls[priority] -= 1

    @asynccontextmanager
    async def borrow(self, priority: int, size: int) -> AsyncIterator[DaemonLane]:
        """A borrower that is cancelled in mid-call closes the lane, which stops the run."""
        with self.admit(priority, size):
            pool = self._pools[size > _LARGE]
            lane = pool.take_idle() or await pool.acquire(self._open, None)
            lane.is_large |= size > _LARGE
            try:
                yield lane
            finally:
                (pool.discard if lane.is_in_flight else pool.release)(lane)

    def close(self) -> None:
        for pool in self._pools:
            pool.close(Unavailable("the daemon is stopping"))

    async def _open(self) -> DaemonLane:
        return DaemonLane(self.waiter)
