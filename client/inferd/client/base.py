"""What the calls of every resource share: the channel, uploads, and reports of progress."""

from collections.abc import AsyncGenerator, Callable, Iterator
from functools import partial
from typing import Any, TypeAlias, TypeVar

from inferd import sources
from inferd.errors import Internal
from inferd.sources import LocalFile
from inferd.transport.channel import Channel
from inferd.transport.waiting import Deadline, deadline_after
from inferd.types import Progress
from inferd.v1 import blobs_pb2
from inferd.wire.messages import read
from inferd.wire.sizes import CHUNK_SIZE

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
    channel: Channel, files: list[LocalFile], progress: OnProgress, deadline: Deadline
) -> None:
    by_digest = {local.file.digest: local for local in files}
    request = blobs_pb2.FindMissingBlobsRequest(digests=by_digest)
    response = await channel.call(request, deadline)
    missing = [by_digest[digest] for digest in response.digests]
    total, before = sum(local.file.size for local in missing), 0

    def chunks(local: LocalFile, done: int) -> Iterator[blobs_pb2.UploadBlobRequest]:
        yield blobs_pb2.UploadBlobRequest(digest=local.file.digest, size=local.file.size)
        with local.open() as file:
            while chunk := file.read(CHUNK_SIZE):
                yield blobs_pb2.UploadBlobRequest(chunk=chunk)
                done += len(chunk)
                progress(Progress("sending", done, total))

    for local in missing:
        await channel.stream(partial(chunks, local, before), anext, deadline)
        before += local.file.size


class Base:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    async def _call(self, request: Any, timeout: float | None) -> Any:
        return await self._channel.call(request, deadline_after(timeout))

    async def _call_once(self, request: Any, timeout: float | None) -> Any:
        return await self._channel.call_once(request, deadline_after(timeout))

    async def _upload_model(
        self, source: sources.ModelSource, progress: OnProgress, timeout: float | None
    ) -> tuple[sources.Source, float | None]:
        """See that the daemon has a model's files. The deadline runs from when they are found."""
        found = await self._channel.waiter.offload(lambda: sources.resolve(source))
        deadline = deadline_after(timeout)
        await upload_missing(self._channel, found.files, progress, deadline)
        return found, deadline
