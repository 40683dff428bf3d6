"""Sending a model's files, unless the daemon has them."""

from collections.abc import Iterator
from functools import partial

from inferd.calls.connection import Connection
from inferd.calls.progress import OnProgress
from inferd.sources import LocalFile
from inferd.types import Progress
from inferd.v1 import blobs_pb2
from inferd.wire.codec import CHUNK_SIZE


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
