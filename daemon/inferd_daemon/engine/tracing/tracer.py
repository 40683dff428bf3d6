"""Passing what happens in the engine on to its sinks. With none, it costs a call one branch."""

import threading
import time
from collections.abc import Iterable

from inferd_daemon import memory
from inferd_daemon.devices import nvml
from inferd_daemon.engine.tracing.kernels import KernelTimer
from inferd_daemon.engine.tracing.profilers import ProfiledModel, Profiler
from inferd_daemon.engine.tracing.recorder import RequestRecorder
from inferd_daemon.engine.tracing.sinks import AttachedSink
from inferd_daemon.ipc.artifacts import Artifact
from inferd_daemon.ipc.records import TRACEPARENT, CounterEvent, ModelEvent, Profile
from inferd_daemon.logs import log
from inferd_daemon.runtime.calls import Call
from inferd_daemon.runtime.runner import Runner
from inferd_daemon.sinks import Interest

_IS_SAMPLED = 1
_FLUSH_SECONDS = 10.0
_READING_INTERVAL_NS = 10_000_000
_SAMPLE_SECONDS = 0.1


class Tracer:
    def __init__(self, profiler: Profiler) -> None:
        self.profiler = profiler
        self._kernels = KernelTimer()
        self.sinks: dict[str, AttachedSink] = {}
        """By name. Replaced and never changed, so that a call reads it with no lock."""
        self.spans: AttachedSink | None = None
        """It is asked only about calls that have a trace context, so no other call pays for it."""
        self._has_sinks = threading.Event()
        self._by_model: dict[str | None, list[AttachedSink]] = {}
        self._changing = threading.Lock()
        self._last_reading_ns = 0

    def attach(self, sink: AttachedSink) -> None:
        if sink.uses_cupti:
            self._kernels.open()
        with self._changing:
            self._set(self.sinks | {sink.name: sink})

    def flush(self, name: str, *, detach: bool) -> None:
        """Wait until a sink has every call that began before now, unless one runs very long."""
        with self._changing:
            sink = self.sinks.get(name)
            if detach:
                self._set({key: other for key, other in self.sinks.items() if key != name})
        if sink is None:
            return
        give_up = time.monotonic() + _FLUSH_SECONDS
        for _ in range(2):  # The calls, and then the profiling copies that they started.
            owed = sink.pending.copy()
            self.profiler.flush()
            while not owed.isdisjoint(sink.pending.copy()) and time.monotonic() < give_up:
                time.sleep(0.001)
        if detach:
            if sink.uses_cupti:
                self._kernels.close()
            sink.close()

    def close(self, names: Iterable[str]) -> None:
        """Detach some sinks, and send the last spans, since the engine is about to end."""
        for name in names:
            self.flush(name, detach=True)
        if self.spans:
            self.spans.close()

    def recorder_for(
        self, call: Call, sample: tuple[AttachedSink, Interest] | None
    ) -> RequestRecorder | None:
        model = call.runner.name
        sinks = self._sinks_for(model)
        if (named := self.sinks.get(call.request.capture)) and named.private:
            sinks = [*sinks, named]
        interests = [(each, interest) for each in sinks if (interest := _sample(each, call))]
        interests += [sample] if sample else []
        context = TRACEPARENT.fullmatch(call.request.traceparent)
        if self.spans and context and int(context["flags"], 16) & _IS_SAMPLED:
            interests.append((self.spans, Interest()))
        return RequestRecorder(call, interests, self.profiler, self._kernels) if interests else None

    def read_memory(self, model: str) -> None:
        if (now := time.monotonic_ns()) - self._last_reading_ns > _READING_INTERVAL_NS:
            self._last_reading_ns = now
            values = {"engine memory": float(memory.resident())}
            for sink in self._sinks_for(model):
                sink.record(CounterEvent(time_ns=now, values=values))

    def sample_gpu(self, uuid: str) -> None:
        """Give every sink NVML's figures for the GPU, for ever. With no sink it sleeps."""
        while self._has_sinks.wait():
            now = nvml.read(uuid)
            figures = {
                "GPU memory": now.memory_used,
                "GPU load (%)": now.load_percent,
                "GPU temperature (°C)": now.temperature_celsius,
                "GPU power (W)": now.power_watts,
                "GPU throttled": None if now.problem else bool(now.throttling),
            }
            if values := {
                name: float(value) for name, value in figures.items() if value is not None
            }:
                for sink in self.sinks.values():
                    sink.record(CounterEvent(time_ns=time.monotonic_ns(), values=values))
            time.sleep(_SAMPLE_SECONDS)

    def note(self, event: ModelEvent, artifact: Artifact | None = None) -> None:
        for sink in self._sinks_for(event.model):
            if artifact:
                sink.introduce(event.model, event.version, artifact)
            sink.record(event)

    def open_runner(
        self, name: str, version: int, artifact: Artifact
    ) -> tuple[Runner, Profile | None]:
        """Load a model, with a profile of the load if a sink wants one."""
        if any(sink.profile_loads for sink in self._sinks_for(name)):
            try:
                profiled = ProfiledModel(name, version, artifact)
                return profiled.runner, profiled.end()
            except OSError as error:
                log.error("cannot profile a load", model=name, reason=str(error))
        return Runner(name, version, artifact), None

    def unloaded(self, runner: Runner, reason: str) -> None:
        self.profiler.flush(runner)
        now = time.monotonic_ns()
        self.note(
            ModelEvent(
                kind="unload",
                model=runner.name,
                version=runner.version,
                start_ns=now,
                end_ns=now,
                detail=reason,
            )
        )

    def _sinks_for(self, model: str) -> list[AttachedSink]:
        by_model = self._by_model
        return by_model.get(model) or by_model.get(None) or []

    def _set(self, sinks: dict[str, AttachedSink]) -> None:
        public = [sink for sink in sinks.values() if not sink.private]
        general = [sink for sink in public if not sink.models]
        by_model: dict[str | None, list[AttachedSink]] = {None: general}
        for sink in public:
            for model in sink.models:
                by_model.setdefault(model, general.copy()).append(sink)
        self._by_model, self.sinks = by_model, sinks
        (self._has_sinks.set if sinks else self._has_sinks.clear)()


def _sample(sink: AttachedSink, call: Call) -> Interest | None:
    """Ask a sink about a call. A session is sampled whole or not at all."""
    if not (session := call.session):
        return sink.sample(call.runner.name)
    if sink not in session.interests:
        session.interests[sink] = sink.sample(call.runner.name, session=True)
    return session.interests[sink]
