"""Telling a caller how a long call is getting on."""

from collections.abc import AsyncGenerator, Callable
from typing import Any, TypeAlias, TypeVar

from inferd.errors import Internal
from inferd.types import Progress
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
