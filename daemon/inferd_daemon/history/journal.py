"""Writing the history. It reads the engine's counters once a minute, so a call pays nothing."""

import asyncio
import sqlite3
import time
from collections import Counter
from typing import NamedTuple

from msgspec import msgpack

from inferd.errors import Error
from inferd_daemon.ipc.commands import Notice, StateChanged
from inferd_daemon.ipc.counters import Counts, Row
from inferd_daemon.logs import log
from inferd_daemon.storage.database import Database
from inferd_daemon.supervisor.engine import Engine, Observer

MINUTE = 60


class _Snapshot(NamedTuple):
    counts: Counts
    histogram: Counter[int]


class _IncidentKey(NamedTuple):
    kind: str
    model: str
    version: int
    detail: str


class Journal(Observer):
    def __init__(self, database: Database, retention: float) -> None:
        self._database, self.retention = database, retention
        self._rows: dict[tuple[str, int], tuple[Row, _Snapshot]] = {}
        self.totals = Counter[tuple[str, str]]()
        """Events since the start, by kind and subject. Others add counts that are only metrics."""
        self._kinds: dict[str, set[str]] = {"": set()}
        """The kinds that each served model has in `totals`. The empty name is the daemon."""
        self._minute = _this_minute()
        self._periods: list[tuple[int, str, int, int, int, bytes]] = []
        self._incidents: dict[_IncidentKey, tuple[float, int]] = {}
        """Unwritten incidents. Repeats are counted, since evictions can be many a second."""

    def follow(self, model: str, version: int, row: Row) -> None:
        self._rows[model, version] = row, _Snapshot(Counts(0, 0, 0), Counter())
        self.expect(model)

    def expect(self, model: str) -> None:
        """Keep totals for a name from now on, as for one whose first version is being loaded."""
        self._kinds.setdefault(model, set())

    def unfollow(self, model: str, version: int) -> None:
        self._read(model, version)
        del self._rows[model, version]

    def forget(self, model: str) -> None:
        """Drop the totals of a name that is gone. Its history stays for the retention."""
        for kind in self._kinds.pop(model, ()):
            del self.totals[kind, model]

    def count(self, kind: str, model: str) -> None:
        """Add to a total, unless the model is gone, as it is when its last unload is reported."""
        if model in self._kinds:
            self._kinds[model].add(kind)
            self.totals[kind, model] += 1

    def note(self, kind: str, model: str = "", version: int = 0, detail: str = "") -> None:
        self.count(kind, model)
        key = _IncidentKey(kind, model, version, detail)
        first, count = self._incidents.get(key, (time.time(), 0))
        self._incidents[key] = first, count + 1

    async def run(self) -> None:
        while True:
            await asyncio.sleep(MINUTE - time.time() % MINUTE)
            self.flush()

    def flush(self) -> None:
        """Store what has happened since the last time. A minute may take several rows."""
        for model, version in self._rows:
            self._read(model, version)
        incidents = [(first, *key, count) for key, (first, count) in self._incidents.items()]
        oldest = time.time() - self.retention

        def store(database: sqlite3.Connection) -> None:
            database.executemany("INSERT INTO periods VALUES (?,?,?,?,?,?)", self._periods)
            database.executemany("INSERT INTO incidents VALUES (?,?,?,?,?,?)", incidents)
            database.execute("DELETE FROM periods WHERE minute < ?", [oldest - MINUTE])
            database.execute("DELETE FROM incidents WHERE time < ?", [oldest])

        try:
            self._database.transact(store)
        except (Error, sqlite3.OperationalError) as error:
            log.warning("cannot write the history", reason=str(error))
        self._periods, self._incidents, self._minute = [], {}, _this_minute()

    def engine_died(self, engine: Engine, how: str) -> None:
        self.note("restart", detail=f"the {engine.device} engine {how}")

    def engine_said(self, engine: Engine, notice: Notice) -> None:
        if not isinstance(notice, StateChanged):
            return
        name, version, reason = notice.name, notice.version, notice.reason
        if notice.state == "warm" and not reason:
            self.note("load", name, version)
        elif reason in ("unloaded", "removed"):
            self.note("unload", name, version, "" if reason == "unloaded" else reason)
        elif notice.state == "cold" and reason != "replaced":  # A swap is noted as a swap.
            self.note("eviction", name, version, reason)

    def _read(self, model: str, version: int) -> None:
        row, before = self._rows[model, version]
        if (counts := row.read()).calls == before.counts.calls:
            return
        now = _Snapshot(counts, Counter(row.latency_buckets()))
        self._rows[model, version] = row, now
        calls, errors = counts.calls - before.counts.calls, counts.errors - before.counts.errors
        histogram = msgpack.encode(dict(now.histogram - before.histogram))
        self._periods.append((self._minute, model, version, calls, errors, histogram))


def _this_minute() -> int:
    """A timer may fire a moment early, and the minute that it starts is then the next."""
    return int((time.time() + 0.05) // MINUTE * MINUTE)
