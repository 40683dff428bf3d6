"""BlobService."""

from collections.abc import AsyncIterator
from typing import Any

from inferd.errors import InvalidArgument
from inferd.v1 import blobs_pb2 as pb
from inferd.v1 import blobs_pb2_grpc
from inferd_daemon import memory
from inferd_daemon.models.blobs import Blobs


class BlobService(blobs_pb2_grpc.BlobServiceServicer):
    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs

    async def FindMissingBlobs(
        self, request: pb.FindMissingBlobsRequest, context: Any
    ) -> pb.FindMissingBlobsResponse:
        return pb.FindMissingBlobsResponse(digests=self._blobs.missing(request.digests))

    async def UploadBlob(
        self, parts: AsyncIterator[pb.UploadBlobRequest], context: Any
    ) -> pb.UploadBlobResponse:
        parts = aiter(parts)
        if (first := await anext(parts, None)) is None:
            raise InvalidArgument("an upload begins with the file's digest and size")

        async def chunks() -> AsyncIterator[bytes]:
            yield first.chunk
            async for part in parts:
                yield part.chunk

        await self._blobs.receive(first.digest, first.size, chunks())
        memory.give_back()
        return pb.UploadBlobResponse()
