"""The operations on a model's name: load, swap, roll back, unload and remove.

A change to what is served is first proved: its artifact is loaded beside the old one, where no call
reaches it. Only then is it stored and published, so a failure at any step leaves the old state.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from weakref import WeakValueDictionary

from msgspec import Struct
from msgspec.structs import replace

from inferd import names
from inferd.errors import Error, FailedPrecondition, InvalidArgument, NotFound
from inferd.types import File, Model, ModelOptions, TextModel, Tuning
from inferd_daemon.ipc.children import OnStage
from inferd_daemon.logs import log
from inferd_daemon.models.leftovers import Leftovers
from inferd_daemon.models.registry import Registration, Version, tokenizer_of
from inferd_daemon.models.routes import Placed, Routes
from inferd_daemon.models.warming import Compiled, Warmer
from inferd_daemon.repository.config import TritonConfig
from inferd_daemon.storage.blobs import check_files, content_digest
from inferd_daemon.storage.state import Table
from inferd_daemon.traces.profile_dir import ProfileDir


class Load(Struct, frozen=True):
    """A request to load a model. Preloads are stored as these, so a new field needs a default."""

    name: str
    files: tuple[File, ...] = ()
    source: str = ""
    options: ModelOptions = ModelOptions()
    pinned: bool | None = None
    keep_alive: float | None = None
    number: int = 0
    """The version's number, if a repository chose it. A version with that number is replaced."""
    current: bool = True
    if_absent: bool = False
    triton: TritonConfig | None = None
    """The config.pbtxt. If None, a new version has none and an unchanged one keeps its own."""
    temporary: bool = False
    """Set by a lease. Such a load takes only a free name, and any other load stores the name."""
    shared: str = ""
    """The key of a model that programs share."""
    text: TextModel | None = None


class Update(Struct, frozen=True):
    name: str
    pinned: bool | None = None
    keep_alive: float | None = None
    reinstate: bool = False
    trim_padding: str | None = None
    programs: tuple[str, ...] = ()


class _Locks(WeakValueDictionary[str, asyncio.Lock]):
    """A lock for each name, which exists only while a task holds it or waits for it."""

    def __getitem__(self, name: str) -> asyncio.Lock:
        return self.setdefault(name, asyncio.Lock())


