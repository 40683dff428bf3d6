"""The daemon's own lanes, by which calls that came over gRPC reach an engine."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from inferd.errors import EngineCrashed
from inferd.wire.arena import Arena
from inferd.wire.frames import Answer, Request, RunningAlone, Welcome
from inferd.wire.lane import ANSWERS, Lane
from inferd_daemon.ipc.commands import Admit
from inferd_daemon.supervisor.engine import Engine

_MAX_LANES = 256
_MAX_IDLE = 32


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
        self.in_flight = False

    async def exchange(self, engine: Engine, request: Request) -> Answer:
        self.in_flight = True
        sent = alone = False
        try:
            lane = self._lane if self._lane and self._engine is engine else await self._open(engine)
            lane.send(request, request.payload_size)
            sent = True
            while isinstance(answer := await _receive(lane), RunningAlone):
                alone = True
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
    def __init__(self) -> None:
        self._idle: list[Carrier] = []
        self._room = asyncio.Semaphore(_MAX_LANES)

    @asynccontextmanager
    async def borrow(self) -> AsyncIterator[Carrier]:
        """A borrower that is cancelled in mid-call closes the lane, which stops the run."""
        async with self._room:
            carrier = self._idle.pop() if self._idle else Carrier()
            try:
                yield carrier
            finally:
                if carrier.in_flight or len(self._idle) >= _MAX_IDLE:
                    carrier.close()
                else:
                    carrier.arena.trim(carrier.used)
                    self._idle.append(carrier)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


async def _receive(lane: Lane) -> Answer:
    await lane.readable()
    return lane.receive(ANSWERS)
