"""Watching the daemon's folders, sockets and disks, off the path of calls."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from pathlib import Path

from inferd.types import Disk
from inferd_daemon.logs import log
from inferd_daemon.storage import disk
from inferd_daemon.storage.held import HeldPaths
from inferd_daemon.storage.state import State

_PERIOD_SECONDS = 1.0
_WHEN_FULL = {
    "state": "submits are refused, as are loads and traces that do not fit; "
    "free some space, or remove models, traces or jobs",
    "cache": "a model that does not fit there is served uncompiled; "
    "free some space, or run `infer-ctl cache prune`",
}


class StorageMonitor:
    def __init__(self, state: State, cache_dir: Path, sockets: HeldPaths) -> None:
        self._state, self._cache_dir, self._sockets = state, cache_dir, sockets
        self.problems: tuple[str, ...] = ()
        """What is lost, as of the last look. The daemon is not ready while there is any."""
        self.disks: tuple[Disk, ...] = ()
        self.room_returned = asyncio.Event()
        """Set when the state folder's disk stops being full."""

    async def run(self, on_change: Callable[[], Awaitable[None]]) -> None:
        """Look until cancelled, and call `on_change` when the problems are different."""
        while True:
            await asyncio.sleep(_PERIOD_SECONDS)
            before = self.problems
            await self.refresh()
            if self.problems != before:
                await on_change()

    async def refresh(self) -> None:
        problems, disks = await asyncio.to_thread(self._look)
        for problem in set(problems) - set(self.problems):
            log.error("not ready", reason=problem)
        if self.problems and not problems:
            log.info("what was lost is back")
        before = {each.name: each.warning for each in self.disks}
        for each in disks:
            if each.warning and each.warning != before.get(each.name):
                log.warning("a disk is full", disk=each.name, reason=each.warning)
            elif before.get(each.name) and not each.warning:
                log.info("a disk has room again", disk=each.name)
                if each.name == "state":
                    self.room_returned.set()
        self.problems, self.disks = problems, disks

    def _look(self) -> tuple[tuple[str, ...], tuple[Disk, ...]]:
        if not (lost := self._state.held.problem()):
            self._state.mend()
        return tuple(filter(None, [lost, self._sockets.problem()])), tuple(self._disks())

    def _disks(self) -> Iterator[Disk]:
        for name, folder in ("state", self._state.folder), ("cache", self._cache_dir):
            with suppress(OSError):
                room = disk.room(folder)
                how = "is full" if room.has_inodes else "is full (it has no inodes left)"
                warning = f"the disk of {name}_dir {how}, so {_WHEN_FULL[name]}"
                yield Disk(name=name, free=room.free, warning=warning if room.is_full else "")
