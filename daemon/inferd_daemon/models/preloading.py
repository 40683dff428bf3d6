"""Models that come into memory with no client asking."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path

import structlog

from inferd import sources
from inferd.errors import Error
from inferd.sources import LocalFile
from inferd.types import File
from inferd.wire.codec import CHUNK_SIZE
from inferd_daemon.ipc.outcomes import explain
from inferd_daemon.models.blobs import Blobs
from inferd_daemon.models.catalog import Catalog, Load
from inferd_daemon.models.routes import Routes
from inferd_daemon.models.warming import Warmer
from inferd_daemon.oip import repository
from inferd_daemon.settings import Preload, Settings
from inferd_daemon.supervisor.engine import Engine, Observer

log = structlog.get_logger()


class Preloader(Observer):
    """A model that fails is logged, and keeps neither the others nor the daemon from starting."""

    def __init__(self, catalog: Catalog, blobs: Blobs, routes: Routes, warmer: Warmer) -> None:
        self._catalog, self._blobs, self._routes, self._warmer = catalog, blobs, routes, warmer
        self._restarted = asyncio.Event()
        self._configured: dict[str, Load] = {}
        self._from_repository: dict[str, list[Load]] = {}
        self.failures: dict[str, str] = {}
        """Why each model that failed to preload did."""
        self._failed_at_start: set[str] | None = None

    def why_unfit(self) -> str:
        """Why a balancer should not send this daemon calls, if it should not.

        A model that only a reload failed to add does not count, nor one that a repository has for
        another backend: either would drain a whole fleet.
        """
        if self._failed_at_start is None:
            return "it is still loading its models"
        lacking = sorted(name for name in self._failed_at_start if name not in self._catalog)
        return f"it could not load {', '.join(lacking)}" if lacking else ""

    def numbers_versions(self, name: str) -> bool:
        """Whether a repository's folders do, and so alike on every daemon."""
        return name in self._from_repository

    async def preload(self, settings: Settings) -> None:
        """Load the models of the config file and the repository, and those that are pinned.

        At a reload, a model whose table or folder has not changed stays swapped or rolled back.
        """
        self.failures.clear()
        for name, preload in settings.models.items():
            with self._noting_failure(name):
                await self._load_configured(name, preload)
        with self._noting_failure("model_repository"):
            for folder in repository.folders(settings.model_repository):
                with self._noting_failure(folder.name):
                    await self.load_from_repository(folder, only_if_changed=True)
        for model in self._catalog.list():
            if model.pinned:
                await self._warm(model.name, model.version, rehearse=True)
        failed, before = self.failures.keys() & settings.models, self._failed_at_start
        self._failed_at_start = failed if before is None else failed & before

    async def load_from_repository(self, folder: Path, *, only_if_changed: bool = False) -> None:
        """Its versions keep their folders' numbers, and the highest becomes the current one."""
        entry = await asyncio.to_thread(repository.read, folder)
        name, loads = folder.name, list[Load]()
        for number, path in list(entry.versions.items())[: self._catalog.keep_versions]:
            files, source = await self._take_in(str(path))
            loads.append(Load(name, files, source, entry.options, number=number, current=not loads))
        if entry.ignored:
            log.warning("settings not honoured", model=name, keys=entry.ignored)
        if only_if_changed and self._from_repository.get(name) == loads and name in self._catalog:
            return
        for load in loads:
            await self._catalog.load(load, lambda _: None)
        self._from_repository[name] = loads

    async def restore(self) -> None:
        """Each time that an engine is replaced, give it the models that the last one had."""
        while await self._restarted.wait():
            self._restarted.clear()
            while self._routes.lost:
                await self._warm(*self._routes.lost.pop(), rehearse=False)

    def engine_started(self, engine: Engine) -> None:
        self._restarted.set()

    async def _load_configured(self, name: str, preload: Preload) -> None:
        files, source = await self._take_in(preload.source)
        keep_alive = None if preload.keep_alive is None else float(preload.keep_alive)
        load = Load(name, files, source, preload.options(), preload.pin, keep_alive)
        if self._configured.get(name) != load or name not in self._catalog:
            await self._catalog.load(load, lambda _: None)
            self._configured[name] = load

    async def _take_in(self, source: str) -> tuple[tuple[File, ...], str]:
        found = await asyncio.to_thread(sources.resolve, source)
        for local in found.files:
            if self._blobs.missing([local.file.digest]):
                await self._blobs.receive(local.file.digest, local.file.size, _chunks(local))
        return tuple(local.file for local in found.files), str(found.description)

    @contextmanager
    def _noting_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failures[name] = str(error if isinstance(error, OSError) else explain(error))
            log.error("cannot preload a model", model=name, reason=self.failures[name])
        else:
            self.failures.pop(name, None)

    async def _warm(self, name: str, number: int, *, rehearse: bool) -> None:
        try:
            version = self._catalog.registration(name).version(number)
            await self._warmer.warm(name, version, rehearse=rehearse)
        except (Error, OSError) as error:
            log.error("cannot load a model", model=name, version=number, reason=str(error))


async def _chunks(local: LocalFile) -> AsyncIterator[bytes]:
    with local.open() as file:
        while chunk := await asyncio.to_thread(file.read, CHUNK_SIZE):
            yield chunk
