"""The warm cache: which models are in memory, within a budget.

A version is cold, loading or warm. A warm one may be draining: it takes no new calls, and goes cold
when its last call ends. Whoever first needs a cold version loads it, on their own thread. A version
that a session uses cannot begin to drain until that session ends.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Protocol

from inferd.errors import Error, Overloaded, ResourceExhausted
from inferd.types import ModelState
from inferd.units import format_size
from inferd_daemon import memory
from inferd_daemon.ipc.artifacts import Artifact
from inferd_daemon.ipc.channel import explain
from inferd_daemon.ipc.commands import ProofWanted, Route, StateChanged
from inferd_daemon.ipc.counters import Counters, Row
from inferd_daemon.runtime.runner import Runner


class Absent(Exception):
    """There is no usable artifact under that name and version. The daemon can make one."""


class Resident:
    """One version of one model."""

    def __init__(self, name: str, version: int, artifact: Artifact, row: Row) -> None:
        self.name, self.version, self.artifact, self.row = name, version, artifact, row
        self.size = artifact.description.memory
        self.runner: Runner | None = None
        self.loading = False
        self.failure: Exception | None = None
        """Why the last load failed, for those who waited for it."""
        self.draining = ""
        """Why the version is draining, or empty if it is not."""
        self.users = 0
        self.sessions = 0
        """How many of its users are sessions."""
        self.pending_drain = ""
        """Why the version will drain when its last session ends, or empty if it will not."""
        self.is_damaged = False
        self.last_use_ns = 0
        self.evictions = 0

    def cancel_pending_drain(self) -> None:
        """The version is wanted again, so it stays warm after its sessions end."""
        if not self.is_damaged:
            self.pending_drain = ""


class _Loader(Protocol):
    def load(self, resident: Resident, warm_up: bool) -> Runner: ...

    def unloaded(self, runner: Runner, reason: str) -> None: ...


class WarmCache:
    def __init__(
        self,
        budget: int,
        keep_alive: float,
        counters: Counters,
        loader: _Loader,
        notify: Callable[[StateChanged], None],
    ) -> None:
        self._budget, self._keep_alive = budget, keep_alive
        self._counters, self._loader, self._notify = counters, loader, notify
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._routes: dict[str, Route] = {}
        self._residents: dict[str, dict[int, Resident]] = {}
        """By name and version. Version 0 stands for the current one."""
        self._in_memory: set[Resident] = set()
        """The versions that count against the budget: warm, or loading with room granted."""
        self._waiting_for_room: deque[Resident] = deque()
        """Room is granted in order of arrival, so that no load starves."""
        self._reserved = 0
        """The bytes reserved for a compiler that works on the same device."""
        self._freed = False

    def route(self, route: Route) -> None:
        with self._lock:
            before = self._residents.pop(route.name, {})
            self._routes.pop(route.name, None)
            after = {}
            for version, target in route.versions.items():
                old = before.get(version)
                if old and _is_same(old.artifact, target.artifact):
                    after[version], old.artifact = old, target.artifact  # It may have new proofs.
                else:
                    row = self._counters.row(target.row)
                    after[version] = Resident(route.name, version, target.artifact, row)
            if route.current in after:
                after[0] = after[route.current]
                if after[0] is not before.get(0):
                    after[0].cancel_pending_drain()
            if route.versions:
                self._routes[route.name], self._residents[route.name] = route, after
            for resident in set(before.values()) - set(after.values()):
                if resident.sessions or resident.version not in after:
                    resident.row = Row.scratch()  # Its row may be given to another version.
                self._drain(resident, "replaced" if route.current else "removed")
            self._changed.notify_all()

    def acquire(
        self, name: str, version: int, *, warm_up: bool = False, for_session: bool = False
    ) -> Resident:
        """Return a version, loaded if need be. It stays warm until the matching `release`.

        With `for_session`, release it by `release_from_session`.
        """
        with self._lock:
            while True:
                try:
                    resident = self._residents[name][version]
                except KeyError:
                    raise Absent from None
                if resident.is_damaged:
                    raise Absent
                if not resident.draining:
                    break
                self._changed.wait()
            resident.users += 1
            resident.sessions += for_session
            if warm_up:  # Only a load asks for a warm-up.
                resident.cancel_pending_drain()
            if resident.runner:
                return resident
            if not resident.loading:
                self._load(resident, warm_up)
            while resident.loading:
                self._changed.wait()
            if resident.runner:
                return resident
            assert resident.failure
            resident.users -= 1
            resident.sessions -= for_session
            raise resident.failure

    def acquire_again(self, resident: Resident) -> Resident:
        """Acquire a session's version for one call, though its name may mean another by now."""
        with self._lock:
            resident.users += 1
        return resident

    def release_from_session(self, resident: Resident) -> None:
        with self._lock:
            resident.sessions -= 1
            if resident.pending_drain:
                self._drain(resident, resident.pending_drain)
        self.release(resident)

    def release(self, resident: Resident, arrival_ns: int = 0, failed: bool = False) -> None:
        """Undo an `acquire`. With `arrival_ns`, also count the call that arrived then."""
        now = time.monotonic_ns()
        with self._lock:
            resident.users -= 1
            resident.last_use_ns = now
            if arrival_ns:
                resident.row.count(arrival_ns, now, failed)
            if resident.draining and not resident.users:
                self._evict(resident)

    def unload(self, name: str, keep_current: bool) -> None:
        """Free a name's versions, and wait until their calls are over, but not their sessions."""
        with self._lock:
            stays = self._residents.get(name, {}).get(0) if keep_current else None
            leaving = {r: r.evictions for r in self._in_memory if r.name == name and r is not stays}
            for resident in leaving:
                self._drain(resident, "replaced" if keep_current else "unloaded")
            self._changed.wait_for(
                lambda: all(r.evictions > n or r.sessions for r, n in leaving.items())
            )
        self._give_back()

    def reserve(self, size: int) -> None:
        """Reserve room for a compiler, as far as evicting idle models can make it."""
        with self._lock:
            self._reserved = 0
            for resident in self._idle():
                if self._used() + size > self._budget:
                    self._drain(resident, "to make room for the compiler")
            self._reserved = min(size, self._budget - self._used())
            self._changed.notify_all()
        self._give_back()

    def reconfigure(self, budget: int, keep_alive: float) -> None:
        """Idle models make way for a smaller budget now, and busy ones at the next load."""
        with self._lock:
            self._budget, self._keep_alive = budget, keep_alive
            for resident in self._idle():
                if self._used() > budget:
                    self._drain(resident, "the memory budget was lowered")
            self._changed.notify_all()
        self._give_back()

    def evict_idle(self) -> bool:
        """Evict all idle models, when the device is out of memory. Return whether any went."""
        with self._lock:
            for resident in (idle := self._idle()):
                self._drain(resident, "the device ran out of memory")
        self._give_back()
        return bool(idle)

    def open_single_threaded_copies(self) -> None:
        """Open the single-threaded copies that are wanted, where the budget has room to spare."""
        for resident, runner in self._warm():
            if (
                runner.policy.wants_single_threaded
                and not runner.single_threaded
                and self._grow(resident, runner)
            ):
                runner.open_single_threaded()

    def exchange_proofs(self) -> Iterator[ProofWanted]:
        """Tell each warm version which shapes are proved, and give those that it wants."""
        for resident, runner in self._warm():
            runner.shapes.proved = frozenset(resident.artifact.description.proved_shapes)
            for shapes in runner.shapes.take_wanted():
                yield ProofWanted(resident.name, resident.version, shapes)

    def is_empty(self) -> bool:
        with self._lock:
            return not (self._in_memory or self._waiting_for_room)

    def last_used_between(self, start_ns: int, end_ns: int) -> list[Runner]:
        with self._lock:
            idle = (each for each in self._in_memory if not each.users)
            return [r.runner for r in idle if r.runner and start_ns < r.last_use_ns <= end_ns]

    def evict_damaged(self, resident: Resident) -> None:
        """Evict a version whose weights were damaged under it."""
        with self._lock:
            resident.is_damaged = True
            self._drain(resident, "its files changed")

    def tidy(self) -> None:
        """Evict what has been idle too long."""
        with self._lock:
            for resident in list(self._in_memory):
                if resident.runner and not resident.users and self._has_expired(resident):
                    self._drain(resident, "idle")
        self._give_back()

    def _warm(self) -> list[tuple[Resident, Runner]]:
        with self._lock:
            return [(each, each.runner) for each in self._in_memory if each.runner]

    def _load(self, resident: Resident, warm_up: bool) -> None:
        """The caller holds the lock, which is released while the model loads."""
        resident.loading = True
        try:
            self._make_room(resident)
            self._report(resident, "loading")
            self._lock.release()
            try:
                self._give_back()
                runner = self._loader.load(resident, warm_up)
            finally:
                self._lock.acquire()
            resident.runner, resident.last_use_ns = runner, time.monotonic_ns()
            self._report(resident, "warm")
        except Exception as error:
            resident.failure = error if isinstance(error, Absent | Error) else explain(error)
            self._forget(resident, "its load failed")
        finally:
            resident.loading = False
            self._changed.notify_all()

    def _grow(self, resident: Resident, runner: Runner) -> bool:
        description = resident.artifact.description
        with self._lock:
            fits = self._used() + self._reserved + description.session_memory <= self._budget
            if fits := fits and resident.runner is runner and resident.size == description.memory:
                resident.size += description.session_memory
                self._report(resident, "warm", "it opened a second session")
            return fits

    def _make_room(self, resident: Resident) -> None:
        self._waiting_for_room.append(resident)
        try:
            self._changed.wait_for(lambda: self._waiting_for_room[0] is resident)
            while (excess := self._used() + self._reserved + resident.size - self._budget) > 0:
                self._check_fit(resident)
                leaving = sum(other.size for other in self._in_memory if other.draining)
                victim = next(self._victims(resident), None) if leaving < excess else None
                if victim:
                    self._drain(victim, f"to make room for {resident.name}")
                else:
                    self._changed.wait()
            self._in_memory.add(resident)
        finally:
            self._waiting_for_room.remove(resident)
            self._changed.notify_all()

    def _victims(self, newcomer: Resident) -> Iterator[Resident]:
        """Idle models before busy ones, and of each the least recently used first."""
        warm = (other for other in self._in_memory if other.runner and not other.draining)
        for other in sorted(warm, key=lambda other: (other.users > 0, other.last_use_ns)):
            if not (other.sessions or self._outranks(other, newcomer)):
                yield other

    def _idle(self) -> list[Resident]:
        """The versions that could be evicted at once, least recently used first."""
        idle = (each for each in self._in_memory if each.runner and not each.users)
        return sorted(
            (each for each in idle if not self._is_pinned(each)), key=lambda each: each.last_use_ns
        )

    def _check_fit(self, resident: Resident) -> None:
        pinned = sum(other.size for other in self._in_memory if self._outranks(other, resident))
        if resident.size + pinned > self._budget:
            taken = f", of which pinned models take {format_size(pinned)}" if pinned else ""
            raise ResourceExhausted(
                f"model {resident.name!r} needs {format_size(resident.size)}, but the memory "
                f"budget is {format_size(self._budget)}{taken}; raise memory_budget"
            )
        in_sessions = (each for each in self._in_memory if each.sessions)
        taken_up = sum(other.size for other in in_sessions if not self._outranks(other, resident))
        # Waiting could last for ever: the session may be the one that asks.
        if resident.size + pinned + taken_up > self._budget:
            raise Overloaded(
                f"model {resident.name!r} needs {format_size(resident.size)}, but sessions hold "
                f"{format_size(taken_up)} of the memory budget of {format_size(self._budget)}; "
                "try again later, or raise memory_budget"
            )

    def _outranks(self, resident: Resident, newcomer: Resident) -> bool:
        """A pinned version gives way only to a newer one that is about to replace it."""
        successor = resident.name == newcomer.name and resident.version < newcomer.version
        return self._is_pinned(resident) and not successor

    def _is_pinned(self, resident: Resident) -> bool:
        route = self._routes.get(resident.name)
        return bool(route and route.pinned and self._residents[route.name].get(0) is resident)

    def _has_expired(self, resident: Resident) -> bool:
        route = self._routes.get(resident.name)
        keep_alive = (route and route.keep_alive) or self._keep_alive
        idle = (time.monotonic_ns() - resident.last_use_ns) / 1e9
        return 0 < keep_alive < idle and not self._is_pinned(resident)

    def _drain(self, resident: Resident, reason: str) -> None:
        if resident.sessions:
            resident.pending_drain = reason
        elif (resident.runner or resident.loading) and not resident.draining:
            resident.draining = reason
            if not resident.users:
                self._evict(resident)

    def _evict(self, resident: Resident) -> None:
        if resident.runner:
            self._loader.unloaded(resident.runner, resident.draining)
        self._forget(resident, resident.draining)

    def _forget(self, resident: Resident, reason: str) -> None:
        resident.runner, resident.is_damaged = None, False
        resident.draining = resident.pending_drain = ""
        resident.size = resident.artifact.description.memory
        resident.evictions += 1
        self._in_memory.discard(resident)
        self._freed = True
        self._report(resident, "cold", reason)
        self._changed.notify_all()

    def _give_back(self) -> None:
        if self._freed:
            self._freed = False
            memory.give_back()

    def _used(self) -> int:
        return sum(resident.size for resident in self._in_memory)

    def _report(self, resident: Resident, state: ModelState, reason: str = "") -> None:
        # If its artifact was rebuilt meanwhile, another resident speaks for this version now.
        successor = self._residents.get(resident.name, {}).get(resident.version, resident)
        if successor is not resident and successor in self._in_memory:
            state, reason = "warm" if successor.runner else "loading", ""
        self._notify(StateChanged(resident.name, resident.version, state, reason, self._used()))


def _is_same(old: Artifact, new: Artifact) -> bool:
    return (old.key, old.path, old.seals) == (new.key, new.path, new.seals)
