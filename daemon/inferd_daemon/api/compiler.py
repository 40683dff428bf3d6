"""CompilerService."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Any

from inferd.types import Progress
from inferd.v1 import compiler_pb2 as pb
from inferd.v1 import compiler_pb2_grpc
from inferd.wire.codec import CHUNK_SIZE
from inferd.wire.messages import build, read
from inferd_daemon.api.progress import with_progress
from inferd_daemon.models.exports import Compile, Exporter


class CompilerService(compiler_pb2_grpc.CompilerServiceServicer):
    def __init__(self, exporter: Exporter, scratch: Path) -> None:
        self._exporter, self._scratch = exporter, scratch

    async def CompileModel(
        self, request: pb.CompileModelRequest, context: Any
    ) -> AsyncIterator[pb.CompileModelResponse]:
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            work = partial(self._exporter.export, read(request, Compile), Path(folder))
            async with aclosing(with_progress(work)) as events:
                async for event in events:
                    if isinstance(event, Progress):
                        yield build(pb.CompileModelResponse, progress=event)
                    else:
                        yield build(pb.CompileModelResponse, compiled=(compiled := event))
            for each in compiled.files:
                with Path(folder, each.name).open("rb") as file:
                    while chunk := await asyncio.to_thread(file.read, CHUNK_SIZE):
                        yield pb.CompileModelResponse(chunk=chunk)
