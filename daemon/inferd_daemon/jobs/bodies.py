"""A job's inputs or outputs, as they are stored. A large payload has a file of its own."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterable, Set
from pathlib import Path
from typing import NamedTuple

import xxhash
from msgspec import Struct, msgpack

from inferd.errors import Internal
from inferd.wire.frames import Value
from inferd.wire.sizes import CHUNK_SIZE
from inferd_daemon.ipc import payloads
from inferd_daemon.storage import disk


class Head(Struct, frozen=True):
    values: dict[str, Value]
    payload_size: int
    outputs: list[str] | None = None
    """The outputs that a job asks for."""


class Body(NamedTuple):
    head: bytes
    payload: bytes
    file: str
    """The name of the payload's file, if it is too large for the database."""
    checksum: str
    """The checksum of the head and the payload."""


class Bodies:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(exist_ok=True)

    async def write(self, head: Head, chunks: AsyncIterator[bytes]) -> Body:
        """Store a body. A file is flushed on return, and the caller deletes it if unused."""
        hashed = xxhash.xxh3_128(encoded := msgpack.encode(head))
        if head.payload_size <= CHUNK_SIZE:
            await payloads.fill(memoryview(payload := bytearray(head.payload_size)), chunks)
            hashed.update(payload)
            return Body(encoded, bytes(payload), "", hashed.hexdigest())
        path = self._folder / secrets.token_hex(16)
        try:
            await payloads.spool(_hashing(chunks, hashed), head.payload_size, path)
            await asyncio.to_thread(disk.sync, path)
            await asyncio.to_thread(disk.sync, self._folder)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        return Body(encoded, b"", path.name, hashed.hexdigest())

    def read(self, body: Body) -> tuple[Head, AsyncIterator[bytes]]:
        """Read a body. If it is damaged, an error is raised before its last chunk is yielded."""
        if not body.file:
            _check(xxhash.xxh3_128(body.head + body.payload), body)
        head = msgpack.decode(body.head, type=Head)
        chunks = self._file_chunks(body, head.payload_size)
        return head, chunks if body.file else payloads.chunks_of(body.payload)

    def delete(self, files: Iterable[str]) -> None:
        for file in filter(None, files):
            (self._folder / file).unlink(missing_ok=True)

    def sweep(self, used: Set[str]) -> None:
        """Delete what a crash left between a file and the commit that names or drops it."""
        self.delete([path.name for path in self._folder.iterdir() if path.name not in used])

    async def _file_chunks(self, body: Body, size: int) -> AsyncIterator[bytes]:
        hashed = xxhash.xxh3_128(body.head)
        try:
            with (self._folder / body.file).open("rb") as file:
                for start in range(0, size, CHUNK_SIZE):
                    hashed.update(chunk := await asyncio.to_thread(file.read, CHUNK_SIZE))
                    if start + CHUNK_SIZE >= size:
                        _check(hashed, body)
                    yield chunk
        except FileNotFoundError:
            raise Internal("the file that held the job's data is gone") from None


async def _hashing(chunks: AsyncIterator[bytes], hashed: xxhash.xxh3_128) -> AsyncIterator[bytes]:
    async for chunk in chunks:
        hashed.update(chunk)
        yield chunk


def _check(hashed: xxhash.xxh3_128, body: Body) -> None:
    if hashed.hexdigest() != body.checksum:
        raise Internal("the job's data was damaged on the daemon's disk")
