"""Counting the calls that are at work, on every front, so that a stop can wait for them."""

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
    def resting(self, grace: float = 0) -> Iterator[None]:
        """Mark an open stream as having no call.

        Once it has had none for `grace` seconds, a stop neither waits for it nor resumes it.
        """
        at_rest = False

        def rest() -> None:
            nonlocal at_rest
            at_rest = True
            self._leave()

        timer = asyncio.get_running_loop().call_later(grace, rest) if grace else None
        if not timer:
            rest()
        try:
            yield
        finally:
            self._working += at_rest
            if timer:
                timer.cancel()
        if at_rest:
            self.check_open()

    @property
    def is_working(self) -> bool:
        return self._working > 0

    @property
    def is_stopping(self) -> bool:
        return self._stopping

    def check_open(self) -> None:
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
