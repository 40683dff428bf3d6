"""Calls that come through the daemon: the remote ones, and those that a lane could not answer.

The daemon's part in sessions. The engines hold them, so this only finds the way there.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import structlog

from inferd import errors
from inferd.types import SessionInfo
from inferd.wire.frames import Failure, Reply, Request, Step
from inferd_daemon.calls.lanes import Carrier, Carriers, LaneBroke
from inferd_daemon.ipc import payloads
from inferd_daemon.ipc.commands import ListSessions
from inferd_daemon.ipc.limits import check_request
from inferd_daemon.models.catalog import Catalog
from inferd_daemon.models.quarantine import Quarantine
from inferd_daemon.models.routes import Routes
from inferd_daemon.models.warming import Warmer
from inferd_daemon.supervisor.engine import Engine
from inferd_daemon.supervisor.engines import Engines
from inferd_daemon.traces.recordings import SingleCalls

log = structlog.get_logger()

_ATTEMPTS = 12


class Inference:
    def __init__(
        self,
        engines: Engines,
        routes: Routes,
        catalog: Catalog,
        warmer: Warmer,
        quarantine: Quarantine,
        traces: SingleCalls,
        max_request_size: int,
        max_queue: int,
    ) -> None:
        self._engines, self._routes = engines, routes
        self._catalog, self._warmer, self._quarantine = catalog, warmer, quarantine
        self._traces, self._max_request_size = traces, max_request_size
        self.carriers = Carriers(max_queue, max_request_size)

    @asynccontextmanager
    async def run(
        self, request: Request, chunks: AsyncIterator[bytes], *, profile: bool
    ) -> AsyncIterator[tuple[Reply, memoryview]]:
        """Yield the reply and its payload. Takes only as many chunks as the request has."""
        check_request(request, self._max_request_size)
        self._catalog.registration(request.model)
        with self.carriers.borrow(request.priority, request.payload_size) as carrier:
            carrier.used = request.payload_size
            await payloads.fill(carrier.arena.reserve(0, request.payload_size), chunks)
            reply = await (self._deliver_traced if profile else self._deliver)(carrier, request)
            carrier.used = reply.payload_offset + reply.payload_size
            yield reply, carrier.arena.read(reply.payload_offset, reply.payload_size)

    async def place(self, name: str, number: int) -> Engine | None:
        """The engine that can now load a version. None if that has just been removed."""
        return await self._warmer.ensure(name, self._catalog.registration(name).version(number))

    def close(self) -> None:
        self.carriers.close()

    async def _deliver_traced(self, carrier: Carrier, request: Request) -> Reply:
        await self.place(request.model, request.version)  # Its engine may have yet to start.
        async with self._traces.recording() as recording:
            request.capture = recording.id
            reply = await self._deliver(carrier, request)
            reply.trace = await self._traces.finish(recording)
            return reply

    async def _deliver(self, carrier: Carrier, request: Request) -> Reply:
        engine = self._routes.home(request.model, request.version)
        for _ in range(_ATTEMPTS):
            if not (engine := engine or await self.place(request.model, request.version)):
                continue
            try:
                answer = await carrier.exchange(
                    engine,
                    request,
                    poll=engine.hello.cpu.cores > 1 and self.carriers.has_one_borrower(),
                )
            except LaneBroke as broken:
                if broken.alone:
                    log.warning("a request killed the engine", model=request.model)
                    version = self._catalog.registration(request.model).version(request.version)
                    self._quarantine.blame_call(request.model, version.number)
                    raise errors.EngineCrashed(
                        f"this call to model {request.model!r} killed the engine, and did so again "
                        "when it ran alone; check its inputs"
                    ) from None
                # Nobody knows which call killed the engine, so each of them now runs alone.
                request.suspect |= broken.sent
                continue
            if isinstance(answer, Reply):
                answer.lane_device = "" if engine is self._engines.first else engine.device
                return answer
            if isinstance(answer, Failure):
                raise errors.from_reason(answer.reason, answer.message)
            engine = None
        raise errors.Unavailable(
            f"the engine failed {_ATTEMPTS} times to take up a call to model {request.model!r}; "
            "the daemon's log has more"
        )


_ATTEMPTS_SESSIONS = 5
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
        for _ in range(_ATTEMPTS_SESSIONS):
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
