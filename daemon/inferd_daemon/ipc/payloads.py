"""A call's payload, in chunks."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

from inferd.errors import InvalidArgument
from inferd.wire.sizes import CHUNK_SIZE


def chunks_of(payload: bytes | memoryview) -> AsyncIterator[bytes]:
    return paced(bytes(payload[at : at + CHUNK_SIZE]) for at in range(0, len(payload), CHUNK_SIZE))


async def paced(chunks: Iterable[bytes]) -> AsyncIterator[bytes]:
    """Other tasks run between the chunks, so that copying a large payload stalls none."""
    for number, chunk in enumerate(chunks):
        if number:
            await asyncio.sleep(0)
        yield chunk


async def chunks_of_file(path: Path) -> AsyncIterator[bytes]:
    with path.open("rb") as file:
        while chunk := await asyncio.to_thread(file.read, CHUNK_SIZE):
            yield chunk


async def fill(payload: memoryview, chunks: AsyncIterator[bytes]) -> None:
    filled = 0
    while filled < len(payload):
        chunk = await _next(chunks, filled, len(payload))
        payload[filled : filled + len(chunk)] = chunk
        filled += len(chunk)


async def spool(chunks: AsyncIterator[bytes], size: int, path: Path) -> None:
    with path.open("wb") as file:
        while file.tell() < size:
            await asyncio.to_thread(file.write, await _next(chunks, file.tell(), size))


async def _next(chunks: AsyncIterator[bytes], received: int, size: int) -> bytes:
    chunk = await anext(chunks, None)
    if chunk is None or received + len(chunk) > size:
        raise InvalidArgument(f"the chunks of a call do not add up to its payload_size of {size}")
    return chunk
