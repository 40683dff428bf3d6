"""The daemon's part in sessions. The engines hold them, so this only finds the way there."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from inferd import errors
from inferd.types import SessionInfo
from inferd.wire.frames import Failure, Reply, Step
from inferd_daemon import payloads
from inferd_daemon.inference import Inference
from inferd_daemon.ipc.commands import ListSessions
from inferd_daemon.ipc.limits import check_request
from inferd_daemon.supervisor.engine import Engine
from inferd_daemon.supervisor.engines import Engines
from inferd_daemon.supervisor.lanes import Carrier, LaneBroke

_ATTEMPTS = 5
_LISTING_SECONDS = 2.0


class Sessions:
    def __init__(self, engines: Engines, inference: Inference, max_request_size: int) -> None:
        self._engines, self.inference, self.max_request_size = engines, inference, max_request_size

    @property
    def idle_time(self) -> float:
        return self._engines.first.settings.session_timeout

    async def place(self, model: str, version: int, device: str) -> Engine:
        """The engine for a session that uses a model, and may have a device already."""
        engine = None if model else self._engines.first
        while engine is None:
            engine = await self.inference.place(model, version)
        if device not in ("", engine.device):
            raise errors.FailedPrecondition(
                f"model {model!r} is on {engine.device}, and this session is on {device}, which "
                "its first call chose; pin a model before any upload, and keep to one device"
            )
        return engine

    async def describe(self) -> list[SessionInfo]:
        """An engine that hangs or dies meanwhile has none to show."""
        found: list[SessionInfo] = []
        for engine in self._engines:
            with suppress(errors.EngineCrashed, TimeoutError):
                async with asyncio.timeout(_LISTING_SECONDS):
                    found += (
                        await engine.ask(ListSessions(), list[SessionInfo]) if engine.pid else []
                    )
        return found


class Relay:
    """The session of a gRPC caller, on a lane that the daemon holds for it alone."""

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._carrier: Carrier | None = None
        self._engine: Engine | None = None

    @asynccontextmanager
    async def step(
        self, step: Step, chunks: AsyncIterator[bytes]
    ) -> AsyncIterator[tuple[Reply, memoryview]]:
        """Yield the reply and its payload. After `StateLost` there can be no other step."""
        request, size = step.request, step.request.payload_size
        check_request(request, self._sessions.max_request_size)
        with self._sessions.inference.carriers.admit(request.priority, size):
            carrier = self._carrier = self._carrier or Carrier()
            try:
                await payloads.fill(carrier.arena.reserve(0, size), chunks)
                reply = await self._deliver(carrier, step)
                size = reply.payload_offset + reply.payload_size
                yield reply, carrier.arena.read(reply.payload_offset, reply.payload_size)
            finally:
                carrier.arena.trim(size)

    def close(self) -> None:
        if self._carrier:
            self._carrier.close()

    async def _deliver(self, carrier: Carrier, step: Step) -> Reply:
        request, engine = step.request, self._engine
        for _ in range(_ATTEMPTS):
            device = self._engine.device if self._engine else ""
            engine = engine or await self._sessions.place(request.model, request.version, device)
            try:
                answer = await carrier.exchange(engine, step, poll=False)
            except LaneBroke as broken:
                if broken.sent or self._engine:
                    raise errors.state_lost() from None
                continue
            self._engine, engine = engine, None
            if isinstance(answer, Reply):
                return answer
            if isinstance(answer, Failure):
                raise errors.from_reason(answer.reason, answer.message)
        raise errors.Unavailable("the engine does not take up the session's call; see the log")
