"""What the engines are told about each name, and what they have said in return."""

import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

from msgspec.structs import replace

from inferd.errors import EngineCrashed
from inferd.types import Model, ModelState, ModelVersion, Tuning, VersionUsage
from inferd_daemon.history.journal import Journal
from inferd_daemon.ipc.artifacts import Artifact, Metadata, RowShapes
from inferd_daemon.ipc.commands import (
    Command,
    Note,
    Notice,
    Ping,
    Route,
    StateChanged,
    Target,
    Unload,
)
from inferd_daemon.ipc.counters import Counters
from inferd_daemon.ipc.records import ModelEvent
from inferd_daemon.logs import log
from inferd_daemon.models.registry import Registration, Version
from inferd_daemon.storage.cache import DiskCache
from inferd_daemon.supervisor.engine import Engine, Observer
from inferd_daemon.supervisor.engines import Engines


class _ServedVersion:
    """One version."""

    def __init__(self, row: int) -> None:
        self.row = row
        self.artifact: Artifact | None = None
        self.engine: Engine | None = None
        self.placement = ""
        self.state: ModelState = "cold"
        self.cache_hit = False
        self.tried_shapes: set[RowShapes] = set()
        """Those for which a proof of batching has been asked, since it got its artifact."""


class _Name:
    def __init__(self, registration: Registration) -> None:
        self.registration = registration
        self.slots: dict[int, _ServedVersion] = {}
        self.past_calls = self.past_errors = 0
        """To versions that are gone."""


