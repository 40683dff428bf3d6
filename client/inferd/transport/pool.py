"""The one pool of connections. It is bounded, closes what is idle, and starts afresh in a fork."""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from inferd.errors import Error, timed_out
from inferd.transport.connections import Link, NoDescriptors
from inferd.transport.waiting import Deadline, Event, Waiter

L = TypeVar("L", bound=Link)

POOL_SIZE = 32
_RESERVE = 8
_SWEEP_SECONDS = 1.0
_IDLE_SECONDS, _LARGE_IDLE_SECONDS = 30.0, 2.0


class _Claim(Generic[L]):
    """A caller's place in the queue. It is granted an idle link, or the room to open one."""

    def __init__(self, event: Event) -> None:
        self.event, self.is_granted = event, False
        self.link: L | None = None


class Pool(Generic[L]):
    """Past `size` calls at once, they wait in order. Of idle links, it keeps one small one."""

    _room: int
    """How many more links may be opened."""
    _withheld: int
    """Room that comes back once a descriptor is free."""
    _is_sweeping: bool

    def __init__(self, waiter: Waiter, size: int = POOL_SIZE, *, expires: bool = True) -> None:
        self._waiter, self._size, self._expires = waiter, size, expires
        self._closed_with: Error | None = None
        self._empty()
        _POOLS.add(self)

    def take_idle(self) -> L | None:
        """The link used last, whose other end is the likeliest to be awake. This takes no lock."""
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def has_plenty(self) -> bool:
        """A caller that holds links must take no more without this, or all might wait for ever."""
        return self._room + len(self._idle) > _RESERVE

    async def acquire(
        self, open_link: Callable[[], Awaitable[L]], deadline: Deadline, *, may_wait: bool = True
    ) -> L:
        """An idle link or a new one. With no descriptor left, it waits for one that is in use."""
        while not (link := await self._wait_for_room(deadline)):
            try:
                self.check_open()
                link = await open_link()
            except BaseException as failure:
                with self._lock:
                    is_shrunk = isinstance(failure, NoDescriptors) and may_wait and self._all
                    self._withheld += bool(is_shrunk)
                if is_shrunk:
                    continue
                self._make_room()
                raise
            with self._lock:
                self._all.add(link)
            break
        if self._closed_with:
            self.discard(link)
            self.check_open()
        return link

    def release(self, link: L) -> None:
        if link not in self._all:  # It was in use at a fork.
            return
        if link.is_large:
            link.trim()
        link.idle_since = time.monotonic()
        self._idle.append(link)
        if self._closed_with:
            self.discard_idle()
        elif self._claims:
            self._grant()
        elif (len(self._all) > 1 or link.is_large) and self._expires and not self._is_sweeping:
            self._is_sweeping = True
            self._waiter.later(_SWEEP_SECONDS, self._sweep)

    def discard(self, link: L) -> None:
        """Close a link, which cancels its call if it has one."""
        with self._lock:
            if link in self._all:
                self._all.remove(link)
                self._room, self._withheld = self._room + 1 + self._withheld, 0
        link.interrupt()  # Which works even if a child has a copy of the socket.
        link.close()
        self._grant()

    def discard_idle(self) -> None:
        while link := self.take_idle():
            self.discard(link)

    def close(self, error: Error) -> None:
        """Interrupt the calls under way. From now on, `acquire` raises this error."""
        self._closed_with = error
        self.discard_idle()
        with self._lock:
            for link in self._all:
                link.interrupt()

    @property
    def is_closed(self) -> bool:
        return self._closed_with is not None

    def error(self) -> Error:
        """A fresh copy of the error that it was closed with."""
        assert self._closed_with
        return type(self._closed_with)(str(self._closed_with))

    def check_open(self) -> None:
        if self._closed_with:
            raise self.error() from None

    def _empty(self) -> None:
        self._lock = threading.Lock()
        self._all: set[L] = set()
        self._idle: deque[L] = deque()
        self._claims: deque[_Claim[L]] = deque()
        self._room, self._withheld, self._is_sweeping = self._size, 0, False

    async def _wait_for_room(self, deadline: Deadline) -> L | None:
        # Queue first and look second, so that a release in between is not missed.
        self._claims.append(claim := _Claim[L](self._waiter.event()))
        try:
            self._grant()
            if not claim.is_granted:
                await self._waiter.until_set(claim.event, deadline)
            if not claim.is_granted:
                raise timed_out()
        except BaseException:
            self._withdraw(claim)
            raise
        return claim.link

    def _grant(self) -> None:
        """A caller that was merely woken would lose each link to the one that released it."""
        with self._lock:
            while self._claims and ((link := self.take_idle()) or self._room):
                self._room -= link is None
                claim = self._claims.popleft()
                claim.link, claim.is_granted = link, True
                claim.event.set()

    def _make_room(self) -> None:
        with self._lock:
            self._room += 1
        self._grant()

    def _withdraw(self, claim: _Claim[L]) -> None:
        with self._lock:
            if not claim.is_granted:
                return self._claims.remove(claim)
        return self.release(claim.link) if claim.link else self._make_room()

    async def _sweep(self) -> None:
        now = time.monotonic()
        for link in self._idle.copy():
            limit = _LARGE_IDLE_SECONDS if link.is_large else _IDLE_SECONDS
            if now - link.idle_since > limit and (link.is_large or len(self._all) > 1):
                try:
                    self._idle.remove(link)
                except ValueError:  # A caller has just taken it.
                    continue
                self.discard(link)
        self._is_sweeping = False
        if self._idle and (len(self._all) > 1 or any(each.is_large for each in self._idle.copy())):
            self._is_sweeping = True
            self._waiter.later(_SWEEP_SECONDS, self._sweep)


_POOLS = weakref.WeakSet[Pool[Any]]()


def _forget_inherited() -> None:
    """The links are closed by now, and threads that held the locks or waited do not exist here."""
    for pool in _POOLS:
        pool._empty()


os.register_at_fork(after_in_child=_forget_inherited)
