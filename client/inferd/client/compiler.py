"""The calls that compile models ahead of time, and those on the cache of compiled models."""

import io
import os
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from inferd import names, sources
from inferd.client import arguments
from inferd.client.arguments import Size
from inferd.client.base import Base, OnProgress, follow, ignore
from inferd.errors import FailedPrecondition, Internal, InvalidArgument
from inferd.files import saving
from inferd.forks import late_import
from inferd.types import CacheEntry, CompiledModel, File, ModelOptions, Progress
from inferd.v1 import cache_pb2, compiler_pb2
from inferd.wire.messages import build, read

Destination: TypeAlias = Callable[[str, ExitStack], AbstractContextManager[BinaryIO]]
"""Opens one of the files by its name. What it leaves on the stack ends once all have arrived."""


def into_folder(folder: Path, *, overwrite: bool) -> Destination:
    """No file takes its name until all have arrived, and the ONNX file takes its own last."""

    def open_file(name: str, stack: ExitStack) -> BinaryIO:
        path = folder / names.file_name(name)
        if path.exists() and not overwrite:
            raise FailedPrecondition(f"{path} exists; `--force` or `overwrite=True` replaces it")
        return stack.enter_context(saving(path)).open("wb")

    return open_file


def into_memory(data: BinaryIO) -> Destination:
    def open_file(name: str, stack: ExitStack) -> AbstractContextManager[BinaryIO]:
        if name != sources.MAIN_FILE:
            raise FailedPrecondition(
                f"the provider wrote {name} beside the model; compile to a file"
            )
        data.seek(0)
        data.truncate()  # In case this is a second attempt.
        return nullcontext(data)

    return open_file


async def receive(
    destination: Destination,
    progress: OnProgress,
    events: AsyncGenerator[compiler_pb2.CompileModelResponse],
) -> CompiledModel:
    compiled = await follow(CompiledModel, progress, events)
    await receive_files(compiled.files, destination, progress, events)
    return compiled


async def receive_files(
    files: Sequence[File],
    destination: Destination,
    progress: OnProgress,
    events: AsyncGenerator[Any],
) -> None:
    done, total = 0, sum(file.size for file in files)
    with ExitStack() as stack:
        for file in files:
            hashed, end = late_import("hashlib").sha256(), done + file.size
            with destination(file.name, stack) as output:
                while done < end:
                    chunk = (await _next(events)).chunk
                    output.write(chunk)
                    hashed.update(chunk)
                    progress(Progress("receiving", done := done + len(chunk), total))
            if hashed.hexdigest() != file.digest:
                raise Internal(f"{file.name} did not arrive as the compiler wrote it")


async def _next(events: AsyncGenerator[Any]) -> Any:
    if (event := await anext(events, None)) is None:
        raise Internal("the daemon ended the call before it had sent the result")
    return event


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
        destination = into_folder(path.parent, overwrite=overwrite)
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
        destination = into_memory(data := io.BytesIO())
        await self._compile(source, request, destination, progress or ignore, timeout)
        return data.getvalue()

    async def cache_entries(self, *, timeout: float | None = None) -> list[CacheEntry]:
        """The compiled models on the daemon's disk, most recently used first."""
        request = cache_pb2.ListCacheEntriesRequest()
        return _entries(await self._call(request, timeout))

    async def verify_cache(self, *, timeout: float | None = None) -> list[CacheEntry]:
        """Checksum every entry. The damaged ones come back with a `problem`, and are deleted."""
        request = cache_pb2.VerifyCacheRequest()
        return _entries(await self._call(request, timeout))

    async def prune_cache(
        self, max_size: Size | None = None, *, timeout: float | None = None
    ) -> list[CacheEntry]:
        """Delete the entries that no model can use, or the oldest until the rest fit a size."""
        request = build(cache_pb2.PruneCacheRequest, max_size=arguments.size(max_size))
        return _entries(await self._call(request, timeout))

    async def _compile(
        self,
        source: sources.ModelSource,
        request: compiler_pb2.CompileModelRequest,
        destination: Destination,
        progress: OnProgress,
        timeout: float | None,
    ) -> CompiledModel:
        found, deadline = await self._upload_model(source, progress, timeout)
        request.MergeFrom(build(type(request), files=[local.file for local in found.files]))
        return await self._channel.stream(
            lambda: [request], partial(receive, destination, progress), deadline
        )


def _entries(response: Any) -> list[CacheEntry]:
    return [read(entry, CacheEntry) for entry in response.entries]
