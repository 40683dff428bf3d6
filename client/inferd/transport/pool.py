"""A bounded pool of lanes or of streams, each of which carries one call at a time."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from concurrent.futures import Future
from typing import Generic, Protocol, TypeVar

from inferd.errors import timed_out
from inferd.transport.connection import Connection, time_left

POOL_SIZE = 32
_KEPT_FREE = 8


class Link(Protocol):
    def close(self) -> None: ...


L = TypeVar("L", bound=Link)


class Pool(ABC, Generic[L]):
    """Past `POOL_SIZE` calls at once, they wait in turn."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()
        self._idle: deque[L] = deque()
        self._all: set[L] = set()
        self._waiters: deque[Future[L | None]] = deque()
        """Each is handed a link, or None for the room to open one."""
        self._room = POOL_SIZE
        self._closed = False

    def take_idle(self) -> L | None:
        """The one used last, whose other end is the likeliest to be awake."""
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def has_plenty(self) -> bool:
        """Whoever holds some already takes no more without this, or all might wait for ever."""
        return self._room + len(self._idle) > _KEPT_FREE

    async def acquire(self, deadline: float | None) -> L | None:
        """An idle link or a new one, or None if none can be opened."""
        turn: Future[L | None] = Future()
        turn.set_running_or_notify_cancel()
        try:
            # Queue first and look second, so that a release in between is not missed.
            self._waiters.append(turn)
            self._hand_out()
            if not turn.done():
                await self._connection.transport.wait(turn, time_left(deadline))
            if not turn.done():
                raise timed_out()
        except BaseException:
            self._leave_queue(turn)
            raise
        if link := turn.result():
            return link
        try:
            if not self._closed and (link := await self._open(deadline)):
                self._all.add(link)
        finally:
            if link is None:
                self._make_room()
        return link

    def release(self, link: L) -> None:
        self._idle.append(link)
        if self._closed:
            self.discard_idle()
        elif self._waiters:
            self._hand_out()

    def discard(self, link: L) -> None:
        """Which cancels its call, if it has one."""
        with self._lock:
            self._all.discard(link)
        link.close()
        self._make_room()

    def discard_idle(self) -> None:
        while link := self.take_idle():
            self.discard(link)

    def close(self) -> None:
        self._closed = True
        self.discard_idle()

    def close_in_child(self) -> None:
        """After a fork, only forget them: ending a stream would reset the parent's."""
        self._closed, self._lock = True, threading.Lock()  # A thread of the parent may hold it.
        self._idle.clear()
        self._waiters.clear()

    @abstractmethod
    async def _open(self, deadline: float | None) -> L | None: ...

    def _hand_out(self) -> None:
        """A waiter that was merely woken would lose each link to the caller that released it."""
        with self._lock:
            while self._waiters and ((link := self.take_idle()) or self._room):
                self._room -= link is None
                self._waiters.popleft().set_result(link)

    def _make_room(self) -> None:
        with self._lock:
            self._room += 1
        self._hand_out()

    def _leave_queue(self, turn: Future[L | None]) -> None:
        with self._lock:
            if not turn.done():
                self._waiters.remove(turn)
                return
        if link := turn.result():
            self.release(link)
        else:
            self._make_room()
