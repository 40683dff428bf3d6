"""The stored traces: a row for each, and a file or, until that is written, a spool."""

import shutil
from datetime import UTC, datetime
from pathlib import Path

from msgspec import Struct

from inferd.analysis.trace.format import Header
from inferd.errors import Error, NotFound
from inferd.types import Capture
from inferd_daemon.logs import log
from inferd_daemon.storage.held import HeldPaths
from inferd_daemon.storage.state import Table
from inferd_daemon.traces.recordings import Recording


class Stored(Struct, frozen=True):
    capture: Capture
    origin_ns: int
    header: Header
    """With `origin_ns`, what is needed to write the trace after a crash."""


class TraceStore:
    def __init__(
        self, table: Table[Stored], folder: Path, retention: float, max_size: int, held: HeldPaths
    ) -> None:
        self._table, self.folder, self._held = table, folder, held
        self.retention, self.max_size = retention, max_size
        self._captures = {id: stored.capture for id, stored in table.items()}
        """The captures' true state, which the table lags behind while the disk is full."""
        for partial in folder.glob(".*.partial*"):
            partial.unlink()

    def captures(self) -> list[Capture]:
        return list(self._captures.values())

    def get(self, id: str) -> Capture:
        if id not in self._captures:
            raise NotFound(f"there is no trace {id!r:.80}; `infer-ctl trace list` shows them")
        return self._captures[id]

    def path(self, id: str) -> Path:
        return self.folder / f"{id}.json"

    def recording(self, id: str) -> Recording:
        stored = self._table[id]
        return Recording(self.folder / f"{id}.spool", stored.origin_ns, stored.header)

    def add(self, capture: Capture, recording: Recording) -> None:
        self._table.put(capture.id, Stored(capture, recording.origin_ns, recording.header))
        self._captures[capture.id] = capture

    def update(self, capture: Capture, recording: Recording) -> bool:
        """Change a capture, and return whether the change reached the disk."""
        self._captures[capture.id] = capture
        try:
            self.add(capture, recording)
        except Error as error:
            log.error("cannot store a trace's state", trace=capture.id, reason=str(error))
            return False
        return True

    def remove(self, id: str) -> None:
        self._held.check()
        self.path(id).unlink(missing_ok=True)  # The files first, which makes room for the rest.
        shutil.rmtree(self.recording(id).folder, ignore_errors=True)
        self._table.delete(id)
        del self._captures[id]

    def expire(self) -> None:
        """Delete the traces that are too old, and the oldest while all are too large."""
        ended = [capture for capture in self._captures.values() if capture.end_time]
        total, now = sum(capture.size for capture in ended), datetime.now(UTC)
        for capture in ended:
            age = (now - (capture.end_time or now)).total_seconds()
            crowded = total > self.max_size and capture is not ended[-1]
            if crowded or 0 < self.retention < age:
                setting = "trace_store_size" if crowded else "trace_retention"
                try:
                    self.remove(capture.id)
                except (Error, OSError) as error:
                    log.error("cannot delete a trace", trace=capture.id, reason=str(error))
                else:
                    log.info("trace deleted", trace=capture.id, limit=setting)
                    total -= capture.size
