"""Calls that come through the daemon: the remote ones, and those that a lane could not answer."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import structlog

from inferd import errors
from inferd.wire.frames import Failure, Reply, Request
from inferd_daemon import payloads
from inferd_daemon.ipc.limits import check_request
from inferd_daemon.models.catalog import Catalog
from inferd_daemon.models.routes import Routes
from inferd_daemon.models.strikes import Strikes
from inferd_daemon.models.warming import Warmer
from inferd_daemon.supervisor.engine import Engine
from inferd_daemon.supervisor.engines import Engines
from inferd_daemon.supervisor.lanes import Carrier, Carriers, LaneBroke
from inferd_daemon.traces.single_call import SingleCalls

log = structlog.get_logger()

_ATTEMPTS = 12


class Inference:
    def __init__(
        self,
        engines: Engines,
        routes: Routes,
        catalog: Catalog,
        warmer: Warmer,
        strikes: Strikes,
        traces: SingleCalls,
        max_request_size: int,
        max_queue: int,
    ) -> None:
        self._engines, self._routes = engines, routes
        self._catalog, self._warmer, self._strikes = catalog, warmer, strikes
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
                    self._strikes.blame_call(request.model, version.number)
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
