"""Waiting in an event loop. It stands apart so that the blocking client need not import asyncio."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from inferd.transport.waiting import Chore, Deadline, Event, time_left

T = TypeVar("T")


class AsyncioWaiter:
    may_spin = False

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        """The one in which it last waited, for a finalizer on another thread to find."""
        self._chores: set[asyncio.Task[None]] = set()

    async def until_ready(
        self, sock: socket.socket, deadline: Deadline, *, to_write: bool = False
    ) -> bool:
        if (fd := sock.fileno()) < 0:
            return True
        loop = self._loop = asyncio.get_running_loop()
        ready: asyncio.Future[bool] = loop.create_future()

        def settle(outcome: bool) -> None:
            if not ready.done():
                ready.set_result(outcome)

        left = time_left(deadline)
        timer = None if left is None else loop.call_later(left, settle, False)
        loop.add_reader(fd, settle, True)
        if to_write:
            loop.add_writer(fd, settle, True)
        try:
            return await ready
        finally:
            loop.remove_reader(fd)
            if to_write:
                loop.remove_writer(fd)
            if timer:
                timer.cancel()

    def event(self) -> Event:
        return asyncio.Event()

    async def until_set(self, event: asyncio.Event, deadline: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(time_left(deadline)):
                await event.wait()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def offload(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    def later(self, seconds: float, chore: Chore) -> None:
        def start() -> None:
            self._chores.add(task := asyncio.create_task(chore()))
            task.add_done_callback(self._chores.discard)

        with suppress(RuntimeError):  # The loop is closed.
            if self._loop:
                self._loop.call_soon_threadsafe(self._loop.call_later, seconds, start)
