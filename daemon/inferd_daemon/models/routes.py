"""What the engines are told about each name, and what they have said in return."""

import asyncio
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from msgspec.structs import replace

from inferd.types import Model, ModelState, ModelVersion, Tuning, VersionUsage
from inferd_daemon.history.journal import Journal
from inferd_daemon.ipc.artifacts import Artifact, Metadata, RowShapes
from inferd_daemon.ipc.commands import (
    Candidate,
    Command,
    Note,
    Notice,
    Ping,
    Route,
    StateChanged,
    Target,
    Unload,
)
from inferd_daemon.ipc.counters import Counters, tag_of
from inferd_daemon.ipc.records import ModelEvent
from inferd_daemon.logs import log
from inferd_daemon.models.registry import Registration, Version
from inferd_daemon.models.text import problem_of
from inferd_daemon.storage.cache import DiskCache
from inferd_daemon.supervisor.engine import Engine, Observer
from inferd_daemon.supervisor.engines import Engines


class Placed(NamedTuple):
    """An artifact, and the engine that is to load it."""

    artifact: Artifact
    engine: Engine
    placement: str
    cache_hit: bool


class Tagged(NamedTuple):
    name: str
    number: int
    artifact: Artifact
    is_served: bool
    """If not, it is only a candidate."""


class _ServedVersion:
    """Where one version is placed, and its state there."""

    def __init__(self, row: int) -> None:
        self.row = row
        self.artifact: Artifact | None = None
        self.engine: Engine | None = None
        self.placement = ""
        self.state: ModelState = "cold"
        self.cache_hit = False
        self.tried_shapes: set[RowShapes] = set()
        """The shapes for which a proof of batching has been requested, for this artifact."""

    def place(self, placed: Placed) -> None:
        artifact = placed.artifact
        if self.engine is not placed.engine:
            self.engine, self.placement, self.state = placed.engine, placed.placement, "cold"
        if self.artifact and self.artifact.key == artifact.key:
            artifact = _with_proofs(artifact, self.artifact.description.proved_shapes)
        else:
            self.tried_shapes.clear()
        self.artifact, self.cache_hit = artifact, placed.cache_hit


class _ServedModel:
    def __init__(self, registration: Registration) -> None:
        self.registration = registration
        self.entries: dict[int, _ServedVersion] = {}
        self.past_calls = self.past_errors = 0
        """Calls and errors of the versions that are gone."""


