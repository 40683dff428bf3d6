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
    def resting(self, grace: float = 0) -> Iterator[None]:
        """For a stream that is open but has no call.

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