class Routes(Observer):
    def __init__(
        self, engines: Engines, counters: Counters, cache: DiskCache, journal: Journal
    ) -> None:
        self._engines, self._counters, self._cache = engines, counters, cache
        self._journal = journal
        self._names: dict[str, _Name] = {}
        self.lost: list[tuple[str, int]] = []
        """The versions that were warm when the engine died, and are not yet again."""
        engines.observers.append(self)

    @property
    def runtime_version(self) -> str:
        return self._engines.first.hello.runtime_version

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
            served.slots[number] = _ServedVersion(row := self._counters.allocate())
            self._journal.follow(registration.name, number, self._counters.row(row))
        if served.registration.current not in (0, registration.current) and numbers:
            self._announce_swap(served.registration.current, registration)
        earlier = {each.number: each for each in served.registration.versions}
        for each in registration.versions:
            if (was := earlier.get(each.number, each)).create_time != each.create_time:
                served.slots[each.number].artifact = None  # A repository's version has changed.
            if each.set_aside and not was.set_aside:
                self._journal.note("quarantine", registration.name, each.number, each.set_aside)
        served.registration = registration
        self._send(served)
        if not numbers:
            del self._names[registration.name]

    def supply(
        self,
        name: str,
        number: int,
        artifact: Artifact,
        engine: Engine,
        placement: str,
        *,
        cache_hit: bool,
    ) -> None:
        if slot := self._slot(name, number):
            if slot.engine is not engine:
                slot.engine, slot.placement, slot.state = engine, placement, "cold"
            if slot.artifact and slot.artifact.key == artifact.key:
                artifact = _with_proofs(artifact, slot.artifact.description.proved_shapes)
            else:
                slot.tried_shapes.clear()
            slot.artifact, slot.cache_hit = artifact, cache_hit
            self._journal.totals["cache_hit" if cache_hit else "cache_miss", name] += 1
            self._send(self._names[name])

    def tried_shapes(self, name: str, number: int) -> set[RowShapes]:
        slot = self._slot(name, number)
        return slot.tried_shapes if slot else set()

    def add_proof(self, name: str, number: int, key: str, shapes: RowShapes) -> None:
        """Let calls of these shapes be batched, unless the version has another artifact by now."""
        if (slot := self._slot(name, number)) and slot.artifact and slot.artifact.key == key:
            proved = slot.artifact.description.proved_shapes
            slot.artifact = _with_proofs(slot.artifact, (*proved, shapes))
            self._send(self._names[name])

    async def settle(self) -> None:
        """Wait until the engines act on all that was published. Lanes do not wait behind it."""
        await self._ask_all(Ping())

    async def unload(self, name: str) -> None:
        await self._ask_all(Unload(name))
        self.lost[:] = [lost for lost in self.lost if lost[0] != name]

    def unload_replaced(self, name: str) -> None:
        for engine in self._engines:
            engine.tell(Unload(name, keep_current=True))

    def home(self, name: str, number: int = 0) -> Engine | None:
        """The engine of a version, by default the current one, once it has been placed."""
        current = self._names[name].registration.current if name in self._names else 0
        slot = self._slot(name, number or current)
        return slot.engine if slot else None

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
        metadata = description.metadata or Metadata()
        counts = [self._counters.row(each.row).read() for each in served.slots.values()]
        last_use_ns = max(count.last_use_ns for count in counts)
        last_use = time.time() - (time.monotonic_ns() - last_use_ns) / 1e9
        return Model(
            name=registration.name,
            version=version.number,
            state=slot.state,
            device=slot.engine.device if slot.engine else version.device,
            placement=slot.placement or version.placement,
            provider=slot.artifact.recipe.provider.name if slot.artifact else version.provider,
            cpu_nodes=description.cpu_nodes,
            batching=description.batching,
            set_aside=version.set_aside,
            tuning=self._tuning(version, slot),
            inputs=description.inputs,
            outputs=description.outputs,
            metadata=metadata.properties,
            producer=metadata.producer,
            graph_name=metadata.graph_name,
            domain=metadata.domain,
            description=metadata.description,
            cache_hit=slot.cache_hit,
            source=version.source,
            digest=version.digest,
            size=sum(file.size for file in version.files),
            memory=description.memory,
            calls=served.past_calls + sum(count.calls for count in counts),
            errors=served.past_errors + sum(count.errors for count in counts),
            last_use_time=datetime.fromtimestamp(last_use, UTC) if last_use_ns else None,
            pinned=registration.pinned,
            keep_alive=registration.keep_alive,
            options=version.options,
            uncompiled_reason=description.uncompiled_reason,
            precompiled=description.precompiled,
            versions=tuple(
                ModelVersion(each.number, each.digest, each.source, each.create_time)
                for each in registration.versions
            ),
        )

    def usage(self) -> Iterator[VersionUsage]:
        for name, number, slot in self._slots():
            registration, row = self._names[name].registration, self._counters.row(slot.row)
            counts, current = row.read(), number == registration.current
            if current or counts.calls or slot.state != "cold":
                warm = slot.artifact if slot.state == "warm" else None
                yield VersionUsage(
                    model=name,
                    version=number,
                    current=current,
                    state=slot.state,
                    device=(slot.engine or registration.version(number)).device,
                    memory=warm.description.memory if warm else 0,
                    calls=counts.calls,
                    errors=counts.errors,
                    **row.spreads(),
                )

    def engine_started(self, engine: Engine) -> None:
        for served in self._names.values():
            engine.tell(_route(served, engine))

    def engine_died(self, engine: Engine, how: str) -> None:
        for name, number, slot in self._slots():
            if slot.engine is engine:
                if slot.state == "warm":
                    self.lost.append((name, number))
                slot.state = "cold"

    def engine_said(self, engine: Engine, notice: Notice) -> None:
        if not isinstance(notice, StateChanged):
            return
        if notice.state == "cold":
            log.info(
                "model unloaded", model=notice.name, version=notice.version, reason=notice.reason
            )
        if (slot := self._slot(notice.name, notice.version)) and slot.engine is engine:
            slot.state = notice.state
            if slot.artifact and notice.state != "loading":
                self._cache.touch(slot.artifact.key)

    def _tuning(self, version: Version, slot: _ServedVersion) -> Tuning | None:
        at_load = (engine for engine in self._engines if engine.device == version.device)
        engine = version.tunings and (slot.engine or next(at_load, None))
        return version.tunings.get(engine.hello.fingerprint) if engine else None

    def _announce_swap(self, old: int, registration: Registration) -> None:
        name, new, now = registration.name, registration.current, time.monotonic_ns()
        detail = f"from version {old}"
        self._journal.note("swap", name, new, detail)
        swap = ModelEvent(
            kind="swap", model=name, version=new, start_ns=now, end_ns=now, detail=detail
        )
        (self.home(name, new) or self._engines.first).tell(Note(swap))

    def _send(self, served: _Name) -> None:
        for engine in self._engines:
            engine.tell(_route(served, engine))

    async def _ask_all(self, command: Command) -> None:
        for engine in self._engines:
            if engine.pid:
                with suppress(EngineCrashed):  # Its successor starts empty, and is told everything.
                    await engine.ask(command)

    def _slot(self, name: str, number: int) -> _ServedVersion | None:
        return self._names[name].slots.get(number) if name in self._names else None

    def _slots(self) -> Iterator[tuple[str, int, _ServedVersion]]:
        for name, served in self._names.items():
            for number, slot in served.slots.items():
                yield name, number, slot


def _with_proofs(artifact: Artifact, shapes: tuple[RowShapes, ...]) -> Artifact:
    return replace(artifact, description=replace(artifact.description, proved_shapes=shapes))


def _route(served: _Name, engine: Engine) -> Route:
    """An engine hears only of its own versions. For the others it sends callers to the daemon."""
    slots, entry = served.slots.items(), served.registration
    targets = {
        n: Target(slot.row, slot.artifact)
        for n, slot in slots
        if slot.artifact and slot.engine is engine and not entry.version(n).set_aside
    }
    return Route(entry.name, entry.current, targets, entry.pinned, entry.keep_alive)
