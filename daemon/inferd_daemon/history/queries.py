"""Reading the history."""

import asyncio
import bisect
import itertools
import math
import sqlite3
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import closing
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct, msgpack
from msgspec.structs import replace

from inferd.errors import InvalidArgument, ResourceExhausted
from inferd.types import History, Incident, Period
from inferd_daemon.history.journal import MINUTE, Journal
from inferd_daemon.ipc.counters import microseconds

_MAX_ROWS = 30_000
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
    _, _, path = database.execute("PRAGMA database_list").fetchone()
    return await asyncio.to_thread(_read, path, start, query)


def _read(path: str, start: float, query: Query) -> History:
    """Read on a connection of this thread's own, so that the event loop never waits for it."""
    with closing(sqlite3.connect(path)) as database:
        rows = database.execute(
            "SELECT * FROM periods WHERE minute > ? AND ? IN (model, '')",
            [start - MINUTE, query.model],
        )
        periods = _periods(rows, query.step)
        rows = database.execute(
            "SELECT * FROM incidents WHERE time >= ? AND (model = '' OR ? IN (model, '')) "
            "ORDER BY 1",
            [start, query.model],
        )
        incidents = _incidents(rows, query.step)
    _check_count(len(periods) + len(incidents))
    return History(periods, incidents)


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
