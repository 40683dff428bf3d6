"""The daemon's services, and how they are wired together."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import UTC, datetime
from functools import partial

from inferd import types
from inferd.transport.addresses import Address, boot_id
from inferd.types import EventCount, Usage, device_name
from inferd.version import __version__
from inferd_daemon.calls.inference import Inference, Sessions
from inferd_daemon.config.settings import Settings
from inferd_daemon.devices.cpu import usable_memory
from inferd_daemon.history.journal import Journal
from inferd_daemon.history.store import HistoryStore
from inferd_daemon.ipc.commands import EngineSettings
from inferd_daemon.ipc.counters import Counters
from inferd_daemon.ipc.limits import affordable_lanes
from inferd_daemon.jobs.queue import JobQueue
from inferd_daemon.jobs.runner import Runner
from inferd_daemon.jobs.store import Store
from inferd_daemon.models.builds import Builder
from inferd_daemon.models.catalog import Catalog
from inferd_daemon.models.exports import Exporter
from inferd_daemon.models.inspections import Inspector
from inferd_daemon.models.leases import ModelLeases
from inferd_daemon.models.leftovers import Leftovers
from inferd_daemon.models.planning import Planner
from inferd_daemon.models.preloading import LastLoads, Preloader
from inferd_daemon.models.proofs import Prover
from inferd_daemon.models.quarantine import Quarantine
from inferd_daemon.models.registry import Registry
from inferd_daemon.models.routes import Routes
from inferd_daemon.models.sharing import SharedModels
from inferd_daemon.models.tuning import Tuner
from inferd_daemon.models.warming import Warmer
from inferd_daemon.storage.blobs import Blobs
from inferd_daemon.storage.cache import DiskCache
from inferd_daemon.storage.held import HeldPaths
from inferd_daemon.storage.monitor import StorageMonitor
from inferd_daemon.storage.state import State, Table
from inferd_daemon.supervisor.engine import Engine
from inferd_daemon.supervisor.engines import Engines, Listen
from inferd_daemon.supervisor.processes import ChildSettings, Workers
from inferd_daemon.text.service import Texts
from inferd_daemon.traces.profile_dir import ProfileDir
from inferd_daemon.traces.recorder import CaptureControl
from inferd_daemon.traces.recordings import CallProfiles, Recordings
from inferd_daemon.traces.store import Stored, TraceStore


class Services:
    def __init__(
        self,
        settings: Settings,
        state: State,
        sockets: HeldPaths,
        engines: Engines,
        counters: Counters,
        writers: Workers,
        jobs: Store,
        group: asyncio.TaskGroup,
    ) -> None:
        self.settings, self.engines, self.scratch = settings, engines, state.scratch
        self.start_time = datetime.now(UTC)
        self.addresses: list[Address] = []
        self.metrics_address = self.http_url = ""
        self.preloaded = False
        self._counters = counters

        self.storage = StorageMonitor(state, settings.cache_dir, sockets)
        history = HistoryStore(state.database, settings.history_retention, settings.history_size)
        self.journal = Journal(history, engines, float(settings.history_step))
        engines.observers.append(self.journal)

        self._recordings = recordings = Recordings(engines, writers, int(settings.max_trace_size))
        self.traces = TraceStore(
            Table(state.database, "traces", Stored),
            state.folder / "traces",
            settings.trace_retention,
            settings.trace_store_size,
            state.held,
        )
        self.recorder = CaptureControl(recordings, self.traces, state.scratch, group)
        self.profiles = ProfileDir(settings.profile_dir, recordings, state.scratch)

        registry = Registry(state.database)
        self.blobs = Blobs(
            state.folder / "blobs", state.scratch, settings.max_model_size, state.held
        )
        self.cache = DiskCache(settings.cache_dir, int(settings.cache_size))
        self.routes = Routes(engines, counters, self.cache, self.journal)
        self.leftovers = Leftovers(registry, self.blobs, self.cache, self.routes)
        self._planner = planner = Planner(engines, self.blobs, settings.custom_ops)
        builder = Builder(self.blobs, self.cache)
        self._quarantine = quarantine = Quarantine(
            self.routes, counters, settings.max_crashes, group
        )
        engines.observers.append(quarantine)
        self.warmer = warmer = Warmer(planner, builder, self.routes, quarantine, self.profiles)
        self.catalog = Catalog(
            registry,
            self.routes,
            warmer,
            self.leftovers,
            self.profiles,
            settings.keep_versions,
        )
        self.leases = ModelLeases(self.catalog, self.leftovers, state.folder / "leases")
        self.sharing = SharedModels(
            self.catalog, self.leases, self.blobs, state.folder / "tunings", settings
        )
        self.exporter = Exporter(planner, builder, self.leftovers)
        self.inspector = Inspector(
            self.catalog,
            planner,
            builder,
            self.leftovers,
            state.scratch,
            settings.max_request_size,
        )
        self.tuner = Tuner(
            self.catalog,
            self.routes,
            planner,
            builder,
            self.leftovers,
            self.blobs,
            settings.max_request_size,
        )
        self.prover = Prover(self.catalog, self.routes, builder)
        engines.observers.append(self.prover)
        self.preloader = Preloader(
            self.catalog,
            self.blobs,
            self.routes,
            warmer,
            self.leftovers,
            Table(state.database, "config_loads", LastLoads),
            Table(state.database, "repository_loads", LastLoads),
        )
        quarantine.set_aside = self.catalog.quarantine
        self.catalog.on_remove.append(lambda _: quarantine.forget_removed())
        self.inference = Inference(
            engines,
            self.routes,
            self.catalog,
            warmer,
            quarantine,
            CallProfiles(recordings, state.scratch),
            settings.max_request_size,
            settings.max_queue,
        )
        self.texts = Texts(
            self.catalog, self.routes, self.blobs, self.inference, settings.max_request_size
        )
        self.sessions = Sessions(engines, self.inference, settings.max_request_size)
        self.jobs = JobQueue(jobs, self.catalog, settings.max_request_size, settings.job_retention)
        jobs.on_end.append(lambda job: self.journal.totals.update([("job", job.state)]))
        self.job_runner = Runner(jobs, self.inference, settings.max_queue)

    @property
    def ready(self) -> bool:
        has_engines = all(engine.pid or engine.is_idle for engine in self.engines)
        return self.preloaded and has_engines and not self.storage.problems

    def why_unfit(self) -> str:
        """Why a balancer should not send this daemon calls, if it should not."""
        return next(iter(self.storage.problems), "") or self.preloader.why_unfit()

    def reconfigure(self, settings: Settings) -> None:
        """Apply reloaded settings, except the `FIXED` ones, access, and the models to load."""
        self.settings = self.sharing.settings = settings
        self.sharing.changed.set()
        self.engines.reconfigure(partial(_engine_settings, settings, self._counters))
        self.journal.store.retention = settings.history_retention
        self.journal.store.max_size = settings.history_size
        self._recordings.max_size = int(settings.max_trace_size)
        self.traces.retention = settings.trace_retention
        self.traces.max_size = settings.trace_store_size
        self.blobs.max_size, self.cache.max_size = settings.max_model_size, int(settings.cache_size)
        self._planner.custom_ops = settings.custom_ops
        self.catalog.keep_versions = settings.keep_versions
        self._quarantine.limit = settings.max_crashes
        self.inference.lanes.max_queue = self.job_runner.max_queue = settings.max_queue
        self.jobs.retention = settings.job_retention
        self.jobs.store.max_size = int(settings.job_store_size)
        self.jobs.store.commits.changed.set()  # There may be room for more now.

    def work_done(self) -> int | None:
        """A count of calls, or None while a program, a session, a job or a capture needs us."""
        status = self.status()
        jobs, sessions = status.jobs, any(engine.sessions for engine in status.engines)
        if self.leases.held() or sessions or jobs.queued or jobs.running or status.capture:
            return None
        return sum(each.calls for each in self.routes.usage()) if self.preloaded else None

    def usage(self) -> Usage:
        events = (EventCount(*key, count) for key, count in self.journal.totals.items())
        return Usage(tuple(self.routes.usage()), tuple(events))

    def status(self) -> types.Status:
        return types.Status(
            version=__version__,
            pid=os.getpid(),
            host=socket.gethostname(),
            boot_id=boot_id(),
            failed_models={
                n: why for n, why in self.preloader.failures.items() if n not in self.catalog
            },
            start_time=self.start_time,
            addresses=tuple(map(str, self.addresses)),
            ready=self.ready,
            problems=self.storage.problems,
            disks=self.storage.disks,
            engines=tuple(_describe(engine, self._counters) for engine in self.engines),
            models=len(self.catalog),
            warm_models=len(self.routes.warm_names()),
            capture=captures[-1] if (captures := self.recorder.running()) else None,
            captures=captures,
            jobs=self.jobs.store.totals(),
            metrics_address=self.metrics_address,
            http_url=self.http_url,
            state_dir=bytes(self.settings.state_dir).decode(errors="replace"),
            cache_dir=bytes(self.settings.cache_dir).decode(errors="replace"),
        )


@asynccontextmanager
async def assemble(
    settings: Settings, state: State, sockets: HeldPaths, listen: Listen
) -> AsyncIterator[Services]:
    """Start the engines and build the services. On exit, end every child process."""
    child_settings, counters = ChildSettings(state.scratch, settings.log_level), Counters.create()
    async with AsyncExitStack() as stack:
        group = await stack.enter_async_context(asyncio.TaskGroup())
        devices = [device_name(device) for device in settings.device]
        engines = Engines(
            devices, partial(_engine_settings, settings, counters), listen, child_settings, group
        )
        writers = Workers("inferd_daemon.traces.writing", child_settings, 2, group)
        stack.push_async_callback(engines.close)
        stack.push_async_callback(writers.close)
        jobs = Store(state.folder, int(settings.job_store_size), state.held)
        stack.push_async_callback(jobs.commits.close)
        await engines.start()
        yield Services(settings, state, sockets, engines, counters, writers, jobs, group)


def _describe(engine: Engine, counters: Counters) -> types.Engine:
    sessions, size = counters.sessions(engine.settings.device_row).read() if engine.pid else (0, 0)
    return types.Engine(
        device=engine.device,
        pid=engine.pid,
        idle=engine.is_idle,
        restarts=engine.restarts,
        runtime_version=engine.hello.runtime_version,
        profiler=engine.hello.profiler,
        memory_used=engine.memory_used,
        memory_budget=engine.memory_budget,
        problem=engine.problem,
        sessions=sessions,
        session_size=size,
        total_session_size=engine.settings.total_session_size,
    )


def _engine_settings(
    settings: Settings, counters: Counters, device: str, listener_fd: int
) -> EngineSettings:
    budget = (device != "cpu" and settings.gpu_memory_budget) or settings.memory_budget
    return EngineSettings(
        device=device,
        listener_fd=listener_fd,
        counters_fd=counters.fd,
        device_row=counters.index_for(device),
        memory_budget=None if budget is None else int(budget),
        keep_alive=float(settings.keep_alive),
        idle_timeout=0.0 if device == "cpu" else float(settings.gpu_idle_timeout),
        max_request_size=int(settings.max_request_size),
        max_lanes=min(settings.max_lanes, affordable_lanes()),
        max_queue=settings.max_queue,
        max_run_time=float(settings.max_run_time),
        max_run_memory=int(settings.max_run_memory or usable_memory() // 2),
        max_sessions=settings.max_sessions,
        max_session_size=int(settings.max_session_size),
        total_session_size=int(settings.total_session_size),
        session_timeout=float(settings.session_timeout),
        log_level=settings.log_level,
        profiler=settings.profiler,
        operator_sample=settings.operator_sample,
        otlp_endpoint=settings.otlp_endpoint or "",
        providers=settings.providers,
        sinks=settings.sinks,
    )
