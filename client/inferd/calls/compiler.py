"""The calls that compile models ahead of time, and those on the cache of compiled models."""

import io
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from inferd import sources
from inferd.calls import arguments, downloads
from inferd.calls.arguments import Size
from inferd.calls.base import Base
from inferd.calls.progress import OnProgress, ignore
from inferd.errors import InvalidArgument
from inferd.types import (
    CacheEntry,
    CompiledModel,
    ModelOptions,
)
from inferd.v1 import cache_pb2, compiler_pb2
from inferd.wire.messages import build, read


class CompilerCalls(Base):
    async def compile(
        self,
        source: sources.ModelSource,
        path: str | os.PathLike[str],
        *,
        options: ModelOptions | Mapping[str, Any] | None = None,
        embed_context: bool = True,
        external_threshold: Size | None = None,
        overwrite: bool = True,
        progress: OnProgress | None = None,
        timeout: float | None = None,
    ) -> CompiledModel:
        """Compile a model for the daemon's machine, into a file that `load` takes.

        A provider's context goes beside it unless `embed_context`, and so do the initializers of
        at least `external_threshold` bytes.
        """
        if not isinstance(path, str | os.PathLike):
            raise InvalidArgument(f"{path!r:.60} is not a path; `compile_to_bytes` needs none")
        path = Path(os.path.expanduser(path))  # noqa: PTH111 - as for the source
        request = build(
            compiler_pb2.CompileModelRequest,
            output_name=path.name,
            options=arguments.model_options(options),
            embed_context=embed_context,
            external_threshold=arguments.size(external_threshold),
        )
        destination = downloads.into_folder(path.parent, overwrite=overwrite)
        return await self._compile(source, request, destination, progress or ignore, timeout)

    async def compile_to_bytes(
        self,
        source: sources.ModelSource,
        *,
        options: ModelOptions | Mapping[str, Any] | None = None,
        progress: OnProgress | None = None,
        timeout: float | None = None,
    ) -> bytes:
        """As `compile`, with everything embedded in one model of up to 2 GB."""
        request = build(
            compiler_pb2.CompileModelRequest,
            output_name=sources.MAIN_FILE,
            options=arguments.model_options(options),
            embed_context=True,
        )
        destination = downloads.into_memory(data := io.BytesIO())
        await self._compile(source, request, destination, progress or ignore, timeout)
        return data.getvalue()

    async def cache_entries(self, *, timeout: float | None = None) -> list[CacheEntry]:
        """The compiled models on the daemon's disk, most recently used first."""
        method, request = (
            self._connection.cache.ListCacheEntries,
            cache_pb2.ListCacheEntriesRequest(),
        )
        return _entries(await self._call(method, request, timeout))

    async def verify_cache(self, *, timeout: float | None = None) -> list[CacheEntry]:
        """Checksum every entry. The damaged ones come back with a `problem`, and are deleted."""
        method, request = self._connection.cache.VerifyCache, cache_pb2.VerifyCacheRequest()
        return _entries(await self._call(method, request, timeout))

    async def prune_cache(
        self, max_size: Size | None = None, *, timeout: float | None = None
    ) -> list[CacheEntry]:
        """Delete the entries that no model can use, or the oldest until the rest fit a size."""
        request = build(cache_pb2.PruneCacheRequest, max_size=arguments.size(max_size))
        return _entries(await self._call(self._connection.cache.PruneCache, request, timeout))

    async def _compile(
        self,
        source: sources.ModelSource,
        request: compiler_pb2.CompileModelRequest,
        destination: downloads.Destination,
        progress: OnProgress,
        timeout: float | None,
    ) -> CompiledModel:
        found, deadline = await self._send(source, progress, timeout)
        request.MergeFrom(build(type(request), files=[local.file for local in found.files]))
        method, receive = self._connection.compiler.CompileModel, downloads.receive
        return await self._connection.stream(
            method, lambda: request, partial(receive, destination, progress), deadline
        )


def _entries(response: Any) -> list[CacheEntry]:
    return [read(entry, CacheEntry) for entry in response.entries]
