"""The history's tables: adding to them, keeping them small, and reading them in pages."""

import asyncio
import sqlite3
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Any, NamedTuple

from msgspec import msgpack
from msgspec.structs import astuple

from inferd.analysis.history.record import Detail, Step, percentiles, pooled
from inferd_daemon.storage.database import Database

MINUTE = 60
_FINE_SECONDS = 6 * 3600
"""Older steps are merged into minutes, unless that would hide a slow part of the minute."""
_UNEVEN, _FEWEST_CALLS = 1.7, 10
_PAGE_ROWS = 1_000
_MOST_DELETES = 200
"""In one transaction, which must fit in the room that the log keeps on a full disk."""
_FINE = f"seconds < {MINUTE}"
_INSERT = "INSERT INTO periods VALUES (?1, ?3, ?4, ?5, ?6, ?7, ?2, ?8)"
_STEP = "start, seconds, model, version, calls, errors, latency, detail"


class Event(NamedTuple):
    time: float
    kind: str
    model: str
    version: int
    detail: str
    times: int


class HistoryStore:
    """Only the event loop may use it. A write does not wait for the disk, and outlives a kill."""

    def __init__(self, database: Database, retention: float, max_size: int) -> None:
        self._database, self.retention, self.max_size = database, retention, max_size
        self._readers, self._merged_until = 0, 0.0

    def add(self, steps: Sequence[Step], events: Sequence[Event]) -> None:
        def insert(database: sqlite3.Connection) -> None:
            database.executemany(_INSERT, map(astuple, steps))
            database.executemany("INSERT INTO incidents VALUES (?,?,?,?,?,?)", events)

        if steps or events:
            self._database.transact_lightly(insert)

    async def tidy(self) -> None:
        """Delete what is too old or does not fit, and merge old steps."""
        while self._database.transact_lightly(self._delete_some) or await self._merge_a_minute():
            await asyncio.sleep(0)

    async def steps(self, model: str, since: float) -> AsyncGenerator[list[Step]]:
        """Oldest first. They are not merged meanwhile, which could repeat or skip some."""
        self._readers += 1
        try:
            since = max(since, time.time() - self.retention)
            async for rows in self._pages("periods", _STEP, since - MINUTE):
                wanted = (row for row in rows if model in ("", row[2]) and row[0] + row[1] > since)
                yield [Step(*row) for row in wanted]
        finally:
            self._readers -= 1

    async def events(self, model: str, since: float) -> AsyncIterator[list[Event]]:
        """Those of the daemon itself are always among them."""
        since = max(since, time.time() - self.retention)
        async for rows in self._pages(
            "incidents", "time, kind, model, version, detail, count", since
        ):
            yield [Event(*row) for row in rows if not row[2] or model in ("", row[2])]

    async def _pages(self, table: str, columns: str, since: float) -> AsyncIterator[list[Any]]:
        key, after = f"{columns.partition(',')[0]}, rowid", (since, 0)
        statement = (
            f"SELECT rowid, {columns} FROM {table} WHERE ({key}) > (?, ?) "
            f"ORDER BY {key} LIMIT {_PAGE_ROWS}"
        )
        while found := self._database.execute(statement, after).fetchall():
            after = found[-1][1], found[-1][0]
            yield [row[1:] for row in found]
            await asyncio.sleep(0)

    def _delete_some(self, database: sqlite3.Connection) -> int:
        pragma, oldest = self._database.pragma, time.time() - self.retention - MINUTE
        if (pragma("page_count") - pragma("freelist_count")) * pragma("page_size") > self.max_size:
            firsts = "SELECT min(start) AS at FROM periods UNION SELECT min(time) FROM incidents"
            (first,) = database.execute(f"SELECT min(at) FROM ({firsts})").fetchone()
            oldest = max(oldest, min((first or 0) + MINUTE, time.time() - MINUTE))
        return sum(
            database.execute(
                f"DELETE FROM {table} WHERE rowid IN "
                f"(SELECT rowid FROM {table} WHERE {column} < ? LIMIT {_MOST_DELETES})",
                [oldest],
            ).rowcount
            for table, column in (("periods", "start"), ("incidents", "time"))
        )

    async def _merge_a_minute(self) -> bool:
        (first,) = self._database.execute(
            f"SELECT min(start) FROM periods WHERE {_FINE} AND start >= {self._merged_until}"
        ).fetchone()
        if first is None or first > time.time() - _FINE_SECONDS or self._readers:
            return False
        minute = first // MINUTE * MINUTE
        which = f"FROM periods WHERE {_FINE} AND start >= {minute} AND start < {minute + MINUTE}"
        steps = [Step(*row) for row in self._database.execute(f"SELECT {_STEP} {which}")]
        merged = await asyncio.to_thread(_by_the_minute, minute, steps)

        def swap(database: sqlite3.Connection) -> None:
            database.execute(f"DELETE {which}")
            database.executemany(_INSERT, map(astuple, merged))

        if not self._readers:
            if any(step.seconds == MINUTE for step in merged):
                self._database.transact_lightly(swap)
            self._merged_until = minute + MINUTE
        return True


def _by_the_minute(minute: float, steps: Sequence[Step]) -> list[Step]:
    by_version = defaultdict[tuple[str, int], list[Step]](list)
    medians = defaultdict[str, list[float]](list)
    for step in steps:
        if step.calls >= _FEWEST_CALLS:
            medians[step.model] += percentiles(step.latencies, 0.5)
    uneven = {model for model, us in medians.items() if us and max(us) >= _UNEVEN * min(us)}
    for step in steps:
        if step.model not in uneven:
            by_version[step.model, step.version].append(step)
    return [step for step in steps if step.model in uneven] + [
        Step(
            minute,
            MINUTE,
            *version,
            sum(step.calls for step in parts),
            sum(step.errors for step in parts),
            msgpack.encode(dict(pooled(parts))),
            Detail.merged([step.detail for step in parts]).encode(),
        )
        for version, parts in by_version.items()
    ]
