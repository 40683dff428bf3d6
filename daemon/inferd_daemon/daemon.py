"""A daemon's life, from its start to its orderly end."""

import asyncio
import resource
import signal
import socket
import time
from contextlib import suppress

import structlog

from inferd import __version__
from inferd.address import UnixAddress
from inferd.errors import Error
from inferd_daemon import sockets
from inferd_daemon.access import Access
from inferd_daemon.api.server import Server
from inferd_daemon.ipc.commands import Drain
from inferd_daemon.jobs import ledger
from inferd_daemon.parts import Parts, assemble
from inferd_daemon.settings import Settings
from inferd_daemon.state import open_state
from inferd_daemon.supervisor.engine import Engine, Observer

log = structlog.get_logger()

_TIDY_SECONDS = 600


async def serve(settings: Settings, lifeline: socket.socket | None) -> None:
    """Serve until a signal comes, or the lifeline closes."""
    stop = _stop_requests(lifeline)
    addresses = sockets.parse_all(settings.listen)
    (access := Access(settings)).check_addresses(addresses)
    # Each lane takes three descriptors, and the usual soft limit is 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with open_state(settings.state_dir, ledger.SCHEMA) as state:
        for address in addresses:
            if isinstance(address, UnixAddress):
                sockets.claim(address.path)
        async with assemble(settings, state, addresses) as parts:
            server = Server(parts, access)
            parts.recorder.recover()
            parts.journal.note("start", detail=f"inferd {__version__}")
            parts.addresses = await server.start(addresses)
            try:
                async with asyncio.TaskGroup() as group:
                    duties = [
                        group.create_task(_report_readiness(parts, server, lifeline)),
                        group.create_task(parts.preloader.restore()),
                        group.create_task(parts.journal.run()),
                        group.create_task(parts.job_runner.run()),
                        group.create_task(parts.jobs.expire()),
                        group.create_task(_tidy(parts)),
                    ]
                    await stop.wait()
                    for duty in duties:
                        duty.cancel()
            finally:
                await _drain(parts, server)
    log.info("stopped")


def _stop_requests(lifeline: socket.socket | None) -> asyncio.Event:
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    if lifeline:
        lifeline.set_inheritable(False)

        def closed() -> None:
            loop.remove_reader(lifeline.fileno())
            stop.set()

        loop.add_reader(lifeline.fileno(), closed)
    return stop


class _Changes(Observer):
    def __init__(self) -> None:
        self.happened = asyncio.Event()

    def engine_started(self, engine: Engine) -> None:
        self.happened.set()

    def engine_died(self, engine: Engine, how: str) -> None:
        self.happened.set()


async def _report_readiness(parts: Parts, server: Server, lifeline: socket.socket | None) -> None:
    """Ready once the preloaded models are warm, and after that whenever every engine is up."""
    parts.engines.observers.append(changes := _Changes())
    await parts.preloader.preload(parts.settings.models)
    parts.preloaded = True
    await server.set_ready(parts.ready)
    log.info("ready", version=__version__, addresses=[str(each) for each in parts.addresses])
    if lifeline:
        with suppress(OSError):
            lifeline.send(f"ready {parts.addresses[0]}".encode())
    while await changes.happened.wait():
        changes.happened.clear()
        await server.set_ready(parts.ready)


async def _tidy(parts: Parts) -> None:
    while True:
        try:
            await parts.leftovers.tidy()
            parts.traces.expire()
        except (Error, OSError) as error:
            log.warning("cannot tidy up", reason=str(error))
        await asyncio.sleep(_TIDY_SECONDS)


async def _drain(parts: Parts, server: Server) -> None:
    """Finish the running calls, unless Ctrl-C says not to wait, and then save the traces."""
    finishing = asyncio.create_task(_finish_calls(parts, server))
    # Not a second SIGTERM, which wrappers such as `timeout` send as a matter of course.
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, finishing.cancel)
    with suppress(asyncio.CancelledError):
        await finishing
    parts.inference.close()
    parts.journal.note("stop")
    parts.journal.flush()
    await asyncio.gather(parts.recorder.close(), parts.profiles.close())


async def _finish_calls(parts: Parts, server: Server) -> None:
    """Jobs and those that came by gRPC, and then those in lanes."""
    log.info("stopping")
    deadline = time.monotonic() + (patience := parts.settings.drain_timeout)
    await asyncio.gather(server.stop(patience), parts.job_runner.stop(patience))
    drain = Drain(deadline - time.monotonic())
    drains = [engine.ask(drain) for engine in parts.engines if engine.pid]
    await asyncio.gather(*drains, return_exceptions=True)  # One that dies has drained too.
