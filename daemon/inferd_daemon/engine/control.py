"""Putting an engine together, carrying out the daemon's commands, and housekeeping."""

import os
import queue
import socket
from contextlib import suppress
from functools import partial
from time import monotonic_ns

import onnxruntime

from inferd.errors import DeadlineExceeded
from inferd.units import format_duration
from inferd.wire.frames import Failure
from inferd_daemon import logs
from inferd_daemon.devices.cuda import ProfilerRange
from inferd_daemon.engine import threads
from inferd_daemon.engine.admission import Admission, LaneCaller
from inferd_daemon.engine.device import Recovery, open_device
from inferd_daemon.engine.history.call_log import CallLog
from inferd_daemon.engine.history.sampling import OperatorSampler
from inferd_daemon.engine.residency.cache import Absent, WarmCache
from inferd_daemon.engine.residency.loading import Loader
from inferd_daemon.engine.residency.shrinking import Shrinker
from inferd_daemon.engine.service import Service
from inferd_daemon.engine.sessions.state import Sessions
from inferd_daemon.engine.tracing import profilers, recorder, sinks
from inferd_daemon.engine.tracing.sinks import AttachedSink, CaptureSink
from inferd_daemon.engine.tracing.tracer import Tracer
from inferd_daemon.ipc import commands
from inferd_daemon.ipc.channel import Channel, attempt
from inferd_daemon.ipc.commands import Command, EngineSettings, Hello, Order, Stuck
from inferd_daemon.ipc.counters import Counters
from inferd_daemon.ipc.limits import grace_period
from inferd_daemon.logs import log
from inferd_daemon.runtime import arenas, providers
from inferd_daemon.runtime.calls import Slot
from inferd_daemon.runtime.dispatch import Dispatcher
from inferd_daemon.runtime.scheduler import Scheduler

_TIDY_SECONDS = 0.5

_IN_ORDER = (
    commands.Ping,
    commands.Reconfigure,
    commands.Route,
    commands.Isolate,
    commands.Reserve,
    commands.Admit,
    commands.ListSessions,
    commands.StartCapture,
    commands.Note,
    commands.Summarize,
)
"""These are quick, and take effect in the order sent. Each of the others gets a thread."""
_STUCK_STATUS = 75


