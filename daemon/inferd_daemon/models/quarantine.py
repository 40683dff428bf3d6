"""Counting an engine's crashes against the model that caused them, so that others can be served.

An engine notes each run and load in shared memory, where the daemon reads them after a crash. Work
that was alone is to blame. If there was more, each is a suspect, and runs alone for a while.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable

from inferd.errors import Error, LoadFailed
from inferd_daemon.ipc.artifacts import Artifact
from inferd_daemon.ipc.commands import Isolate, Notice, StateChanged, Stuck
from inferd_daemon.ipc.counters import Counters, Work
from inferd_daemon.logs import log
from inferd_daemon.models.routes import Routes
from inferd_daemon.supervisor.engine import Engine, Observer

_WINDOW_SECONDS = 600
_ISOLATION_SECONDS = 300
_CRASHES_BEFORE_ISOLATION = {Work.CALL: 3}
"""A call is usually sent again, alone, so other calls to its model need not be isolated at once."""


class Quarantine(Observer):
    set_aside: Callable[[str, int, str], Awaitable[None]]
    """Takes a version out of service, for a reason."""

    def __init__(
        self, routes: Routes, counters: Counters, limit: int, group: asyncio.TaskGroup
    ) -> None:
        self._routes, self._counters, self.limit, self._group = routes, counters, limit, group
        self._crash_times: dict[tuple[int | str, Work], list[float]] = {}
        """By tag. A temporary model's are by artifact, since it may come back under any name."""
        self._suspects: dict[Engine, Counter[tuple[int, Work]]] = defaultdict(Counter)
        """How many crashes each was under way in, since the last that had a culprit."""
        self._suspected_until: dict[Engine, float] = {}
        self._stuck: dict[Engine, int] = {}
        self._refused: dict[str, float] = {}
        """By artifact: until when a model that kept killing the engine is not tried again."""
        self._fatal_warm_ups: set[str] = set()
        self.last_fatal_load: dict[Engine, int] = {}
        """The tag of the load that alone caused an engine's last death, if one did."""

    def check_candidate(self, name: str, artifact: Artifact) -> None:
        if (left := self._refused.get(artifact.key, 0) - time.monotonic()) > 0:
            raise LoadFailed(
                f"the files of model {name!r} have killed the engine {self.limit} "
                f"times, so they are refused for {left / 60:.0f} more minutes"
            )

    def may_warm_up(self, artifact: Artifact) -> bool:
        """Made-up inputs that kill the engine are not the model's fault, but are not used again."""
        return artifact.digest not in self._fatal_warm_ups

    def forget_removed(self) -> None:
        """Drop the calls' crashes of versions that are gone. A load's are its files', and stay."""
        self._crash_times = {
            (tag, work): times
            for (tag, work), times in self._crash_times.items()
            if work == Work.LOAD or isinstance(tag, str) or self._routes.find(tag)
        }

    def engine_said(self, engine: Engine, notice: Notice) -> None:
        if isinstance(notice, Stuck):
            self._stuck[engine] = notice.tag
        elif isinstance(notice, StateChanged) and notice.state == "warm" and not notice.reason:
            # So something else had killed the engine as it loaded.
            self._crash_times.pop((notice.tag, Work.LOAD), None)
            self._suspects[engine].pop((notice.tag, Work.LOAD), None)

    def engine_died(self, engine: Engine, how: str) -> None:
        under_way = self._counters.work(engine.settings.device_row).take()
        engine.died_at_work = bool(under_way)
        self.last_fatal_load.pop(engine, None)
        if (stuck := self._stuck.pop(engine, None)) is not None:
            self.blame(stuck, Work.SUSPECT_CALL)
        elif not engine.was_killed:
            self._investigate(engine, under_way)

    def engine_started(self, engine: Engine) -> None:
        if (seconds := self._suspected_until.get(engine, 0) - time.monotonic()) > 0:
            suspects = (
                tag + work
                for (tag, work), crashes in self._suspects[engine].items()
                if crashes >= _CRASHES_BEFORE_ISOLATION.get(work, 1)
            )
            engine.tell(Isolate(frozenset(suspects), seconds))

    def blame(self, tag: int, work: Work, *, is_sure: bool = True) -> None:
        """Count a crash. One that may have had another cause sets nothing aside by itself."""
        now, found = time.monotonic(), self._routes.find(tag)
        is_temporary = found and work != Work.LOAD and self._routes.is_temporary(found.name)
        culprit = found.artifact.key if found and is_temporary else tag
        key = culprit, Work.SUSPECT_CALL if work == Work.STEP else work  # These two share a count.
        recent = (
            (each, [then for then in times if then > now - _WINDOW_SECONDS])
            for each, times in self._crash_times.items()
        )
        self._crash_times = {each: times for each, times in recent if times}
        (times := self._crash_times.setdefault(key, [])).append(now)
        # A call that is sent again counts as a suspect. This bound is for those that never are.
        limit = 2 * self.limit if work == Work.CALL else self.limit
        if not (is_sure and len(times) >= limit > 0 and found):
            return
        for each in Work:
            self._crash_times.pop((culprit, each), None)
        if found.is_served:
            what = "loads of it" if work == Work.LOAD else "calls to it"
            reason = f"{self.limit} {what} killed the engine within ten minutes"
            self._group.create_task(self._set_aside(found.name, found.number, reason))
        if is_temporary or not found.is_served:
            self._refused = {key: until for key, until in self._refused.items() if until > now}
            self._refused[found.artifact.key] = now + _WINDOW_SECONDS

    def _investigate(self, engine: Engine, under_way: list[tuple[int, Work]]) -> None:
        now, suspects = time.monotonic(), self._suspects[engine]
        is_sure = len({tag + work for tag, work in under_way}) == 1
        if now > self._suspected_until.get(engine, 0):
            suspects.clear()
        if is_sure:
            for other in suspects.keys() - under_way:
                del suspects[other]
        self._suspected_until[engine] = now + _ISOLATION_SECONDS
        for tag, work in set(under_way):
            if work == Work.WARM_UP:
                if found := self._routes.find(tag):
                    self._fatal_warm_ups.add(found.artifact.digest)
                continue
            suspects[tag, work] += 1
            if is_sure or work == Work.LOAD:  # A load's count ends when it succeeds.
                self.blame(tag, work, is_sure=is_sure)
            if is_sure and work == Work.LOAD:
                self.last_fatal_load[engine] = tag

    async def _set_aside(self, name: str, number: int, reason: str) -> None:
        try:
            await self.set_aside(name, number, reason)
            log.error("model set aside", model=name, version=number, reason=reason)
        except Error as error:  # It has been removed, or the disk is too full to record it.
            log.warning("cannot set a model aside", model=name, reason=str(error))
