"""Quarantining a version that keeps killing its engine, so that other models can be served."""

import asyncio
import time
from collections import defaultdict

from inferd.errors import Error
from inferd_daemon.ipc.commands import LoadBegan, Notice, StateChanged, Stuck
from inferd_daemon.logs import log
from inferd_daemon.models.catalog import Catalog
from inferd_daemon.supervisor.engine import Engine, Observer

_WINDOW_SECONDS = 600
_CALLS, _LOADS = "calls to it", "loads of it"


class Quarantine(Observer):
    def __init__(self, catalog: Catalog, limit: int, group: asyncio.TaskGroup) -> None:
        self._catalog, self.limit, self._group = catalog, limit, group
        self._crash_times: dict[tuple[str, int, str], list[float]] = {}
        self._loading: dict[Engine, set[tuple[str, int]]] = defaultdict(set)
        catalog.on_remove.append(self._forget)

    def blame_call(self, name: str, number: int) -> None:
        self._count_crash(name, number, _CALLS)

    def engine_said(self, engine: Engine, notice: Notice) -> None:
        if isinstance(notice, Stuck):
            self.blame_call(notice.name, notice.version)
        elif isinstance(notice, LoadBegan):
            self._loading[engine].add((notice.name, notice.version))
        elif isinstance(notice, StateChanged) and notice.state != "loading":
            self._loading[engine].discard((notice.name, notice.version))
            if notice.state == "warm":  # So something else had killed the engine as it loaded.
                self._crash_times.pop((notice.name, notice.version, _LOADS), None)

    def engine_died(self, engine: Engine, how: str) -> None:
        for name, number in self._loading.pop(engine, ()):
            self._count_crash(name, number, _LOADS)

    def _forget(self, name: str) -> None:
        self._crash_times = {
            key: times for key, times in self._crash_times.items() if key[0] != name
        }

    def _count_crash(self, name: str, number: int, what: str) -> None:
        now, key = time.monotonic(), (name, number, what)
        recent = {
            k: [t for t in v if t > now - _WINDOW_SECONDS] for k, v in self._crash_times.items()
        }
        self._crash_times = {k: times for k, times in recent.items() if times}
        self._crash_times.setdefault(key, []).append(now)
        if len(self._crash_times[key]) >= self.limit > 0:
            del self._crash_times[key]
            reason = f"{self.limit} {what} killed the engine within ten minutes"
            self._group.create_task(self._quarantine(name, number, reason))

    async def _quarantine(self, name: str, number: int, reason: str) -> None:
        try:
            await self._catalog.quarantine(name, number, reason)
            log.error("model set aside", model=name, version=number, reason=reason)
        except Error as error:  # Such as a version whose first load was what failed.
            log.warning("cannot set a model aside", model=name, reason=str(error))