class Engine:
    def __init__(self, settings: EngineSettings, channel: Channel) -> None:
        self._settings, self._channel = settings, channel
        self._outbox = queue.SimpleQueue[object]()
        self._send = self._outbox.put
        """It never blocks, so a daemon that is slow to read holds up no lock."""
        arenas.max_run_memory = settings.max_run_memory
        self._tracer = Tracer(profilers.choose(settings.profiler))
        for sink in sinks.configured_sinks(settings.sinks):
            self._tracer.attach(sink)
        if settings.otlp_endpoint:
            from inferd_daemon.engine.tracing.spans import SpanSink  # It is an extra.

            spans = SpanSink(settings.otlp_endpoint, settings.device)
            self._tracer.spans = AttachedSink("spans", spans)
        self._device = device = open_device(settings)
        self.hello = Hello(
            runtime_version=onnxruntime.__version__,
            profiler=self._tracer.profiler.name,
            name=device.name,
            cpu=device.cpu,
            gpu=device.gpu,
            usual_budget=device.usual_budget,
            context_size=device.context_size,
            provider=device.provider,
        )
        recovery = Recovery(device, lambda: self._shrinker.make_room())
        counters = Counters(settings.counters_fd)
        work = counters.work(settings.device_row)
        self._scheduler = scheduler = Scheduler(device.slots, settings.max_queue, work)
        self._models: WarmCache = WarmCache(
            settings.memory_budget or device.usual_budget,
            settings.keep_alive,
            counters,
            Loader(self._tracer, recovery, scheduler),
            self._send,
        )
        self._shrinker: Shrinker = Shrinker(self._models, device)
        totals = counters.sessions(settings.device_row)
        self._sessions = Sessions(settings, self._models, totals)
        self._sampler = OperatorSampler(
            self._tracer, self._models.warm_runners, settings.operator_sample
        )
        self._history = CallLog(self._sampler, scheduler.under_way)
        self._service = Service(
            self._models,
            self._sessions,
            Dispatcher(
                scheduler, recovery.is_worth_retrying, self._tracer.profiler.sweep, recorder.probe
            ),
            self._tracer,
            self._sampler,
            self._history,
            settings.max_request_size,
            device.cpu.cores,
        )
        listener = socket.socket(fileno=settings.listener_fd)
        self._admission = Admission(
            listener,
            settings.max_lanes,
            settings.max_request_size,
            self._service.serve,
            scheduler.hang_up,
        )

    def run(self) -> None:
        """Serve until the daemon hangs up."""
        threads.keep("admission", self._admission.run)
        threads.keep("outbox", self._deliver)
        threads.repeat("watchdog", _TIDY_SECONDS, self._stop_overdue_runs)
        threads.repeat(
            "housekeeping",
            _TIDY_SECONDS,
            self._models.tidy,
            self._models.open_single_threaded_copies,
            self._ask_for_proofs,
            self._shrinker.tidy,
        )
        threads.repeat("history", _TIDY_SECONDS, self._history.sum_up)
        if gpu := self._device.gpu:
            threads.repeat("nvml", _TIDY_SECONDS, partial(self._tracer.sample_gpu, gpu.uuid))
        with suppress(EOFError):
            while True:
                order = self._channel.receive(Order)
                if isinstance(order.command, _IN_ORDER):
                    self._respond(order)
                else:
                    threads.start("command", partial(self._respond, order))

    def _respond(self, order: Order) -> None:
        self._send(attempt(partial(self._perform, order.command), order.id))

    def _perform(self, command: Command) -> object:
        match command:
            case commands.Route():
                self._models.route(command)
            case commands.Warm(name, version, warm_up):
                try:
                    self._models.release(self._models.acquire(name, version, warm_up=warm_up))
                except Absent:
                    return False
                return True
            case commands.Unload(name, keep_current):
                self._models.unload(name, keep_current)
            case commands.Isolate(suspects, seconds):
                self._scheduler.isolate(suspects, seconds)
            case commands.Reserve(size):
                self._models.reserve(size)
            case commands.Admit(ticket, for_daemon):
                self._admission.admit(ticket, for_daemon)
            case commands.FindProvider(name):
                return providers.find(name, self._settings.providers)
            case commands.ListSessions():
                return self._sessions.describe()
            case commands.StartCapture():
                self._start_capture(command)
            case commands.FlushCapture(id, stop):
                self._tracer.flush(id, detach=stop)
            case commands.Note(event):
                self._tracer.note(event)
            case commands.Summarize():
                self._send(self._history.take())
            case commands.Reconfigure(settings):
                self._reconfigure(settings)
            case commands.Drain(timeout):
                self._service.drain(timeout)
                self._tracer.close(self._settings.sinks)
            case commands.Retire():
                if is_closed := self._service.close_if_unused():
                    self._tracer.close(self._tracer.sinks)
                return is_closed
        return None

    def _reconfigure(self, settings: EngineSettings) -> None:
        self._settings = self._sessions.settings = settings
        self._scheduler.max_queue, self._admission.max_lanes = (
            settings.max_queue,
            settings.max_lanes,
        )
        self._sampler.one_in = settings.operator_sample
        budget = settings.memory_budget or self._device.usual_budget
        self._models.reconfigure(budget, settings.keep_alive)
        logs.configure(settings.log_level, "engine")

    def _start_capture(self, command: commands.StartCapture) -> None:
        if command.id not in self._tracer.sinks:
            sink = CaptureSink(
                command, self._settings.device, lambda: self._send(commands.CaptureFull(command.id))
            )
            attached = AttachedSink(
                command.id,
                sink,
                command.options.models,
                max_size=command.options.max_size or 0,
                profile_loads=command.profile_loads,
                private=command.private,
                on_cuda=self._device.context is not None,
            )
            if command.options.cuda_gpu_trace and self._device.context:
                try:
                    attached.profiler_range = ProfilerRange(self._device.context)
                except BaseException:
                    attached.close()
                    raise
            self._tracer.attach(attached)

    def _ask_for_proofs(self) -> None:
        for wanted in self._models.exchange_proofs():
            self._send(wanted)

    def _deliver(self) -> None:
        while True:
            message = self._outbox.get()
            with suppress(OSError):  # The daemon has gone, and `run` is about to notice.
                self._channel.send(message)

    def _stop_overdue_runs(self) -> None:
        """Stop the runs that exceed max_run_time, and end the process if one does not stop.

        onnxruntime stops only between two operators, so nothing else ends a run inside one.
        """

        def why(slot: Slot) -> DeadlineExceeded:
            return DeadlineExceeded(
                f"model {slot.runner.name!r} was stopped after {format_duration(max_run_time)}, "
                "which is the daemon's max_run_time"
            )

        if not (max_run_time := self._settings.max_run_time):
            return
        due_ns = monotonic_ns() - int(max_run_time * 1e9)
        for slot in self._scheduler.stop_overdue(due_ns, why):
            if slot.start_ns < due_ns - grace_period(max_run_time) * 1e9:
                log.error("a run does not stop", model=slot.runner.name)
                first, *others = slot.calls
                # The calls of a batch get no answer, so their callers send them again, each alone.
                with suppress(OSError):
                    self._channel.send(Stuck(0 if others else first.runner.tag))
                    if not others and isinstance(first.caller, LaneCaller):
                        first.caller.lane.send(Failure(DeadlineExceeded.reason, str(why(slot))))
                os._exit(_STUCK_STATUS)
