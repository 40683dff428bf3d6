"""A daemon's life, from its start to its orderly end."""

import asyncio
import resource
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack, closing, suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from inferd import __version__
from inferd.errors import Error
from inferd.transport.addresses import UnixAddress
from inferd_daemon import memory, on_demand, tasks
from inferd_daemon.config import checking
from inferd_daemon.config.loading import Source
from inferd_daemon.config.reloading import reload
from inferd_daemon.config.settings import Settings
from inferd_daemon.ipc.commands import Drain
from inferd_daemon.jobs import ledger
from inferd_daemon.logs import log
from inferd_daemon.services import Services, assemble
from inferd_daemon.serving import sockets
from inferd_daemon.storage.held import HeldPaths
from inferd_daemon.storage.state import open_state
from inferd_daemon.supervisor.engine import Engine, Observer
from inferd_daemon.systemd import Notifier

if TYPE_CHECKING:
    from inferd_daemon.serving.grpc.server import Server

_TIDY_SECONDS = 600
_ANSWER_SECONDS = 5
_SAVING_SECONDS = 60
"""The time that a stop may need, after the last call, to store a capture."""


async def serve(
    settings: Settings, source: Source, lifeline: socket.socket | None, *, is_on_demand: bool
) -> None:
    """Serve until a signal comes, or the parent of an embedded daemon closes `lifeline`."""
    stop = _stop_requests(None if is_on_demand else lifeline)
    hung_up, notifier = asyncio.Event(), Notifier()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hung_up.set)
    access, addresses = checking.check(settings, source.config), sockets.parse_all(settings.listen)
    # Each lane takes three descriptors, and the usual soft limit is 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    async with AsyncExitStack() as stack:
        until_listening = stack.enter_context(ExitStack())
        if is_on_demand:
            stack.enter_context(on_demand.claiming(settings))
        else:
            until_listening.enter_context(on_demand.displacing(settings))
        state = stack.enter_context(open_state(settings.state_dir, ledger.SCHEMA))
        if not is_on_demand:
            on_demand.note_retention(settings)
        bound = stack.enter_context(closing(HeldPaths(sockets.WHEN_LOST)))
        socket_paths = [each.path for each in addresses if isinstance(each, UnixAddress)]
        for path in socket_paths:
            sockets.claim(path)
        # gRPC and the stubs take about as long to import as an engine to start, so the two overlap.
        importing = asyncio.get_running_loop().run_in_executor(
            None, import_module, "inferd_daemon.serving.grpc.server"
        )
        listen = partial(sockets.lane_listener, addresses, bound)
        services = await stack.enter_async_context(assemble(settings, state, bound, listen))
        await services.storage.refresh()
        grpc_server = await importing
        if wanted := checking.metrics_address(settings):
            from inferd_daemon.serving.metrics import serving  # It takes memory that others save.

            services.metrics_address = str(
                await stack.enter_async_context(serving(wanted, services))
            )
        server: Server = grpc_server.Server(services, access)
        if wanted := checking.http_address(settings):
            from inferd_daemon.serving.http import server as http

            bound_to = await stack.enter_async_context(http.serving(wanted, services, server))
            services.http_url = f"http{'s' * bool(settings.tls_cert)}://{bound_to}"
        memory.finish_starting()
        services.recorder.recover()
        await services.leases.recover()
        services.journal.note("start", detail=f"inferd {__version__}")
        services.addresses = await server.start(addresses)
        until_listening.close()
        for path in socket_paths:
            bound.add(path)
        # The watchdog goes on through the stop.
        watchdog = tasks.keep("watchdog", partial(notifier.run_watchdog, services.status))
        stack.callback(asyncio.create_task(watchdog).cancel)
        stack.push_async_callback(_drain, services, server, notifier)

        def report_ready(remark: str = "") -> None:
            failed = ", ".join(services.preloader.failures)
            notifier.remark = "; ".join(filter(None, [remark, failed and f"not loaded: {failed}"]))
            notifier.ready(services.status())

        preloading = asyncio.Lock()

        async def follow_the_settings() -> None:
            async with preloading:
                await _get_ready(services, server, lifeline)
            report_ready()
            while await hung_up.wait():
                hung_up.clear()
                notifier.reloading()
                try:
                    async with preloading:
                        remark = await reload(source, services, server.guard)
                except Exception:
                    log.exception("the reload failed")
                    remark = "the reload failed; see the log"
                report_ready(remark)

        async def preload_when_room_returns() -> None:
            while await services.storage.room_returned.wait():
                services.storage.room_returned.clear()
                async with preloading:
                    if services.preloader.failures:
                        await services.preloader.preload(services.settings)
                        report_ready()

        async def report_storage() -> None:
            await server.set_ready(services.ready)
            notifier.update(services.status())

        async def stop_when_idle() -> None:
            await tasks.wait_until_idle(
                lambda: services.settings.idle_timeout,
                lambda: None if server.activity.is_working else services.work_done(),
            )
            stop.set()

        services.engines.observers.append(changes := _EngineChanges())
        loops: dict[str, Callable[[], Awaitable[None]]] = {
            "preloads": preload_when_room_returns,
            "storage": partial(services.storage.run, report_storage),
            "health": partial(_report_health, services, server, changes),
            "restoring": services.preloader.restore,
            "proofs": services.prover.run,
            "history": services.journal.run,
            "old jobs": services.jobs.expire,
            "shared models": services.sharing.run,
            "idleness": stop_when_idle,
            "tidying": partial(_tidy, services),
        }
        async with asyncio.TaskGroup() as group:
            running = [
                group.create_task(follow_the_settings()),
                group.create_task(services.job_runner.run()),
                *(group.create_task(tasks.keep(*each)) for each in loops.items()),
            ]
            await stop.wait()
            for task in running:
                task.cancel()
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


