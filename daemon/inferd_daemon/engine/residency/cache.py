"""The warm cache: which models are in memory, within a budget.

A version is cold, loading or warm. A warm one may be draining: it takes no new calls, and goes cold
when its last call ends. Whoever first needs a cold version loads it, on their own thread. A version
that a session uses cannot begin to drain until that session ends.

Every call takes the cache's lock, so nothing slow is done under it: a model is loaded and freed
outside it.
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
from inferd_daemon.ipc.commands import CANDIDATE, ProofWanted, Route, StateChanged
from inferd_daemon.ipc.counters import Counters, Row, tag_of
from inferd_daemon.runtime.runner import Runner


class Absent(Exception):
    """There is no usable artifact under that name and version. The daemon can make one."""


class Resident:
    """One version of one model."""

    def __init__(self, name: str, version: int, artifact: Artifact, row: Row) -> None:
        self.name, self.version, self.artifact, self.row = name, version, artifact, row
        self.tag, self.size = tag_of(name, version, artifact), artifact.description.memory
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
        self.warm_since_ns = self.last_use_ns = 0
        self.evictions = 0

    @property
    def state(self) -> ModelState:
        return "warm" if self.runner else "loading" if self.loading else "cold"

    def cancel_pending_drain(self) -> None:
        """The version is wanted again, so it stays warm after its sessions end."""
        if not self.is_damaged:
            self.pending_drain = ""


class _Loader(Protocol):
    def load(self, resident: Resident, warm_up: bool) -> Runner: ...

    def load_single_threaded(self, runner: Runner) -> bool: ...

    def unload(self, runner: Runner, reason: str) -> None: ...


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
        """By name and version. Version 0 is the current one, and there may be a `CANDIDATE`."""
        self._in_memory: set[Resident] = set()
        """The versions that count against the budget: warm, or loading with room granted."""
        self._waiting_for_room: deque[Resident] = deque()
        """Room is granted in order of arrival, so that no load starves."""
        self._reserved = 0
        """The bytes reserved for a compiler that works on the same device."""
        self._evicted: deque[tuple[Runner, str]] = deque()
        """The models that have yet to be freed, each with the reason."""
        self._freeing = threading.Lock()

    def route(self, route: Route) -> None:
        name = route.name
        with self._lock:
            before = self._residents.pop(name, {})
            self._routes.pop(name, None)
            after = {}
            for version, target in route.versions.items():
                after[version] = _resident_for(name, version, target.artifact, before)
                after[version].row = self._counters.row(target.row)
            if new := route.candidate:
                after[CANDIDATE] = _resident_for(name, new.version, new.artifact, before | after)
            if route.current in after:
                after[0] = after[route.current]
                if after[0] is not before.get(0):
                    after[0].cancel_pending_drain()
            if after:
                self._routes[name], self._residents[name] = route, after
            tried = before.get(CANDIDATE)
            for resident in set(before.values()) - set(after.values()):
                if resident.sessions or resident.version not in after:
                    resident.row = Row.scratch()  # Its row may be given to another version.
                self._drain(
                    resident, "replaced" if route.current or resident is tried else "removed"
                )
            if tried and tried.runner and tried is after.get(tried.version):
                self._report(tried, "warm", "it is served")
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

    def release(self, resident: Resident, arrival_ns: int = 0, failed: bool = False) -> int:
        """Undo an `acquire`, and give the time. With `arrival_ns`, count a call that came then."""
        now = time.monotonic_ns()
        with self._lock:
            resident.users -= 1
            resident.last_use_ns = now
            if arrival_ns:
                resident.row.count(arrival_ns, now, failed)
            if resident.draining and not resident.users:
                self._evict(resident)
        return now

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
            if runner.policy.wants_single_threaded and self._grow(resident, runner):
                is_open = False
                try:
                    is_open = self._loader.load_single_threaded(runner)
                finally:
                    if not is_open:
                        self._undo_growth(resident, runner)

    def exchange_proofs(self) -> Iterator[ProofWanted]:
        """Tell each warm version which shapes are proved, and give those that it wants."""
        for resident, runner in self._warm():
            runner.shapes.proved = frozenset(resident.artifact.description.proved_shapes)
            for shapes in runner.shapes.take_wanted():
                yield ProofWanted(resident.name, resident.version, shapes)

    def is_empty(self) -> bool:
        with self._lock:
            return not (self._in_memory or self._waiting_for_room)

    def warm_runners(self) -> list[Runner]:
        return [runner for _, runner in self._warm()]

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
            resident.warm_since_ns = resident.last_use_ns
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

    def _undo_growth(self, resident: Resident, runner: Runner) -> None:
        with self._lock:
            if resident.runner is runner:
                resident.size = resident.artifact.description.memory
                self._report(resident, "warm", "its second session did not open")
                self._changed.notify_all()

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
        """A pinned version gives way only to the candidate that is about to replace it."""
        successor = self._residents.get(resident.name, {}).get(CANDIDATE)
        return self._is_pinned(resident) and newcomer is not successor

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
            self._evicted.append((resident.runner, resident.draining))
        self._forget(resident, resident.draining)

    def _forget(self, resident: Resident, reason: str) -> None:
        resident.runner, resident.is_damaged = None, False
        resident.draining = resident.pending_drain = ""
        resident.size = resident.artifact.description.memory
        resident.evictions += 1
        self._in_memory.discard(resident)
        self._report(resident, "cold", reason)
        self._changed.notify_all()

    def _give_back(self) -> None:
        """Free the evicted models, or wait for the thread that is freeing them."""
        with self._freeing:
            if self._evicted:
                while self._evicted:
                    self._loader.unload(*self._evicted.popleft())
                memory.give_back()

    def _used(self) -> int:
        return sum(resident.size for resident in self._in_memory)

    def _report(self, resident: Resident, state: ModelState, reason: str = "") -> None:
        name, version = resident.name, resident.version
        serving = self._residents.get(name, {}).get(version)
        served = state if serving is resident else serving.state if serving else "cold"
        self._notify(StateChanged(name, version, resident.tag, state, reason, served, self._used()))


def _resident_for(name: str, version: int, new: Artifact, known: dict[int, Resident]) -> Resident:
    """The version's resident or the candidate, if either has this artifact, or else a new one."""
    for resident in filter(None, (known.get(version), known.get(CANDIDATE))):
        old = resident.artifact
        is_same = (old.key, old.path, old.seals) == (new.key, new.path, new.seals)
        if is_same and resident.version == version:
            resident.artifact = new  # It may have new proofs.
            return resident
    return Resident(name, version, new, Row.scratch())
