"""What the engine is told about each name, and what it has said in return."""

import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

import structlog

from inferd.errors import EngineCrashed
from inferd.types import Model, ModelState, ModelVersion
from inferd_daemon.history.journal import Journal
from inferd_daemon.ipc.artifacts import Artifact
from inferd_daemon.ipc.commands import Note, Notice, Ping, Route, StateChanged, Target
from inferd_daemon.ipc.counters import Counters
from inferd_daemon.ipc.records import ModelEvent
from inferd_daemon.models.cache import DiskCache
from inferd_daemon.models.registry import Registration
from inferd_daemon.supervisor.engine import Engine, Observer

log = structlog.get_logger()


class _Slot:
    """One version."""

    def __init__(self, row: int) -> None:
        self.row = row
        self.artifact: Artifact | None = None
        self.state: ModelState = "cold"
        self.cache_hit = False


class _Name:
    def __init__(self, registration: Registration) -> None:
        self.registration = registration
        self.slots: dict[int, _Slot] = {}
        self.past_calls = self.past_errors = 0
        """To versions that are gone."""


class Routes(Observer):
    def __init__(
        self, engine: Engine, counters: Counters, cache: DiskCache, journal: Journal
    ) -> None:
        self._engine, self._counters, self._cache = engine, counters, cache
        self._journal = journal
        self._names: dict[str, _Name] = {}
        self.memory_used = 0
        self.lost: list[tuple[str, int]] = []
        """The versions that were warm when the engine died, and are not yet again."""
        engine.observers.append(self)

    @property
    def runtime_version(self) -> str:
        return self._engine.hello.runtime_version

    def publish(self, registration: Registration) -> None:
        """Tell the engine of a name's versions. With none, it forgets the name."""
        served = self._names.setdefault(registration.name, _Name(registration))
        numbers = [version.number for version in registration.versions]
        for number in served.slots.keys() - numbers:
            counts = self._counters.row(row := served.slots.pop(number).row).read()
            served.past_calls += counts.calls
            served.past_errors += counts.errors
            self._journal.unfollow(registration.name, number)
            self._counters.free(row)
        for number in numbers - served.slots.keys():
            served.slots[number] = _Slot(row := self._counters.allocate())
            self._journal.follow(registration.name, number, self._counters.row(row))
        if served.registration.current not in (0, registration.current) and numbers:
            self._announce_swap(served.registration.current, registration)
        served.registration = registration
        self._send(served)
        if not numbers:
            del self._names[registration.name]

    def supply(self, name: str, number: int, artifact: Artifact, *, cache_hit: bool) -> None:
        if slot := self._slot(name, number):
            slot.artifact, slot.cache_hit = artifact, cache_hit
            self._send(self._names[name])

    async def settle(self) -> None:
        """Wait until the engine acts on all that was published. Lanes do not wait behind it."""
        if self._engine.pid:
            with suppress(EngineCrashed):  # Its successor is told everything before it serves.
                await self._engine.ask(Ping())

    def artifact(self, name: str, number: int) -> Artifact | None:
        slot = self._slot(name, number)
        return slot.artifact if slot else None

    def warm_names(self) -> set[str]:
        return {name for name, _, slot in self._slots() if slot.state == "warm"}

    def warm_keys(self) -> set[str]:
        slots = (slot for _, _, slot in self._slots() if slot.state != "cold")
        return {slot.artifact.key for slot in slots if slot.artifact}

    def describe(self, registration: Registration, number: int) -> Model:
        served, version = self._names[registration.name], registration.version(number)
        slot = served.slots[version.number]
        description = slot.artifact.description if slot.artifact else version.description
        counts = [self._counters.row(each.row).read() for each in served.slots.values()]
        last_use_ns = max(count.last_use_ns for count in counts)
        last_use = time.time() - (time.monotonic_ns() - last_use_ns) / 1e9
        return Model(
            name=registration.name,
            version=version.number,
            state=slot.state,
            device=self._engine.device,
            inputs=description.inputs,
            outputs=description.outputs,
            cache_hit=slot.cache_hit,
            source=version.source,
            digest=version.digest,
            size=sum(file.size for file in version.files),
            memory=description.memory,
            hits=served.past_calls + sum(count.calls for count in counts),
            errors=served.past_errors + sum(count.errors for count in counts),
            last_use_time=datetime.fromtimestamp(last_use, UTC) if last_use_ns else None,
            pinned=registration.pinned,
            keep_alive=registration.keep_alive,
            options=version.options,
            uncompiled_reason=description.uncompiled_reason,
            versions=tuple(
                ModelVersion(each.number, each.digest, each.source, each.create_time)
                for each in registration.versions
            ),
        )

    def engine_started(self, engine: Engine) -> None:
        for served in self._names.values():
            self._send(served)

    def engine_died(self, engine: Engine, how: str) -> None:
        self.memory_used = 0
        for name, number, slot in self._slots():
            if slot.state == "warm":
                self.lost.append((name, number))
            slot.state = "cold"

    def engine_said(self, engine: Engine, notice: Notice) -> None:
        if not isinstance(notice, StateChanged):
            return
        self.memory_used = notice.memory_used
        if notice.state == "cold":
            log.info(
                "model unloaded", model=notice.name, version=notice.version, reason=notice.reason
            )
        if slot := self._slot(notice.name, notice.version):
            slot.state = notice.state
            if slot.artifact and notice.state != "loading":
                self._cache.touch(slot.artifact.key)

    def _announce_swap(self, old: int, registration: Registration) -> None:
        name, new, now = registration.name, registration.current, time.monotonic_ns()
        detail = f"from version {old}"
        self._journal.note("swap", name, new, detail)
        swap = ModelEvent(
            kind="swap", model=name, version=new, start_ns=now, end_ns=now, detail=detail
        )
        self._engine.tell(Note(swap))

    def _send(self, served: _Name) -> None:
        targets = {number: Target(slot.row, slot.artifact) for number, slot in served.slots.items()}
        entry = served.registration
        self._engine.tell(Route(entry.name, entry.current, targets, entry.pinned, entry.keep_alive))

    def _slot(self, name: str, number: int) -> _Slot | None:
        return self._names[name].slots.get(number) if name in self._names else None

    def _slots(self) -> Iterator[tuple[str, int, _Slot]]:
        for name, served in self._names.items():
            for number, slot in served.slots.items():
                yield name, number, slot