class _EngineChanges(Observer):
    def __init__(self) -> None:
        self.happened = asyncio.Event()

    def engine_started(self, engine: Engine) -> None:
        self.happened.set()

    def engine_died(self, engine: Engine, how: str) -> None:
        self.happened.set()

    def engine_failed_to_start(self, engine: Engine) -> None:
        self.happened.set()


async def _get_ready(services: Services, server: "Server", lifeline: socket.socket | None) -> None:
    await services.preloader.preload(services.settings)
    await asyncio.gather(*(each.retire_if_unused(at_once=True) for each in services.engines))
    services.preloaded = True
    await server.set_ready(services.ready)
    log.info("ready", version=__version__, addresses=[str(each) for each in services.addresses])
    if lifeline:
        with suppress(OSError):
            lifeline.send(f"ready {services.addresses[0]}".encode())


async def _report_health(services: Services, server: "Server", changes: _EngineChanges) -> None:
    while await changes.happened.wait():
        changes.happened.clear()
        await server.set_ready(services.ready)


async def _tidy(services: Services) -> None:
    while True:
        try:
            await services.leftovers.tidy()
            services.traces.expire()
        except (Error, OSError) as error:
            log.warning("cannot tidy up", reason=str(error))
        await asyncio.sleep(_TIDY_SECONDS)


async def _drain(services: Services, server: "Server", notifier: Notifier) -> None:
    """Finish the running calls, unless Ctrl-C says not to wait, and then save the traces."""
    notifier.stopping(services.settings.drain_timeout + _SAVING_SECONDS)
    finishing = asyncio.create_task(_finish_calls(services, server))
    # Not a second SIGTERM, which wrappers such as `timeout` send as a matter of course.
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, finishing.cancel)
    with suppress(asyncio.CancelledError):
        await finishing
    services.inference.close()
    services.journal.note("stop")
    await services.journal.flush()
    await asyncio.gather(services.recorder.close(), services.profiles.close())
    with suppress(TimeoutError):  # The engine may hang, and the next start does the rest.
        await asyncio.wait_for(services.leases.close(), _ANSWER_SECONDS)


async def _finish_calls(services: Services, server: "Server") -> None:
    """Wait for the running jobs and gRPC calls, and then for the calls in lanes."""
    log.info("stopping")
    deadline = time.monotonic() + (patience := services.settings.drain_timeout)
    # When cancelled, a group still waits for both. A server left half stopped hangs the exit.
    async with asyncio.TaskGroup() as group:
        group.create_task(server.stop(patience))
        group.create_task(services.job_runner.stop(patience))
    drain = Drain(deadline - time.monotonic())
    drains = [engine.ask_if_up(drain) for engine in services.engines]
    with suppress(TimeoutError):  # An engine that hangs or dies now needs no more waiting.
        async with asyncio.timeout(max(drain.timeout, 0) + _ANSWER_SECONDS):
            await asyncio.gather(*drains, return_exceptions=True)
