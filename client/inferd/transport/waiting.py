"""Deadlines, and the two ways to wait: blocking a thread, or suspending a task.

The library is written once, as coroutines that wait only through a `Waiter`. The blocking waiter
never suspends, so the blocking client runs those coroutines to their end with no event loop.
"""

import _thread
import functools
import os
import select
import socket
import threading
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from contextlib import suppress
from typing import Any, Concatenate, ParamSpec, Protocol, TypeAlias, TypeVar

from inferd.errors import InvalidArgument

P = ParamSpec("P")
T = TypeVar("T")
Deadline: TypeAlias = float | None
"""A moment on the monotonic clock, or None for never."""
Chore: TypeAlias = Callable[[], Coroutine[Any, Any, None]]

_LONGEST_POLL_MS = 2**31 - 1


def deadline_after(timeout: float | None) -> Deadline:
    if timeout is None:
        return None
    if not (isinstance(timeout, int | float) and timeout >= 0):
        raise InvalidArgument(f"a timeout is a number of seconds, not {timeout!r}")
    return time.monotonic() + timeout if timeout < 1e9 else None


def time_left(deadline: Deadline) -> float | None:
    return None if deadline is None else max(deadline - time.monotonic(), 0.0)


def within(seconds: float, deadline: Deadline) -> float:
    """The moment so many seconds from now, or the deadline if that is sooner."""
    return min(time.monotonic() + seconds, float("inf") if deadline is None else deadline)


class Event(Protocol):
    def set(self) -> None: ...


class Waiter(Protocol):
    may_spin: bool
    """Whether a caller may poll briefly before it sleeps."""

    async def until_ready(
        self, sock: socket.socket, deadline: Deadline, *, to_write: bool = False
    ) -> bool:
        """Wait until a socket can be read, or with `to_write` written. False if time runs out."""

    def event(self) -> Event: ...

    async def until_set(self, event: Any, deadline: float) -> None: ...

    async def sleep(self, seconds: float) -> None: ...

    async def offload(self, work: Callable[[], T]) -> T:
        """Do work that blocks."""

    def later(self, seconds: float, chore: Chore) -> None:
        """Do something in the background. This is safe on any thread, and in a finalizer."""


class _ThreadEvent:
    """For one wait. Unlike a `threading.Event`, a signal's handler can set it at any moment."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.lock.acquire()

    def set(self) -> None:
        self.lock.release()


class BlockingWaiter:
    def __init__(self) -> None:
        self.may_spin = len(os.sched_getaffinity(0)) > 1

    async def until_ready(
        self, sock: socket.socket, deadline: Deadline, *, to_write: bool = False
    ) -> bool:
        return is_ready(sock, time_left(deadline), to_write=to_write)

    def event(self) -> Event:
        return _ThreadEvent()

    async def until_set(self, event: _ThreadEvent, deadline: float) -> None:
        event.lock.acquire(timeout=max(deadline - time.monotonic(), 0))

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def offload(self, work: Callable[[], T]) -> T:
        return work()

    def later(self, seconds: float, chore: Chore) -> None:
        def run() -> None:
            time.sleep(seconds)
            finish(chore())

        # `Thread.start` takes locks, which a finalizer may find its own thread holding.
        with suppress(RuntimeError):  # The interpreter is ending.
            _thread.start_new_thread(run, ())


def is_ready(sock: socket.socket, timeout: float | None, *, to_write: bool = False) -> bool:
    """A closed socket counts as ready, so that its next use raises the error."""
    if sock.fileno() < 0:
        return True
    poll = select.poll()
    poll.register(sock, select.POLLIN | select.POLLOUT if to_write else select.POLLIN)
    return bool(poll.poll(None if timeout is None else min(timeout * 1e3, _LONGEST_POLL_MS)))


def finish(call: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that waits only through a `BlockingWaiter`."""
    try:
        call.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("a call of the blocking client suspended")


def blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """Turn a coroutine method into one for a wrapper, whose `_calls` is the object it wraps."""

    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(method(self._calls, *args, **kwargs))

    return call


def iterate(items: AsyncGenerator[T]) -> Generator[T]:
    """As `finish`, for a generator."""
    try:
        with suppress(StopAsyncIteration):
            while True:
                yield finish(items.asend(None))
    finally:
        finish(items.aclose())
