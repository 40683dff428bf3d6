"""Counting the RPCs that are at work, which a stop waits for."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from inferd.errors import Unavailable


class Activity:
    def __init__(self) -> None:
        self._working = 0
        self._stopping = False
        self._idle = asyncio.Event()

    @contextmanager
    def working(self) -> Iterator[None]:
        self._working += 1
        try:
            yield
        finally:
            self._leave()

    @contextmanager
    def resting(self) -> Iterator[None]:
        """For a stream that is open but has no call. A stop neither waits for it nor resumes it."""
        self._leave()
        try:
            yield
        finally:
            self._working += 1
        if self._stopping:
            raise Unavailable("the daemon is stopping")

    async def wind_down(self) -> None:
        self._stopping = True
        if self._working:
            await self._idle.wait()

    def _leave(self) -> None:
        self._working -= 1
        if self._stopping and not self._working:
            self._idle.set()
