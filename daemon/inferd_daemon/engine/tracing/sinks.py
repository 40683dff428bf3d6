"""The sinks of an engine: captures, and those that the config file names."""

import itertools
import pkgutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from inferd_daemon.devices.cuda import ProfilerRange
from inferd_daemon.ipc.artifacts import Artifact
from inferd_daemon.ipc.commands import SinkSettings, StartCapture
from inferd_daemon.logs import log
from inferd_daemon.sinks import Interest, ModelInfo, Record, RequestEvent, Sink
from inferd_daemon.traces.spool import SpoolWriter


class AttachedSink:
    """Wraps a sink, so that any thread may call it and no error of the sink fails a call."""

    def __init__(
        self,
        name: str,
        sink: Sink,
        models: Iterable[str] = (),
        *,
        max_size: int = 1 << 30,
        profile_loads: bool = False,
        private: bool = False,
        on_cuda: bool = False,
    ) -> None:
        self.name, self.models = name, frozenset(models)
        self.max_size, self.profile_loads, self.private = max_size, profile_loads, private
        self.on_cuda = on_cuda
        """Whether it is a capture in a CUDA engine, and so wants kernels as well as operators."""
        self.pending: set[object] = set()
        """The recorders and profiling copies that have yet to deliver a record to it."""
        self.profiler_range: ProfilerRange | None = None
        """It lasts until `close`, even if the sink has been switched off."""
        self._sink: Sink | None = sink
        self._introduced: set[tuple[str, int, str]] = set()
        self._lock = threading.Lock()

    @property
    def uses_cupti(self) -> bool:
        """A capture that drives Nsight leaves CUPTI to it."""
        return self.on_cuda and not self.profiler_range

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
                tuning=artifact.tuning,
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


def configured_sinks(configured: Mapping[str, SinkSettings]) -> Iterator[AttachedSink]:
    """Make the config file's sinks. One that cannot be made is logged and left out."""
    for name, settings in configured.items():
        try:
            sink = pkgutil.resolve_name(settings.factory)(**settings.options)
            if not isinstance(sink, Sink):
                raise TypeError(f"{settings.factory} is not a subclass of inferd_daemon.sinks.Sink")
        except Exception:
            log.exception("cannot make a trace sink", sink=name)
        else:
            yield AttachedSink(name, sink, settings.models)


class CaptureSink(Sink):
    """The sink behind `trace start`, which appends records to a spool."""

    def __init__(self, command: StartCapture, device: str, on_full: Callable[[], None]) -> None:
        options = command.options
        assert options.max_size
        self._id, self._runs, self._on_full = command.id, options.runs, on_full
        (folder := Path(command.folder, device)).mkdir(exist_ok=True)
        self._spool = SpoolWriter(folder, options.max_size)
        self._seen: dict[str, itertools.count[int]] = {}
        """A count for each model, so that two that are called alternately are both sampled."""
        self._complained = False
        only_slow = options.slower_than is not None
        threshold = round((options.slower_than or 0) * 1e9)
        self._one_in = options.sample or 1
        self._sampled = Interest(True, options.keep_inputs, threshold)
        self._others = Interest(False, options.keep_inputs, threshold) if only_slow else None
        if self._is_full():
            on_full()

    def sample(self, model: str) -> Interest | None:
        if self._is_full():
            return None
        seen = self._seen.get(model) or self._seen.setdefault(model, itertools.count())
        return self._others if next(seen) % self._one_in else self._sampled

    def sample_session(self, model: str) -> Interest | None:
        return self.sample("")  # All sessions share one count, whatever their models.

    def record(self, record: Record) -> None:
        is_run = isinstance(record, RequestEvent)
        if is_run and self._is_full():
            return
        try:
            self._spool.append(record)
        except OSError as error:
            if not self._complained:
                self._complained = True
                log.error("cannot write to a trace", trace=self._id, reason=str(error))
        if is_run and self._is_full():
            self._on_full()

    def close(self) -> None:
        self._spool.close()

    def _is_full(self) -> bool:
        return self._runs is not None and self._spool.written >= self._runs
