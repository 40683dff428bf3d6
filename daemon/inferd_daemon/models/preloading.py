"""Models that come into memory with no client asking."""

import asyncio
from collections.abc import AsyncIterator, Mapping

import structlog

from inferd import sources
from inferd.errors import Error
from inferd.sources import LocalFile
from inferd.wire.codec import CHUNK_SIZE
from inferd_daemon.models.blobs import Blobs
from inferd_daemon.models.catalog import Catalog, Load
from inferd_daemon.models.routes import Routes
from inferd_daemon.models.warming import Warmer
from inferd_daemon.settings import Preload
from inferd_daemon.supervisor.engine import Engine, Observer

log = structlog.get_logger()


class Preloader(Observer):
    """A model that fails is logged, and keeps neither the others nor the daemon from starting."""

    def __init__(self, catalog: Catalog, blobs: Blobs, routes: Routes, warmer: Warmer) -> None:
        self._catalog, self._blobs, self._routes, self._warmer = catalog, blobs, routes, warmer
        self._restarted = asyncio.Event()

    async def preload(self, configured: Mapping[str, Preload]) -> None:
        """Load the models of the config file, and those that are pinned."""
        for name, preload in configured.items():
            try:
                await self._load(name, preload)
            except (Error, OSError) as error:
                log.error("cannot preload a model", model=name, reason=str(error))
        for model in self._catalog.list():
            if model.pinned:
                await self._warm(model.name, model.version, rehearse=True)

    async def restore(self) -> None:
        """Each time that an engine is replaced, give it the models that the last one had."""
        while await self._restarted.wait():
            self._restarted.clear()
            while self._routes.lost:
                await self._warm(*self._routes.lost.pop(), rehearse=False)

    def engine_started(self, engine: Engine) -> None:
        self._restarted.set()

    async def _load(self, name: str, preload: Preload) -> None:
        found = await asyncio.to_thread(sources.resolve, preload.source)
        for local in found.files:
            if self._blobs.missing([local.file.digest]):
                await self._blobs.receive(local.file.digest, local.file.size, _chunks(local))
        files = tuple(local.file for local in found.files)
        keep_alive = None if preload.keep_alive is None else float(preload.keep_alive)
        load = Load(name, files, str(found.description), preload.options(), preload.pin, keep_alive)
        await self._catalog.load(load, lambda _: None)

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