class Routes(Observer):
    def __init__(
        self, engines: Engines, counters: Counters, cache: DiskCache, journal: Journal
    ) -> None:
        self._engines, self._counters, self._cache = engines, counters, cache
        self._journal = journal
        self._names: dict[str, _ServedModel] = {}
        self._candidates: dict[str, tuple[int, Placed]] = {}
        self.lost: list[tuple[str, int]] = []
        """The versions that should be warm and may not be, as after their engine's death."""
        self.has_lost = asyncio.Event()
        engines.observers.append(self)

    @property
    def runtime_version(self) -> str:
        return self._engines.first.hello.runtime_version

    def publish(self, registration: Registration) -> None:
        """Tell the engines of a name's versions, and let its candidate serve, if it has one."""
        served = self._names.setdefault(registration.name, _ServedModel(registration))
        numbers = [version.number for version in registration.versions]
        for number in served.entries.keys() - numbers:
            counts = self._counters.row(row := served.entries.pop(number).row).read()
            served.past_calls += counts.calls
            served.past_errors += counts.errors
            self._journal.unfollow(registration.name, number)
            self._counters.free(row)
        for number in numbers - served.entries.keys():
            served.entries[number] = _ServedVersion(row := self._counters.allocate())
            self._journal.follow(registration.name, number, self._counters.row(row))
        was_current = served.registration.current
        swapped_from = was_current if numbers and was_current != registration.current else 0
        earlier = {each.number: each for each in served.registration.versions}
        for each in registration.versions:
            if (was := earlier.get(each.number, each)).create_time != each.create_time:
                served.entries[each.number].artifact = None  # A repository's version has changed.
            if each.set_aside and not was.set_aside:
                self._journal.note("quarantine", registration.name, each.number, each.set_aside)
        served.registration = registration
        if (candidate := self._candidates.pop(registration.name, None)) and candidate[0] in numbers:
            self._place(registration.name, served.entries[candidate[0]], candidate[1])
        if swapped_from:
            self._announce_swap(swapped_from, registration)
        if not numbers:
            del self._names[registration.name]
            self._journal.forget(registration.name)
        self._send(registration.name)

    def propose(self, name: str, number: int, placed: Placed) -> None:
        """Give an engine a candidate to load. No call reaches it before the next `publish`."""
        self._candidates[name] = number, placed
        self._journal.expect(name)
        self._send(name)

    def withdraw(self, name: str) -> None:
        if self._candidates.pop(name, None):
            self._send(name)
        if name not in self._names:
            self._journal.forget(name)

    def supply(self, name: str, version: Version, placed: Placed) -> None:
        """Give a version its artifact, unless it has been replaced or tuned meanwhile."""
        if entry := self._entry(name, version.number):
            now = self._names[name].registration.version(version.number)
            if (now.create_time, now.tunings) == (version.create_time, version.tunings):
                self._place(name, entry, placed)
                self._send(name)

    def _place(self, name: str, entry: _ServedVersion, placed: Placed) -> None:
        if placed.artifact is not entry.artifact:  # It was looked for in the cache.
            self._journal.count("cache_hit" if placed.cache_hit else "cache_miss", name)
        entry.place(placed)

    def restore(self, name: str, number: int) -> None:
        self.lost.append((name, number))
        self.has_lost.set()

    def placed(self, name: str, number: int) -> Placed | None:
        """Where a version is, if its artifact is still as it was."""
        entry = self._entry(name, number)
        if entry and entry.engine and entry.artifact and entry.artifact.is_intact():
            return Placed(entry.artifact, entry.engine, entry.placement, entry.cache_hit)
        return None

    def find(self, tag: int) -> Tagged | None:
        served = (Tagged(name, n, e.artifact, True) for name, n, e in self._entries() if e.artifact)
        tried = (Tagged(name, n, p.artifact, False) for name, (n, p) in self._candidates.items())
        return next((each for each in (*served, *tried) if tag_of(*each[:3]) == tag), None)

    def is_temporary(self, name: str) -> bool:
        return name in self._names and self._names[name].registration.temporary

    def tried_shapes(self, name: str, number: int) -> set[RowShapes]:
        entry = self._entry(name, number)
        return entry.tried_shapes if entry else set()

    def add_proof(self, name: str, number: int, key: str, shapes: RowShapes) -> None:
        """Let calls of these shapes be batched, unless the version has another artifact by now."""
        if (entry := self._entry(name, number)) and entry.artifact and entry.artifact.key == key:
            proved = entry.artifact.description.proved_shapes
            entry.artifact = _with_proofs(entry.artifact, (*proved, shapes))
            self._send(name)

    async def settle(self) -> None:
        """Wait until the engines have applied every route, which a lane's call could overtake."""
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
        entry = self._entry(name, number or current)
        return entry.engine if entry else None

    def artifact(self, name: str, number: int) -> Artifact | None:
        entry = self._entry(name, number)
        return entry.artifact if entry else None

    def warm_names(self) -> set[str]:
        return {name for name, _, entry in self._entries() if entry.state == "warm"}

    def warm_keys(self) -> set[str]:
        entries = (entry for _, _, entry in self._entries() if entry.state != "cold")
        return {entry.artifact.key for entry in entries if entry.artifact}

    def describe(self, registration: Registration, number: int) -> Model:
        served, version = self._names[registration.name], registration.version(number)
        entry = served.entries[version.number]
        description = entry.artifact.description if entry.artifact else version.description
        metadata = description.metadata or Metadata()
        counts = [self._counters.row(each.row).read() for each in served.entries.values()]
        last_use_ns = max(count.last_use_ns for count in counts)
        last_use = time.time() - (time.monotonic_ns() - last_use_ns) / 1e9
        return Model(
            name=registration.name,
            version=version.number,
            state=entry.state,
            device=entry.engine.device if entry.engine else version.device,
            placement=entry.placement or version.placement,
            provider=entry.artifact.recipe.provider.name if entry.artifact else version.provider,
            cpu_nodes=description.cpu_nodes,
            batching=description.batching,
            set_aside=version.set_aside,
            tuning=self._tuning(version, entry),
            inputs=description.inputs,
            outputs=description.outputs,
            metadata=metadata.properties,
            producer=metadata.producer,
            graph_name=metadata.graph_name,
            domain=metadata.domain,
            description=metadata.description,
            graph_description=metadata.graph_description,
            model_version=metadata.model_version,
            cache_hit=entry.cache_hit,
            source=version.source,
            digest=version.digest,
            size=sum(file.size for file in version.files),
            memory=description.memory,
            calls=served.past_calls + sum(count.calls for count in counts),
            errors=served.past_errors + sum(count.errors for count in counts),
            last_use_time=datetime.fromtimestamp(last_use, UTC) if last_use_ns else None,
            pinned=registration.pinned,
            keep_alive=registration.keep_alive,
            temporary=registration.temporary,
            shared=bool(registration.shared),
            text=version.text
            and replace(version.text, problem=problem_of(version.text, description)),
            options=version.options,
            uncompiled_reason=description.uncompiled_reason,
            precompiled=description.precompiled,
            versions=tuple(
                ModelVersion(each.number, each.digest, each.source, each.create_time, each.programs)
                for each in registration.versions
            ),
        )

    def usage(self) -> Iterator[VersionUsage]:
        for name, number, entry in self._entries():
            registration, row = self._names[name].registration, self._counters.row(entry.row)
            counts, current = row.read(), number == registration.current
            if current or counts.calls or entry.state != "cold":
                warm = entry.artifact if entry.state == "warm" else None
                yield VersionUsage(
                    model=name,
                    version=number,
                    current=current,
                    state=entry.state,
                    device=(entry.engine or registration.version(number)).device,
                    memory=warm.description.memory if warm else 0,
                    calls=counts.calls,
                    errors=counts.errors,
                    **row.histograms(),
                )

    def engine_started(self, engine: Engine) -> None:
        self.has_lost.set()
        for name in self._names.keys() | self._candidates.keys():
            engine.tell(self._route(name, engine))

    def engine_died(self, engine: Engine, how: str) -> None:
        for name, number, entry in self._entries():
            if entry.engine is engine:
                if entry.state == "warm":
                    self.lost.append((name, number))
                entry.state = "cold"

    def engine_said(self, engine: Engine, notice: Notice) -> None:
        if not isinstance(notice, StateChanged):
            return
        if notice.state == "cold":
            log.info(
                "model unloaded", model=notice.name, version=notice.version, reason=notice.reason
            )
        if (entry := self._entry(notice.name, notice.version)) and entry.engine is engine:
            entry.state = notice.serving_state
            if entry.artifact and notice.state != "loading":
                self._cache.touch(entry.artifact.key)

    def _tuning(self, version: Version, entry: _ServedVersion) -> Tuning | None:
        at_load = (engine for engine in self._engines if engine.device == version.device)
        engine = version.tunings and (entry.engine or next(at_load, None))
        return version.tunings.get(engine.hello.fingerprint) if engine else None

    def _announce_swap(self, old: int, registration: Registration) -> None:
        name, new, now = registration.name, registration.current, time.monotonic_ns()
        detail = f"from version {old}"
        self._journal.note("swap", name, new, detail)
        swap = ModelEvent(
            kind="swap", model=name, version=new, start_ns=now, end_ns=now, detail=detail
        )
        (self.home(name, new) or self._engines.first).tell(Note(swap))

    def _send(self, name: str) -> None:
        for engine in self._engines:
            engine.tell(self._route(name, engine))

    def _route(self, name: str, engine: Engine) -> Route:
        """A route has only the engine's own versions. It refers other calls to the daemon."""
        served = self._names.get(name) or _ServedModel(Registration(name=name))
        model, candidate = served.registration, None
        targets = {
            n: Target(entry.row, entry.artifact)
            for n, entry in served.entries.items()
            if entry.artifact and entry.engine is engine and not model.version(n).set_aside
        }
        if (tried := self._candidates.get(name)) and tried[1].engine is engine:
            candidate = Candidate(tried[0], tried[1].artifact)
        return Route(name, model.current, targets, model.pinned, model.keep_alive, candidate)

    async def _ask_all(self, command: Command) -> None:
        for engine in self._engines:
            await engine.ask_if_up(command)  # Its successor starts empty, and is told everything.

    def _entry(self, name: str, number: int) -> _ServedVersion | None:
        return self._names[name].entries.get(number) if name in self._names else None

    def _entries(self) -> Iterator[tuple[str, int, _ServedVersion]]:
        for name, served in self._names.items():
            for number, entry in served.entries.items():
                yield name, number, entry


def _with_proofs(artifact: Artifact, shapes: tuple[RowShapes, ...]) -> Artifact:
    return replace(artifact, description=replace(artifact.description, proved_shapes=shapes))
