"""Receiving what the compiler wrote."""

import hashlib
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import BinaryIO, TypeAlias

from inferd import names, sources
from inferd.calls.progress import OnProgress, follow
from inferd.errors import FailedPrecondition, Internal
from inferd.files import saving
from inferd.types import CompiledModel, Progress
from inferd.v1 import compiler_pb2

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
    done, total = 0, sum(file.size for file in compiled.files)
    with ExitStack() as stack:
        for file in compiled.files:
            hashed, end = hashlib.sha256(), done + file.size
            with destination(file.name, stack) as output:
                while done < end:
                    chunk = (await _next(events)).chunk
                    output.write(chunk)
                    hashed.update(chunk)
                    progress(Progress("receiving", done := done + len(chunk), total))
            if hashed.hexdigest() != file.digest:
                raise Internal(f"{file.name} did not arrive as the compiler wrote it")
    return compiled


async def _next(
    events: AsyncGenerator[compiler_pb2.CompileModelResponse],
) -> compiler_pb2.CompileModelResponse:
    if (event := await anext(events, None)) is None:
        raise Internal("the daemon ended the compile before it had sent the result")
    return event