class Catalog:
    def __init__(
        self,
        registry: Table[Registration],
        routes: Routes,
        warmer: Warmer,
        leftovers: Leftovers,
        profiles: ProfileDir,
        keep_versions: int,
    ) -> None:
        self._registry = registry
        self._routes, self._warmer, self._leftovers = routes, warmer, leftovers
        self._profiles, self.keep_versions = profiles, keep_versions
        self._locks = _Locks()
        self.on_remove: list[Callable[[str], object]] = []
        """Each is called with a removed model's name, to forget what it knows about that name."""
        self.on_retune: list[Callable[[Registration], object]] = []
        self.on_commit: list[Callable[[str], object]] = []
        self.check_text: Callable[[TextModel], Awaitable[object]] | None = None
        """It raises if a tokenizer cannot be used."""
        self.used_by: dict[str, list[str]] = {}
        """The programs that have lately asked for each shared model."""
        for registration in registry.values():
            routes.publish(registration)

    def __len__(self) -> int:
        return len(self._registry)

    def __contains__(self, name: str) -> bool:
        return name in self._registry

    def get(self, name: str, version: int = 0) -> Model:
        model = self._routes.describe(self.registration(name), version)
        return replace(model, used_by=tuple(self.used_by.get(name, ()))) if model.shared else model

    async def describe(self, name: str, number: int) -> Model:
        """As `get`. A version stored in format 1 is compiled first, for what that format lacks."""
        if (stored := self.registration(name).version(number)).description.metadata is None:
            with suppress(Error):  # It cannot be loaded now, but can still be described.
                await self._warmer.ensure(name, stored)
                async with self._locks[name]:
                    version = (registration := self.registration(name)).version(stored.number)
                    if artifact := self._routes.artifact(name, version.number):
                        version = replace(version, description=artifact.description)
                        self._commit(registration.with_version(version))
        return self.get(name, number)

    def list(self, *, with_shared: bool = True) -> Sequence[Model]:
        return [self.get(name) for name in self._names(with_shared)]

    def shared(self) -> Sequence[Registration]:
        return [each for each in self._registry.values() if each.shared]

    def current_texts(self) -> set[TextModel | None]:
        return {each.version().text for each in self._registry.values()}

    def is_shared(self, name: str) -> bool:
        return name in self._registry and bool(self._registry[name].shared)

    def registration(self, name: str) -> Registration:
        names.check_model_name(name)
        if name not in self._registry:
            raise self.not_found(name)
        return self._registry[name]

    def not_found(self, name: str) -> NotFound:
        """Any caller may see this, so it names no shared model."""
        known = self._names(with_shared=False)
        listed = ", ".join(known[:10]) + (", ..." if len(known) > 10 else "")
        hint = f"the daemon has {listed}" if known else "load one with `infer-ctl model load`"
        if len(known) < len(self._names(with_shared=True)):
            hint += ". `infer-ctl model list` also names the models of programs"
        return NotFound(f"there is no model {name!r}; {hint}")

    def check_programs(self, name: str, programs: Sequence[str], changes_answers: bool) -> None:
        """A change to a shared model's answers is only for the programs that it names."""
        if programs and not self.registration(name).shared:
            raise InvalidArgument(
                f"no programs share model {name!r} under `infer-ctl exec`; leave out --program"
            )
        if not all(programs):
            raise InvalidArgument("a program's name cannot be empty")
        if changes_answers and self.is_shared(name) and not programs:
            users = ", ".join(self.used_by.get(name, ())) or "none since the daemon started"
            raise InvalidArgument(
                f"this would change the outputs of model {name!r}, which programs share; name "
                f"those that accept it, with --program NAME. Those that have used it are: {users}"
            )

    async def load(self, load: Load, on_stage: OnStage) -> Model:
        async with self._profiles.loading(load.name, self._registry):
            return await self._load(load, on_stage)

    async def _load(self, load: Load, on_stage: OnStage) -> Model:
        names.check_model_name(name := load.name)
        if _gives_way(load, self._registry.get(name)):
            return self.get(name)
        check_files(load.files)
        self.check_programs(name, (), bool(load.options.trim_padding))
        _check_keep_alive(load.keep_alive)
        protecting = self._leftovers.protecting
        with protecting(load.files), protecting(tokenizer_of(load.text)):
            if load.text and not load.text.problem and self.check_text:
                await self.check_text(load.text)
            known = _unchanged(load, self._registry.get(name))
            prepared = await self._warmer.compile(
                name, load.files, load.options, load.source, on_stage, known
            )
            if load.shared and prepared.obtained.artifact.description.is_seeded:
                raise FailedPrecondition("it has a random operator with a seed")
            async with self._locks[name]:
                if _gives_way(load, self._registry.get(name)):  # Another load won meanwhile.
                    return self.get(name)
                before = self._registry.get(name) or Registration(name=name)
                version = _unchanged(load, before) or _next_version(load, before, prepared)
                version = _with_triton_config(version, load)
                placed = await self._warmer.place(name, version, on_stage, prepared)
                after = _with_residency(before, load.pinned, load.keep_alive).with_version(version)
                current = version.number if load.current else before.current
                after = replace(after, current=current, temporary=load.temporary)
                if load.shared:
                    after = replace(after, shared=load.shared, use_time=datetime.now(UTC))
                await self._change(after, version, placed, on_stage)
                log.info("model loaded", model=name, version=version.number, source=load.source)
                model = self.get(name)
                await self._retire(before)
                return model

    def stored_version(self, load: Load) -> Version | None:
        """The stored version, current or not, that has the load's files and options."""
        versions = self._registry[load.name].versions if load.name in self else ()
        return next(
            (v for v in versions if load.number in (0, v.number) and _matches(v, load)), None
        )

    async def adopt(self, loads: Sequence[Load]) -> bool:
        """Count a name's loads as already made, if the first one's version is stored.

        The versions get the loads' Triton configs, and nothing else changes.
        """
        async with self._locks[name := loads[0].name]:
            if not self.stored_version(loads[0]):
                return False
            registration = self._registry[name]
            for load in loads:
                if version := self.stored_version(load):
                    registration = registration.with_version(_with_triton_config(version, load))
            self._commit(registration)
            return True

    async def update(self, change: Update) -> Model:
        _check_keep_alive(change.keep_alive)
        self.registration(name := change.name)
        self.check_programs(name, change.programs, bool(change.trim_padding))
        if change.programs and change.trim_padding is None:
            raise InvalidArgument("of these changes, only trim_padding can be for some programs")
        async with self._locks[name]:
            if change.trim_padding is not None:
                for group in self.registration(name).grouped(change.programs):
                    await self._trim(self.registration(name), group, change.trim_padding)
            before = self.registration(name)
            after = _with_residency(before, change.pinned, change.keep_alive)
            if change.reinstate:
                versions = tuple(replace(each, set_aside="") for each in after.versions)
                after = replace(after, versions=versions)
            if change.pinned or after.version() != before.version():
                await self._change(after, after.version())
            else:
                self._commit(after)
            return self.get(name, after.version_for(*change.programs[:1]).number)

    async def quarantine(self, name: str, number: int, reason: str) -> None:
        """Take a version out of service, even if the disk is too full to record that."""
        async with self._locks[name]:
            before = self.registration(name)
            after = before.with_version(replace(before.version(number), set_aside=reason))
            self._routes.publish(after)
            self._registry.put(name, after, anyway=True)

    async def rollback(self, name: str, number: int) -> Model:
        self.registration(name)
        async with self._locks[name]:
            before = self.registration(name)
            lower = (each.number for each in before.versions if not each.stands_for)
            lower = (each for each in lower if each < before.current)
            number = number or before.version().replaced or max(lower, default=0)
            if not number:
                raise FailedPrecondition(f"model {name!r} has no version before {before.current}")
            if programs := before.version(number).programs:
                raise FailedPrecondition(f"version {number} is only for {', '.join(programs)}")
            await self._change(replace(before, current=number), before.version(number))
            log.info("model rolled back", model=name, version=number)
            await self._retire(before)
            return self.get(name)

    async def retune(
        self,
        name: str,
        tuned: Version,
        tunings: dict[str, Tuning],
        on_stage: OnStage,
        programs: Sequence[str] = (),
    ) -> Model:
        """Serve a version with these tunings from now on. No call fails meanwhile."""
        async with self._locks[name]:
            before = self.registration(name)
            if (version := before.version_for(*programs)).create_time != tuned.create_time:
                raise FailedPrecondition(f"model {name!r} was replaced meanwhile; tune it again")
            if programs:
                await self._give(before, programs, replace(version, tunings=tunings), on_stage)
            elif tunings != version.tunings:
                await self._revise(before, replace(version, tunings=tunings), on_stage)
                for note in self.on_retune:
                    note(self._registry[name])
            return self.get(name, self._registry[name].version_for(*programs).number)

    async def note_use(self, name: str, moment: datetime) -> None:
        async with self._locks[name]:
            self._commit(replace(self.registration(name), use_time=moment))

    async def unload(self, name: str) -> None:
        self.registration(name)
        async with self._locks[name]:
            await self._routes.unload(name)
            await self._profiles.save(name, go_on=True)

    async def remove(
        self, name: str, only_if: Callable[[Registration], bool] = lambda _: True
    ) -> None:
        self.registration(name)
        async with self._locks[name]:
            if not only_if(before := self.registration(name)):
                return
            self._registry.delete(name)
            self._routes.publish(Registration(name=name))
            self.used_by.pop(name, None)
            for forget in self.on_remove:
                forget(name)
            log.info("model removed", model=name)
            await self._routes.unload(name)
            await self._profiles.save(name, go_on=False)
            await self._leftovers.release(before.versions)

    async def _trim(self, before: Registration, programs: Sequence[str], mask: str) -> None:
        """Make a version with this option. As any new one, it starts untuned."""
        old = before.version_for(*programs)
        pads = old.options.pad_batches and bool(mask)
        new, options = old, replace(old.options, trim_padding=mask, pad_batches=pads)
        if options != old.options:
            new = replace(old, options=options, tunings={}, create_time=datetime.now(UTC))
        if programs:
            await self._give(before, programs, new, lambda _: None)
        elif new is not old:
            new = replace(new, number=before.next_number(), replaced=old.number)
            await self._revise(replace(before, current=new.number), new, lambda _: None)
            await self._retire(before)

    async def _give(
        self, before: Registration, programs: Sequence[str], version: Version, on_stage: OnStage
    ) -> None:
        """Serve these programs a version of their own, unless it adds nothing to the current."""
        current, rest = before.version(), before.without({*programs})
        is_plain = version.tunings in ({}, current.tunings) and version.options == current.options
        if is_plain:
            self._commit(rest)
            await self._routes.settle()
            await self._leftovers.release(before.versions)
            return
        named = tuple(sorted({*programs}))
        number = version.number if version.programs == named else before.next_number()
        version = replace(version, number=number, programs=named, stands_for=current.number)
        await self._revise(rest, version, on_stage)

    async def _revise(
        self, registration: Registration, version: Version, on_stage: OnStage
    ) -> None:
        """Add or replace a version, which needs another artifact."""
        before = self._registry[name := registration.name]
        placed = await self._warmer.place(name, version, on_stage)
        await self._change(registration.with_version(version), version, placed, on_stage)
        await self._leftovers.release(before.versions)

    async def _change(
        self,
        after: Registration,
        version: Version,
        placed: Placed | None = None,
        on_stage: OnStage = lambda _: None,
    ) -> None:
        """Prove that a version loads, and then store and publish the state that has it."""
        try:
            async with self._warmer.proved(after.name, version, placed, on_stage):
                self._commit(after)
        except BaseException:
            before = self._registry.get(after.name)
            if before and before.pinned:  # It may have made way for the candidate.
                self._routes.restore(before.name, before.current)
            raise
        await self._routes.settle()

    def _names(self, with_shared: bool) -> Sequence[str]:
        return sorted(n for n, each in self._registry.items() if with_shared or not each.shared)

    def _commit(self, registration: Registration) -> None:
        registration = registration.trimmed(self.keep_versions)
        self._registry.put(registration.name, registration)
        self._routes.publish(registration)
        for note in self.on_commit:
            note(registration.name)

    async def _retire(self, before: Registration) -> None:
        """After a swap, free the old version's memory, and delete the dropped versions' files."""
        after = self._registry[before.name]
        if before.current in (0, after.current):
            return
        self._routes.unload_replaced(after.name)
        remaining = {version.number for version in after.versions}
        await self._routes.settle()
        await self._leftovers.release([v for v in before.versions if v.number not in remaining])


