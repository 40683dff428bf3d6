"""The sink behind `trace start`."""

import itertools
from collections.abc import Callable
from pathlib import Path

import structlog

from inferd_daemon.ipc.commands import StartCapture
from inferd_daemon.sinks import Interest, Record, RequestEvent, Sink
from inferd_daemon.traces.spool import SpoolWriter

log = structlog.get_logger()


class CaptureSink(Sink):
    def __init__(self, command: StartCapture, device: str, on_full: Callable[[], None]) -> None:
        options = command.options
        assert options.max_size
        self._id, self._runs, self._on_full = command.id, options.runs, on_full
        (folder := Path(command.folder, device)).mkdir(exist_ok=True)
        self._spool = SpoolWriter(folder, options.max_size)
        self._seen: dict[str, itertools.count[int]] = {}
        """For each model, so that two that are called in turn are both sampled."""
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
        return self.sample("")  # Sessions take turns among themselves, whatever their models.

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
