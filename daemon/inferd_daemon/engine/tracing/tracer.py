"""Passing what happens in the engine on to its sinks. With none, it costs a call one branch.

NVML's figures, as the counter tracks of every trace.
"""

import threading
import time

import structlog

from inferd_daemon import memory
from inferd_daemon.devices import nvml
from inferd_daemon.engine.tracing.profilers import ProfiledSession, Profiler
from inferd_daemon.engine.tracing.recorder import RequestRecorder
from inferd_daemon.engine.tracing.sinks import AttachedSink
from inferd_daemon.ipc.artifacts import Artifact
from inferd_daemon.ipc.records import CounterEvent, ModelEvent, Profile
from inferd_daemon.runtime.calls import Call
from inferd_daemon.runtime.runner import Runner
from inferd_daemon.sinks import Interest

log = structlog.get_logger()

_FLUSH_SECONDS = 10.0
_READING_INTERVAL_NS = 10_000_000


class Tracer:
    def __init__(self, profiler: Profiler) -> None:
        self.profiler = profiler
        self.outlets: dict[str, AttachedSink] = {}
        """By name. Replaced and never changed, so that a call reads it with no lock."""
        self.attached = threading.Event()
        """Set while there is any."""
        self._by_model: dict[str | None, list[AttachedSink]] = {}
        self._changing = threading.Lock()
        self._last_reading_ns = 0

    def attach(self, outlet: AttachedSink) -> None:
        with self._changing:
            self._set(self.outlets | {outlet.name: outlet})

    def flush(self, name: str, *, detach: bool) -> None:
        """Wait until an outlet has every call that began before now, unless one runs very long."""
        with self._changing:
            outlet = self.outlets.get(name)
            if detach:
                self._set({key: other for key, other in self.outlets.items() if key != name})
        if outlet is None:
            return
        give_up = time.monotonic() + _FLUSH_SECONDS
        for _ in range(2):  # The calls, and then the profiling sessions that they started.
            owed = outlet.pending.copy()
            self.profiler.flush()
            while not owed.isdisjoint(outlet.pending.copy()) and time.monotonic() < give_up:
                time.sleep(0.001)
        if detach:
            outlet.close()

    def watch(self, call: Call) -> RequestRecorder | None:
        model = call.runner.name
        outlets = self._covering(model)
        if (named := self.outlets.get(call.request.capture)) and named.private:
            outlets = [*outlets, named]
        interests = [(each, interest) for each in outlets if (interest := _sample(each, call))]
        return RequestRecorder(call, interests, self.profiler) if interests else None

    def read_memory(self, model: str) -> None:
        if (now := time.monotonic_ns()) - self._last_reading_ns > _READING_INTERVAL_NS:
            self._last_reading_ns = now
            values = {"engine memory": float(memory.resident())}
            for outlet in self._covering(model):
                outlet.record(CounterEvent(time_ns=now, values=values))

    def note(self, event: ModelEvent, artifact: Artifact | None = None) -> None:
        for outlet in self._covering(event.model):
            if artifact:
                outlet.introduce(event.model, event.version, artifact)
            outlet.record(event)

    def open_runner(
        self, name: str, version: int, artifact: Artifact
    ) -> tuple[Runner, Profile | None]:
        """Load a model, with a profile of the load if a sink wants one."""
        if any(outlet.profile_loads for outlet in self._covering(name)):
            try:
                session = ProfiledSession(name, version, artifact)
                return session.runner, session.end()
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

    def _covering(self, model: str) -> list[AttachedSink]:
        by_model = self._by_model
        return by_model.get(model) or by_model.get(None) or []

    def _set(self, outlets: dict[str, AttachedSink]) -> None:
        public = [outlet for outlet in outlets.values() if not outlet.private]
        general = [outlet for outlet in public if not outlet.models]
        by_model: dict[str | None, list[AttachedSink]] = {None: general}
        for outlet in public:
            for model in outlet.models:
                by_model.setdefault(model, general.copy()).append(outlet)
        self._by_model, self.outlets = by_model, outlets
        (self.attached.set if outlets else self.attached.clear)()


def _sample(outlet: AttachedSink, call: Call) -> Interest | None:
    """A session is taken whole or not at all."""
    if not (session := call.session):
        return outlet.sample(call.runner.name)
    if outlet not in session.interests:
        session.interests[outlet] = outlet.sample(call.runner.name, session=True)
    return session.interests[outlet]


_SAMPLE_SECONDS = 0.1


def sample(uuid: str, tracer: Tracer) -> None:
    """Give every sink the GPU's figures, for ever. With no sink it sleeps."""
    while tracer.attached.wait():
        now = nvml.read(uuid)
        figures = {
            "GPU memory": now.memory_used,
            "GPU load (%)": now.load_percent,
            "GPU temperature (°C)": now.temperature_celsius,
            "GPU power (W)": now.power_watts,
            "GPU throttled": None if now.problem else bool(now.throttling),
        }
        if values := {name: float(value) for name, value in figures.items() if value is not None}:
            for outlet in tracer.outlets.values():
                outlet.record(CounterEvent(time_ns=time.monotonic_ns(), values=values))
        time.sleep(_SAMPLE_SECONDS)
