"""A sink, as the tracer holds it: safe to call from any thread, and unable to fail a request."""

import threading
from collections.abc import Iterable

import structlog

from inferd_daemon.devices.nsight import ProfilerRange
from inferd_daemon.ipc.artifacts import Artifact
from inferd_daemon.sinks import Interest, ModelInfo, Record, Sink

log = structlog.get_logger()


class Outlet:
    def __init__(
        self,
        name: str,
        sink: Sink,
        models: Iterable[str] = (),
        *,
        max_size: int = 1 << 30,
        profile_loads: bool = False,
        private: bool = False,
    ) -> None:
        self.name, self.models = name, frozenset(models)
        self.max_size, self.profile_loads, self.private = max_size, profile_loads, private
        self.pending: set[object] = set()
        """Whatever still owes it a record."""
        self.profiler_range: ProfilerRange | None = None
        """It ends with the outlet, even if the sink has been switched off."""
        self._sink: Sink | None = sink
        self._introduced: set[tuple[str, int, str]] = set()
        self._lock = threading.Lock()

    def sample(self, model: str, *, session: bool = False) -> Interest | None:
        if not (sink := self._sink):
            return None
        try:
            interest = sink.sample_session(model) if session else sink.sample(model)
            if interest is not None and not isinstance(interest, Interest):
                raise TypeError(f"sample() must return an Interest or None, not {interest!r}")
        except Exception:
            self._switch_off()
            return None
        return interest

    def introduce(self, model: str, version: int, artifact: Artifact) -> None:
        """Send a version's `ModelInfo`, unless it was sent before."""
        if (model, version, artifact.key) not in self._introduced:
            info = ModelInfo(
                model=model,
                version=version,
                digest=artifact.digest,
                provider=artifact.recipe.provider.runtime_name,
                graph=artifact.graph,
            )
            with self._lock:
                if (model, version, artifact.key) not in self._introduced:
                    self._record(info)
                    self._introduced.add((model, version, artifact.key))

    def record(self, record: Record) -> None:
        with self._lock:
            self._record(record)

    def close(self) -> None:
        with self._lock:
            try:
                if self._sink:
                    self._sink.close()
            except Exception:
                self._switch_off()
            self._sink = None
            if self.profiler_range:
                self.profiler_range.close()
                self.profiler_range = None

    def _record(self, record: Record) -> None:
        try:
            if self._sink:
                self._sink.record(record)
        except Exception:
            self._switch_off()

    def _switch_off(self) -> None:
        self._sink = None
        log.exception("a trace sink raised, and is switched off", sink=self.name)
