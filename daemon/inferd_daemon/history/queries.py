"""Reading the history."""

import asyncio
import bisect
import itertools
import math
import sqlite3
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct, msgpack
from msgspec.structs import replace

from inferd.errors import InvalidArgument, ResourceExhausted
from inferd.types import History, Incident, Period
from inferd_daemon.history.journal import MINUTE, Journal
from inferd_daemon.ipc.counters import microseconds

_MAX_ROWS = 30_000
_PAGE_ROWS = 2_000
_decode = msgpack.Decoder(dict[int, int]).decode


class Query(Struct, frozen=True):
    model: str = ""
    since: float | None = None
    step: float = MINUTE


async def read(database: sqlite3.Connection, journal: Journal, query: Query) -> History:
    if query.step < MINUTE or query.step % MINUTE:
        raise InvalidArgument("a history's step is a whole number of minutes, such as 1m or 1h")
    journal.flush()
    start = time.time() - (journal.retention if query.since is None else query.since)
    loop = asyncio.get_running_loop()

    async def page(statement: str, after: tuple[float, int]) -> list[Any]:
        return database.execute(statement, after).fetchall()

    def rows(table: str, column: str, since: float) -> Iterator[Any]:
        """Only the event loop may use the connection, so it is asked for a page at a time."""
        key, after = f"{column}, rowid", (since, 0)
        statement = (
            f"SELECT rowid, * FROM {table} WHERE ({key}) > (?, ?) ORDER BY {key} LIMIT {_PAGE_ROWS}"
        )
        while found := asyncio.run_coroutine_threadsafe(page(statement, after), loop).result():
            after = found[-1][1], found[-1][0]
            yield from (row[1:] for row in found)

    def summarize() -> History:
        minutes = rows("periods", "minute", start - MINUTE)
        periods = _periods((row for row in minutes if query.model in ("", row[1])), query.step)
        events = rows("incidents", "time", start)
        wanted = (row for row in events if not row[2] or query.model in ("", row[2]))
        incidents = _incidents(wanted, query.step)
        _check_count(len(periods) + len(incidents))
        return History(periods, incidents)

    return await asyncio.to_thread(summarize)


def _check_count(rows: int) -> None:
    if rows > _MAX_ROWS:
        raise ResourceExhausted(
            f"that history has more than {_MAX_ROWS:,} rows; name a model, go less far back, "
            "or take a longer step"
        )


def _periods(rows: Iterable[Any], step: float) -> tuple[Period, ...]:
    groups = defaultdict(list)
    for minute, model, version, *counts in rows:
        groups[minute // step * step, model, version].append(counts)
        _check_count(len(groups))
    periods = []
    for (start, model, version), parts in sorted(groups.items()):
        histogram: Counter[int] = Counter()
        for _, _, cells in parts:
            histogram.update(_decode(cells))
        calls, errors = sum(part[0] for part in parts), sum(part[1] for part in parts)
        moment = datetime.fromtimestamp(start, UTC)
        periods.append(Period(moment, model, version, calls, errors, *_percentiles(histogram)))
    return tuple(periods)


def _percentiles(histogram: Counter[int]) -> list[float]:
    buckets = sorted(histogram)
    up_to = list(itertools.accumulate(histogram[bucket] for bucket in buckets))
    ranks = [math.ceil(up_to[-1] * share) for share in (0.5, 0.9, 0.99, 1)] if up_to else []
    return [round(microseconds(buckets[bisect.bisect_left(up_to, rank)]), 1) for rank in ranks]


def _incidents(rows: Iterable[Any], step: float) -> tuple[Incident, ...]:
    merged: dict[tuple[Any, ...], Incident] = {}
    for when, kind, model, version, detail, count in rows:
        first = Incident(datetime.fromtimestamp(when, UTC), kind, model, version, detail, 0)
        first = merged.setdefault(key := (when // step, kind, model, version, detail), first)
        merged[key] = replace(first, count=first.count + count)
        _check_count(len(merged))
    return tuple(merged.values())