def _gives_way(load: Load, before: Registration | None) -> bool:
    """Whether a load leaves a name as it is. `if_absent` cannot rely on a temporary model."""
    if before is None or not (load.temporary or load.if_absent):
        return False
    if load.temporary or not before.temporary:
        return True
    if not _matches(before.version(), load):  # Its holders would get another model's answers.
        raise FailedPrecondition(
            f"model {load.name!r} is another client's temporary model, of other files or options; "
            "choose another name"
        )
    return False


def _unchanged(load: Load, before: Registration | None) -> Version | None:
    """The load's version, out of quarantine, if the load changes nothing else about it."""
    number = load.number or before.current if before else 0
    for version in before.versions if before else ():
        if version.number == number and _matches(version, load):
            return replace(version, set_aside="")
    return None


def _matches(version: Version, load: Load) -> bool:
    own = version.digest, version.options, version.text
    return own == (content_digest(load.files), load.options, load.text)


def _with_triton_config(version: Version, load: Load) -> Version:
    if load.triton is None:
        return version
    signature = version.description
    return replace(version, triton=load.triton.fitted(signature.inputs, signature.outputs))


def _next_version(load: Load, before: Registration, prepared: Compiled) -> Version:
    return Version(
        number=load.number or before.next_number(),
        files=load.files,
        options=load.options,
        source=load.source,
        text=load.text,
        create_time=datetime.now(UTC),
        description=prepared.obtained.artifact.description,
        device=prepared.engine.device,
        provider=prepared.obtained.artifact.recipe.provider.name,
        placement=prepared.placement,
        replaced=before.current if load.current and before.current != load.number else 0,
    )


def _with_residency(
    registration: Registration, pinned: bool | None, keep_alive: float | None
) -> Registration:
    return replace(
        registration,
        pinned=registration.pinned if pinned is None else pinned,
        keep_alive=registration.keep_alive if keep_alive is None else keep_alive or None,
    )


def _check_keep_alive(seconds: float | None) -> None:
    if seconds is not None and seconds < 0:
        raise InvalidArgument("a keep-alive cannot be negative")
