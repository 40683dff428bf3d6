"""Streams of requests that are a head and then chunks."""

from collections.abc import AsyncIterator
from typing import Any

from inferd.errors import InvalidArgument


async def head_and_chunks(parts: AsyncIterator[Any]) -> tuple[Any, AsyncIterator[bytes]]:
    first = await anext(parts := aiter(parts), None)
    if first is None or not first.HasField("head"):
        raise InvalidArgument("a call must begin with a head")
    return first.head, (part.chunk async for part in parts)
