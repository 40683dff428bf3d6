"""Loading the models of the config file and the repository, and reloading after a crash."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import TypeAlias

from msgspec.structs import replace

from inferd import sources
from inferd.errors import Error, ResourceExhausted
from inferd.sources import LocalFile, Source
from inferd.sources.text import describe
from inferd.wire.sizes import CHUNK_SIZE
from inferd_daemon import repository
from inferd_daemon.config.settings import Preload, Settings
from inferd_daemon.ipc.channel import explain
from inferd_daemon.logs import log
from inferd_daemon.models.catalog import Catalog, Load, Update
from inferd_daemon.models.leftovers import Leftovers
from inferd_daemon.models.routes import Routes
from inferd_daemon.models.warming import Warmer
from inferd_daemon.storage.blobs import Blobs
from inferd_daemon.storage.state import Table

LastLoads: TypeAlias = tuple[Load, ...]
"""The loads last made for a config table or a repository's folder, the current version first.

It is empty for a model that was stored before the daemon had this record. The record outlives a
removed model, which is how the model stays removed.
"""


class Preloader:
    """Loads the models of the config file and of the repository, when they have changed.

    What an operator has done to a model therefore stands, at a start as at a reload. A model that
    fails is logged, and keeps neither the others nor the daemon from starting.
    """

    def __init__(
        self,
        catalog: Catalog,
        blobs: Blobs,
        routes: Routes,
        warmer: Warmer,
        leftovers: Leftovers,
        from_config: Table[LastLoads],
        from_repository: Table[LastLoads],
    ) -> None:
        self._catalog, self._blobs, self._routes, self._warmer = catalog, blobs, routes, warmer
        self._from_config, self._from_repository = from_config, from_repository
        self._leftovers = leftovers
        self.failures: dict[str, str] = {}
        """The reason for each failed preload, by model."""
        self._lacking: set[str] | None = None
        """The config file's models that failed at the start, and have not been served since."""

    def why_unfit(self) -> str:
        """Why a balancer should not send this daemon calls, if it should not.

        A model that only a reload failed to add does not count, nor one that a repository has for
        another backend, nor one that an operator removed: each would drain a whole fleet.
        """
        if self._lacking is None:
            return "it is still loading its models"
        self._lacking = {name for name in self._lacking if name not in self._catalog}
        return f"it could not load {', '.join(sorted(self._lacking))}" if self._lacking else ""

    def numbers_versions(self, name: str) -> bool:
        """Whether a repository numbers this model's versions, so that all daemons agree on them."""
        return bool(self._from_repository.get(name))

    async def preload(self, settings: Settings) -> None:
        """Load what has changed. Warm the pinned models, and at a start the configured ones."""
        self.failures.clear()
        async with self._leftovers.releasing_together():
            await self._load_config(settings)
            in_repository = await self._load_repository(settings)
        to_warm = in_repository | settings.models.keys() if self._lacking is None else set()
        for model in sorted(self._catalog.list(), key=lambda model: not model.pinned):
            if model.pinned or (model.name in to_warm and model.state != "warm"):
                await self._warm(model.name, model.version, warm_up=True)
        failed = (self.failures.keys() & settings.models) - self._from_config.keys()
        lacking = {name for name in failed if name not in self._catalog}
        self._lacking = lacking if self._lacking is None else lacking & self._lacking

    async def load_from_repository(self, folder: Path, *, only_if_changed: bool = False) -> None:
        """Load a model's folder. Versions keep their numbers, and the highest becomes current."""
        from inferd_daemon.repository import reading  # Most daemons never need its parser.

        entry = await asyncio.to_thread(reading.read, folder)
        name, loads, found = folder.name, list[Load](), list[Source]()
        for number, path in list(entry.versions.items())[: self._catalog.keep_versions]:
            found.append(source := await asyncio.to_thread(sources.resolve, path))
            load = Load(name, tuple(local.file for local in source.files), options=entry.options)
            loads.append(replace(load, number=number, current=not loads, triton=entry.config))
        if entry.ignored:
            log.warning("settings not honoured", model=name, keys=entry.ignored)
        await self._apply(loads, found, self._from_repository, force=not only_if_changed)

    async def restore(self) -> None:
        """Each time that an engine is replaced, give it the models that the last one had."""
        while await self._routes.has_lost.wait():
            self._routes.has_lost.clear()
            while self._routes.lost:
                await self._warm(*self._routes.lost.pop(), warm_up=False)

    async def _load_config(self, settings: Settings) -> None:
        for name, preload in settings.models.items():
            with self._noting_failure(name):
                await self._load_configured(name, preload)
        self._forget_all_but(set(settings.models), self._from_config)

    async def _load_repository(self, settings: Settings) -> set[str]:
        """Load the folders that have changed, and return the names of all."""
        names = set(self._from_repository)  # For a repository that cannot be read.
        with self._noting_failure("model_repository"):
            folders = repository.folders(settings.model_repository)
            names = {folder.name for folder in folders}
            for folder in folders:
                with self._noting_failure(folder.name):
                    await self.load_from_repository(folder, only_if_changed=True)
            self._forget_all_but(names, self._from_repository)
        return names

    async def _load_configured(self, name: str, preload: Preload) -> None:
        source = await asyncio.to_thread(sources.resolve, preload.source)
        last = self._from_config.get(name)
        text, more = await asyncio.to_thread(describe, source, preload.pooling)
        load = Load(
            name,
            tuple(local.file for local in source.files),
            options=preload.options(),
            pinned=preload.pin,
            keep_alive=None if preload.keep_alive is None else float(preload.keep_alive),
        )
        # An earlier release loaded such a folder without its tokenizer, and that is no change.
        is_older = last == () or (last and not last[0].text and _is_same_model(last[0], load))
        if preload.pooling or not is_older:
            load, source = replace(load, text=text), source._replace(files=[*source.files, *more])
        if last and last[0] != load and name in self._catalog and _is_same_model(last[0], load):
            await self._catalog.update(Update(name, load.pinned, load.keep_alive))
            self._from_config.put(name, (load,))
        await self._apply([load], [source], self._from_config)

    async def _apply(
        self,
        loads: Sequence[Load],
        found: Sequence[Source],
        records: Table[LastLoads],
        *,
        force: bool = False,
    ) -> None:
        """Make a name's loads, unless they were made before.

        They are recorded without their sources' paths, so that to move a folder changes nothing.
        """
        name = loads[0].name
        if records.get(name) == () and await self._catalog.adopt(loads):
            records.put(name, tuple(takewhile(self._catalog.stored_version, loads)))
        done = records.get(name, ())
        # They differ in length after a lower version failed, or a change to `keep_versions`.
        if force or not done or any(a != b for a, b in zip(loads, done, strict=False)):
            done = ()
            if name in records and name not in self._catalog:  # It is wanted again.
                records.delete(name)
        elif name not in self._catalog:
            log.warning(
                "model left out, since it was removed",
                model=name,
                advice="to bring it back, load it, or change its table or its folder",
            )
            return
        for index, (load, source) in enumerate(zip(loads, found, strict=True)):
            if index >= len(done):
                await self._store(source)
                await self._catalog.load(replace(load, source=source.description), lambda _: None)
                records.put(name, tuple(loads[: index + 1]))
            elif self._catalog.stored_version(load):
                await self._store(source)  # In case the daemon's copy was damaged.

    def _forget_all_but(self, names: set[str], records: Table[LastLoads]) -> None:
        """Delete the other names' records, except those of served models.

        A start with the wrong config file then undoes nothing.
        """
        for name in records.keys() - names:
            if not (records[name] and name in self._catalog):
                with suppress(ResourceExhausted):  # On a full disk, it can wait for the next time.
                    records.delete(name)

    async def _store(self, source: Source) -> None:
        for local in source.files:
            if self._blobs.missing([local.file.digest]):
                await self._blobs.receive(local.file.digest, local.file.size, _chunks(local))

    @contextmanager
    def _noting_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failures[name] = str(error if isinstance(error, OSError) else explain(error))
            log.error("cannot preload a model", model=name, reason=self.failures[name])
        else:
            self.failures.pop(name, None)

    async def _warm(self, name: str, number: int, *, warm_up: bool) -> None:
        try:
            version = self._catalog.registration(name).version(number)
            await self._warmer.warm(name, version, warm_up=warm_up)
        except (Error, OSError) as error:
            log.error("cannot load a model", model=name, version=number, reason=str(error))


def _is_same_model(a: Load, b: Load) -> bool:
    """The pin and the keep-alive belong to the name, so to change them undoes no swap."""
    return (a.files, a.options, a.text) == (b.files, b.options, b.text)


async def _chunks(local: LocalFile) -> AsyncIterator[bytes]:
    with local.open() as file:
        while chunk := await asyncio.to_thread(file.read, CHUNK_SIZE):
            yield chunk
