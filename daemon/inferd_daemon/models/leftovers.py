"""Deleting the files and cache entries that no model uses any more."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Protocol

from msgspec.structs import replace

from inferd.types import CacheEntry, File, ModelOptions
from inferd_daemon.logs import log
from inferd_daemon.models.registry import Registration, Version, tokenizer_of
from inferd_daemon.models.routes import Routes
from inferd_daemon.storage.blobs import Blobs
from inferd_daemon.storage.cache import DiskCache, Manifest
from inferd_daemon.storage.state import Table


class Content(Protocol):
    """What a version is made of, or what a load would have made one of."""

    @property
    def files(self) -> Sequence[File]: ...
    @property
    def digest(self) -> str: ...
    @property
    def options(self) -> ModelOptions: ...
    @property
    def provider(self) -> str: ...


class Leftovers:
    def __init__(
        self, registry: Table[Registration], blobs: Blobs, cache: DiskCache, routes: Routes
    ) -> None:
        self._registry, self._blobs, self._cache, self._routes = registry, blobs, cache, routes
        self._arriving: list[Sequence[File]] = []
        self._postponed: dict[object, list[Content]] = {}
        """The versions that each task has released inside `releasing_together`."""

    @contextmanager
    def protecting(self, files: Sequence[File]) -> Iterator[None]:
        """Protect from deletion the files of a model that is in use, but has no name yet."""
        self._arriving.append(files)
        try:
            yield
        finally:
            self._arriving.remove(files)

    @asynccontextmanager
    async def releasing_together(self) -> AsyncIterator[None]:
        """Put off this task's releases until the block ends, since each reads the whole cache."""
        gone = self._postponed[asyncio.current_task()] = []
        try:
            yield
        finally:
            del self._postponed[asyncio.current_task()]
        try:
            await self.release(gone)
        except OSError as error:
            log.warning("cannot tidy up", reason=str(error))

    async def release(self, gone: Sequence[Content]) -> None:
        """Delete what only these versions used."""
        if (postponed := self._postponed.get(asyncio.current_task())) is not None:
            postponed += gone
        elif gone:
            gone = [*gone, *(f for each in gone if isinstance(each, Version) for f in each.forms)]
            files = [file for each in gone for file in each.files]
            files += [
                f for each in gone if isinstance(each, Version) for f in tokenizer_of(each.text)
            ]
            self._blobs.sweep(self._in_use(), {file.digest for file in files})
            served, serves = _serving(gone), _serving(self._versions())
            await asyncio.to_thread(
                self._cache.discard, lambda entry: served(entry) and not serves(entry)
            )

    async def prune(self, max_size: int | None) -> list[CacheEntry]:
        """Shrink the cache to a size, or by default delete the entries that no version needs."""
        if max_size is not None:
            return await asyncio.to_thread(self._prune_to, max_size, self._routes.warm_keys())
        serves, runtime = _serving(self._versions()), self._routes.runtime_version
        deleted = await asyncio.to_thread(
            self._cache.discard,
            lambda entry: not serves(entry) or entry.runtime_version != runtime,
        )
        return deleted + await self.prune(self._cache.max_size)

    async def tidy(self) -> None:
        """Delete uploads that no load followed, and what a crash left in the cache."""
        self._blobs.sweep(self._in_use())
        await self.prune(self._cache.max_size)

    def _prune_to(self, max_size: int, warm: set[str]) -> list[CacheEntry]:
        for key in warm:  # They are in use now, whenever they were loaded.
            self._cache.touch(key)
        return self._cache.prune(max_size)

    def _versions(self) -> list[Version]:
        versions = [version for entry in self._registry.values() for version in entry.versions]
        return [*versions, *(form for version in versions for form in version.forms)]

    def _in_use(self) -> list[Sequence[File]]:
        stored = (files for v in self._versions() for files in (v.files, tokenizer_of(v.text)))
        return list(filter(None, [*self._arriving, *stored]))


def _serving(versions: Iterable[Content]) -> Callable[[Manifest], bool]:
    """Return a test of whether a cache entry serves any of these versions."""
    by_digest = defaultdict[str, list[Content]](list)
    for version in versions:
        by_digest[version.digest].append(version)
    return lambda entry: any(_is_built_as(entry, each) for each in by_digest.get(entry.digest, ()))


def _is_built_as(entry: Manifest, version: Content) -> bool:
    """Asking for a device or a provider by name gives the same entry as getting it by default."""
    alike = replace(entry.options, device=version.options.device, provider=version.options.provider)
    return entry.options == version.options or (
        alike == version.options and entry.provider == version.provider
    )
