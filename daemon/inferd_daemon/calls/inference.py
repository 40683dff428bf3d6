"""Running calls and sessions' steps on the daemon's own lanes.

These are the remote ones, and those that a client's lane could not answer. The engines hold the
sessions, so for them this only finds the way.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from time import monotonic_ns

from inferd import errors
from inferd.transport.connections import LaneBroke
from inferd.transport.retries import Retry, retrying
from inferd.types import SessionInfo
from inferd.wire.frames import Answer, Failure, Reply, Request, Step
from inferd_daemon.calls.lanes import DaemonLane, Lanes
from inferd_daemon.ipc import payloads
from inferd_daemon.ipc.commands import ListSessions, Ping
from inferd_daemon.ipc.counters import Work, tag_of
from inferd_daemon.ipc.limits import check_request
from inferd_daemon.logs import log
from inferd_daemon.models.catalog import Catalog
from inferd_daemon.models.quarantine import Quarantine
from inferd_daemon.models.routes import Routes
from inferd_daemon.models.warming import Warmer
from inferd_daemon.supervisor.engine import Engine
from inferd_daemon.supervisor.engines import Engines
from inferd_daemon.traces.recordings import CallProfiles

_LISTING_SECONDS = 2.0
_MOST_KILLS = 3
"""A call that runs alone at so many kills from outside provokes them, as by using much memory."""


class Inference:
    def __init__(
        self,
        engines: Engines,
        routes: Routes,
        catalog: Catalog,
        warmer: Warmer,
        quarantine: Quarantine,
        traces: CallProfiles,
        max_request_size: int,
        max_queue: int,
    ) -> None:
        self._engines, self._routes = engines, routes
        self._catalog, self._warmer, self._quarantine = catalog, warmer, quarantine
        self._traces, self._max_request_size = traces, max_request_size
        self.lanes = Lanes(max_queue, max_request_size)

    @asynccontextmanager
    async def run(
        self, request: Request, chunks: AsyncIterator[bytes], *, profile: bool
    ) -> AsyncIterator[tuple[Reply, memoryview]]:
        """Yield the reply and its payload. Takes only as many chunks as the request has."""
        check_request(request, self._max_request_size)
        self._catalog.registration(request.model)
        async with self.lanes.borrow(request.priority, request.payload_size) as lane:
            await payloads.fill(lane.arena.reserve(0, request.payload_size), chunks)
            yield await (self._deliver_traced if profile else self._deliver)(lane, request)

    async def place(self, name: str, number: int) -> Engine | None:
        """The engine that can now load a version. None if that has just been removed."""
        return await self._warmer.ensure(name, self._catalog.registration(name).version(number))

    def close(self) -> None:
        self.lanes.close()

    async def _deliver_traced(self, lane: DaemonLane, request: Request) -> tuple[Reply, memoryview]:
        await self.place(request.model, request.version)  # Its engine may have yet to start.
        async with self._traces.recording() as recording:
            request.capture = recording.id
            reply, payload = await self._deliver(lane, request)
            reply.trace = await self._traces.finish(recording)
            return reply, payload

    async def _deliver(self, lane: DaemonLane, request: Request) -> tuple[Reply, memoryview]:
        engine, kills = self._routes.home(request.model, request.version), 0
        received_ns, is_held = monotonic_ns(), not engine

        async def attempt() -> tuple[Reply, memoryview]:
            nonlocal engine, kills, is_held
            if not (engine := engine or await self.place(request.model, request.version)):
                raise Retry
            lane.may_spin = engine.hello.cpu.cores > 1 and self.lanes.has_one_call()
            try:
                if lane.engine is not engine:
                    is_held |= not engine.pid
                    await lane.move_to(engine)
                request.held_ns, is_held = monotonic_ns() - received_ns if is_held else 0, True
                answer, payload = await lane.deliver(engine, request)
            except LaneBroke as broken:
                if broken.ran_alone:
                    await engine.ask_again(Ping())  # By then the cause of its death is known.
                    if not engine.was_killed or (kills := kills + 1) == _MOST_KILLS:
                        raise self._blame(request, engine.was_killed) from None
                # Nobody knows which call killed the engine, so each of them now runs alone.
                request.suspect |= broken.was_sent
                raise
            device = engine.device if len(self._engines) > 1 else ""
            engine = None
            (reply := _replied(answer)).lane_device = device
            return reply, payload

        return await retrying(attempt, self.lanes.waiter)

    def _blame(self, request: Request, was_killed: bool) -> errors.EngineCrashed:
        name = request.model
        log.warning("a request killed the engine", model=name)
        number = self._catalog.registration(name).version(request.version).number
        if was_killed and (artifact := self._routes.artifact(name, number)):  # Not counted yet.
            self._quarantine.blame(tag_of(name, number, artifact), Work.SUSPECT_CALL)
        return errors.EngineCrashed(
            f"this call to model {request.model!r} killed the engine, and did so again "
            "when it ran alone; check its inputs"
        )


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
            with suppress(TimeoutError):
                async with asyncio.timeout(_LISTING_SECONDS):
                    found += await engine.ask_if_up(ListSessions(), list[SessionInfo]) or []
        return found


class RemoteSession:
    """The session of a gRPC caller, on a lane that the daemon holds for it alone."""

    def __init__(self, sessions: Sessions) -> None:
        self._sessions, self._lanes = sessions, sessions.inference.lanes
        self._lane = DaemonLane(self._lanes.waiter)

    @asynccontextmanager
    async def step(
        self, step: Step, chunks: AsyncIterator[bytes]
    ) -> AsyncIterator[tuple[Reply, memoryview]]:
        """Yield the reply and its payload. After `StateLost` there can be no other step."""
        request, size = step.request, step.request.payload_size
        check_request(request, self._sessions.max_request_size)
        with self._lanes.admit(request.priority, size):
            try:
                await payloads.fill(self._lane.arena.reserve(0, size), chunks)
                yield await self._deliver(step)
            finally:
                self._lane.trim()

    def close(self) -> None:
        self._lane.close()

    async def _deliver(self, step: Step) -> tuple[Reply, memoryview]:
        lane, request = self._lane, step.request
        engine = lane.engine

        async def attempt() -> tuple[Reply, memoryview]:
            nonlocal engine
            device = lane.engine.device if lane.engine else ""
            engine = engine or await self._sessions.place(request.model, request.version, device)
            try:
                answer, payload = await lane.deliver(engine, step)
            except LaneBroke as broken:
                if broken.was_sent:
                    raise errors.state_lost() from None
                raise
            engine = None
            return _replied(answer), payload

        return await retrying(attempt, self._lanes.waiter)


def _replied(answer: Answer) -> Reply:
    if isinstance(answer, Failure):
        raise errors.from_reason(answer.reason, answer.message)
    if not isinstance(answer, Reply):  # The engine lacks the model, which has to be placed again.
        raise Retry
    return answer
