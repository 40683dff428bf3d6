"""What every group of calls builds on.

Telling a caller how a long call is getting on.

Sending a model's files, unless the daemon has them.
"""

from collections.abc import AsyncGenerator, Callable, Iterator
from functools import partial
from typing import Any, TypeAlias, TypeVar

from inferd import sources
from inferd.errors import Internal
from inferd.sources import LocalFile
from inferd.transport.connection import Connection, deadline_after
from inferd.types import Progress
from inferd.v1 import blobs_pb2
from inferd.wire.codec import CHUNK_SIZE
from inferd.wire.messages import read

T = TypeVar("T")
OnProgress: TypeAlias = Callable[[Progress], object]


def ignore(progress: Progress) -> None:
    pass


async def follow(kind: type[T], progress: OnProgress, events: AsyncGenerator[Any]) -> T:
    """Pass on a stream's stages, and return the result that comes after them."""
    async for event in events:
        if not event.HasField("progress"):
            return read(event.ListFields()[0][1], kind)
        progress(read(event.progress, Progress))
    raise Internal("the daemon ended the call before its result")


async def upload_missing(
    connection: Connection, files: list[LocalFile], progress: OnProgress, deadline: float | None
) -> None:
    by_digest = {local.file.digest: local for local in files}
    request = blobs_pb2.FindMissingBlobsRequest(digests=by_digest)
    response = await connection.call(connection.blobs.FindMissingBlobs, request, deadline)
    missing = [by_digest[digest] for digest in response.digests]
    total, before = sum(local.file.size for local in missing), 0

    def chunks(local: LocalFile, done: int) -> Iterator[blobs_pb2.UploadBlobRequest]:
        yield blobs_pb2.UploadBlobRequest(digest=local.file.digest, size=local.file.size)
        with local.open() as file:
            while chunk := file.read(CHUNK_SIZE):
                yield blobs_pb2.UploadBlobRequest(chunk=chunk)
                done += len(chunk)
                progress(Progress("sending", done, total))

    async def attempt(local: LocalFile, done: int, left: float | None) -> None:
        await connection.transport.call(connection.blobs.UploadBlob, chunks(local, done), left)

    for local in missing:
        await connection.persist(partial(attempt, local, before), deadline)
        before += local.file.size


class Base:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def _call(self, method: Any, request: Any, timeout: float | None) -> Any:
        return await self._connection.call(method, request, deadline_after(timeout))

    async def _call_once(self, method: Any, request: Any, timeout: float | None) -> Any:
        return await self._connection.call_once(method, request, deadline_after(timeout))

    async def _send(
        self, source: sources.ModelSource, progress: OnProgress, timeout: float | None
    ) -> tuple[sources.Source, float | None]:
        """See that the daemon has a model's files. The deadline runs from when they are found."""
        found = await self._connection.transport.offload(lambda: sources.resolve(source))
        deadline = deadline_after(timeout)
        await upload_missing(self._connection, found.files, progress, deadline)
        return found, deadline
