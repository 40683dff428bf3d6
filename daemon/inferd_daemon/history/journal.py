"""Writing the history: at the end of each step, from the engines' counters and summaries."""

import asyncio
import sqlite3
import time
from collections import Counter, defaultdict
from contextlib import suppress
from typing import NamedTuple, TypeAlias

from msgspec import msgpack

from inferd.analysis.history.record import Detail, Readings, Step
from inferd.errors import Error
from inferd_daemon.history.machine import Meter
from inferd_daemon.history.store import Event, HistoryStore
from inferd_daemon.ipc.commands import Notice, StateChanged, Summarize, Summary
from inferd_daemon.ipc.counters import Counts, Row
from inferd_daemon.logs import log
from inferd_daemon.supervisor.engine import Engine, Observer
from inferd_daemon.supervisor.engines import Engines

_Version: TypeAlias = tuple[str, int]

_PATIENCE_SECONDS = 1.0
"""What an engine says later than this goes into the next step."""
_EARLY_SECONDS = 0.02
"""A timer may fire a moment early, and the step that it starts is then the next."""


class _Snapshot(NamedTuple):
    counts: Counts
    histogram: Counter[int]


class _Unwritten:
    """What one version has had since the last write."""

    def __init__(self) -> None:
        self.calls = self.errors = 0
        self.latencies, self.details = Counter[int](), list[Detail]()


class Journal(Observer):
    def __init__(self, store: HistoryStore, engines: Engines, step: float) -> None:
        self.store, self._engines, self.step = store, engines, step
        self._rows: dict[_Version, tuple[Row, _Snapshot]] = {}
        self.totals = Counter[tuple[str, str]]()
        """Events since the start, by kind and subject. Others add counts that are only metrics."""
        self._kinds: dict[str, set[str]] = {"": set()}
        """The kinds that each served model has in `totals`. The empty name is the daemon."""
        self._start = self._this_step()
        self._unwritten = defaultdict[_Version, _Unwritten](_Unwritten)
        self._events: dict[tuple[str, str, int, str], tuple[float, int]] = {}
        """Those not yet written. Repeats are counted, since evictions can be many a second."""
        self._meters: dict[str, Meter] = {}
        self._metering: dict[str, asyncio.Future[Readings]] = {}
        self._called = defaultdict[str, set[_Version]](set)
        """By device, the versions that have had calls since its last reading."""
        self._flushing = asyncio.Lock()
        self._is_failing = False

    def follow(self, model: str, version: int, row: Row) -> None:
        self._rows[model, version] = row, _Snapshot(Counts(0, 0, 0), Counter())
        self.expect(model)

    def expect(self, model: str) -> None:
        """Keep totals for a name from now on, as for one whose first version is being loaded."""
        self._kinds.setdefault(model, set())

    def unfollow(self, model: str, version: int) -> None:
        self._read_counters((model, version))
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
        first, count = self._events.get(key := (kind, model, version, detail), (time.time(), 0))
        self._events[key] = first, count + 1

    async def run(self) -> None:
        while True:
            await self.flush()
            with suppress(Error, sqlite3.OperationalError):  # A full disk, which `flush` reports.
                await self.store.tidy()
            await asyncio.sleep(min(self._start + self.step - time.time(), self.step))

    async def flush(self) -> None:
        """Store what has happened since the last time. A step may take several rows."""
        async with self._flushing:
            start = self._this_step()
            await asyncio.gather(*map(self._collect, self._engines))
            for version in self._rows:
                self._read_counters(version)
            self._write()
            self._start = start

    def engine_died(self, engine: Engine, how: str) -> None:
        self.note("restart", detail=f"the {engine.device} engine {how}")

    def engine_said(self, engine: Engine, notice: Notice) -> None:
        if isinstance(notice, Summary):
            for model, version, detail in notice.versions:
                self._unwritten[model, version].details.append(detail)
                self._called[engine.device].add((model, version))
        elif isinstance(notice, StateChanged):
            name, version, reason = notice.name, notice.version, notice.reason
            if notice.state == "warm" and not reason:
                self.note("load", name, version)
            elif reason in ("unloaded", "removed"):
                self.note("unload", name, version, "" if reason == "unloaded" else reason)
            elif notice.state == "cold" and reason != "replaced":  # A swap is noted as a swap.
                self.note("eviction", name, version, reason)

    async def _collect(self, engine: Engine) -> None:
        device = engine.device
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await engine.ask_if_up(Summarize())
                called = self._called.pop(device, set())
                # A reading that hangs, as on a lost GPU, must not take a thread in every step.
                if engine.pid and (device not in self._metering or self._metering[device].done()):
                    self._metering[device] = reading = asyncio.get_running_loop().run_in_executor(
                        None, self._read_machine, engine, engine.pid, bool(called)
                    )
                    detail = Detail(readings=await asyncio.shield(reading))
                    for version in called:
                        self._unwritten[version].details.append(detail)

    def _read_machine(self, engine: Engine, pid: int, has_calls: bool) -> Readings:
        if (meter := self._meters.get(engine.device)) and meter.pid == pid:
            return meter.read(has_calls=has_calls)
        self._meters[engine.device] = Meter(pid, gpu.uuid if (gpu := engine.hello.gpu) else "")
        return Readings()

    def _read_counters(self, version: _Version) -> None:
        row, before = self._rows[version]
        if (counts := row.read()).calls == before.counts.calls:
            return
        now, unwritten = _Snapshot(counts, Counter(row.latency_buckets())), self._unwritten[version]
        self._rows[version] = row, now
        unwritten.calls += counts.calls - before.counts.calls
        unwritten.errors += counts.errors - before.counts.errors
        unwritten.latencies += now.histogram - before.histogram

    def _write(self) -> None:
        steps = [
            Step(
                *(self._start, self.step, *version, each.calls, each.errors),
                msgpack.encode(dict(each.latencies)),
                Detail.merged(each.details).encode() if each.details else b"",
            )
            for version, each in self._unwritten.items()
        ]
        events = [Event(first, *key, count) for key, (first, count) in self._events.items()]
        self._unwritten.clear()
        self._events.clear()
        try:
            self.store.add(steps, events)
            self._is_failing &= not (steps or events)
        except (Error, sqlite3.OperationalError) as error:
            if not self._is_failing:
                log.warning("cannot write the history", reason=str(error))
            self._is_failing = True

    def _this_step(self) -> float:
        return (time.time() + _EARLY_SECONDS) // self.step * self.step
