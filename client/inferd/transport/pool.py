"""The one pool of connections. It is bounded, closes what is idle, and starts afresh in a fork.

A signal's handler or a finalizer may enter it, or raise in it, between any two lines. So it holds
busy links only weakly: one that an exception loses closes itself, and its room is free again.
"""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar
from weakref import ref

from inferd.errors import Error, timed_out
from inferd.transport.connections import Link, NoDescriptors
from inferd.transport.retries import TurnedAway
from inferd.transport.waiting import Deadline, Event, Waiter, time_left, within

L = TypeVar("L", bound=Link)

POOL_SIZE = 32
_RESERVE = 8
_RECHECK_SECONDS = 0.5
"""How often a waiting caller looks for room that nothing announced."""
_SHORTAGE_SECONDS = _SWEEP_SECONDS = 1.0
_IDLE_SECONDS, _LARGE_IDLE_SECONDS = 5.0, 2.0


class _Claim(Generic[L]):
    """A caller's place in the queue. It is granted an idle link, or the room to open one."""

    def __init__(self, event: Event) -> None:
        self.event, self.is_granted = event, False
        self.link: L | None = None


class Pool(Generic[L]):
    """Past `size` calls at once, they wait in order. Of idle links, it keeps one small one."""

    _shortage: tuple[int, float]
    """How many links there were when no more could be opened, and until when that is the limit."""
    _is_granting: bool
    _is_sweeping: bool

    def __init__(self, waiter: Waiter, size: int = POOL_SIZE, *, expires: bool = True) -> None:
        self._waiter, self._size, self.expires = waiter, size, expires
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
        return self._room() + len(self._idle) > _RESERVE

    async def acquire(
        self, open_link: Callable[[], Awaitable[L]], deadline: Deadline, *, may_wait: bool = True
    ) -> L:
        """An idle link or a new one. If no more can be opened, it waits for one that is in use."""
        link = None
        while not link:
            claim = _Claim[L](self._waiter.event())
            try:
                await self._wait(claim, deadline)
                link, claim.link = claim.link, None
                if not link:
                    self.check_open()
                    link = await open_link()
                    self._links.add(ref(link, self._links.discard))
            except (NoDescriptors, TurnedAway):
                if not (may_wait and self._links):
                    raise
                self._shortage = len(self._links) or 1, time.monotonic() + _SHORTAGE_SECONDS
            finally:
                self._withdraw(claim)
        if self._closed_with:
            self.discard(link)
            self.check_open()
        return link

    def release(self, link: L) -> None:
        if ref(link) not in self._links:  # It was in use at a fork.
            return
        if link.is_large:
            link.trim()
        link.idle_since = time.monotonic()
        self._idle.append(link)
        if self._closed_with:
            self.discard_idle()
        elif self._claims:
            self._grant()
        elif (len(self._links) > 1 or link.is_large) and self.expires and not self._is_sweeping:
            self._waiter.later(_SWEEP_SECONDS, self._sweep)
            self._is_sweeping = True

    def discard(self, link: L) -> None:
        """Close a link, which cancels its call if it has one."""
        link.interrupt()  # Which works even if a child has a copy of the socket.
        link.close()
        self._links.discard(ref(link))
        self._grant()

    def discard_idle(self) -> None:
        while link := self.take_idle():
            self.discard(link)

    def close(self, error: Error) -> None:
        """Interrupt the calls under way. From now on, `acquire` raises this error."""
        self._closed_with = error
        self.discard_idle()
        for each in self._links.copy():
            if link := each():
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
        self._lock = threading.RLock()
        self._links: set[ref[L]] = set()
        self._opening: set[ref[_Claim[L]]] = set()
        self._idle: deque[L] = deque()
        self._claims: deque[_Claim[L]] = deque()
        self._shortage, self._is_granting, self._is_sweeping = (0, 0.0), False, False

    def _room(self) -> int:
        limit, until = self._shortage
        limit = limit if time.monotonic() < until else self._size
        return limit - len(self._opening) - len(self._links)

    async def _wait(self, claim: _Claim[L], deadline: Deadline) -> None:
        self._claims.append(claim)  # First, so that a release during the look is not missed.
        self._grant()
        while not claim.is_granted:
            if time_left(deadline) == 0:
                raise timed_out()
            await self._waiter.until_set(claim.event, within(_RECHECK_SECONDS, deadline))
            self._grant()

    def _grant(self) -> None:
        """Serve claims in order. A caller that was merely woken would lose the race for a link."""
        with self._lock:
            if self._is_granting:  # This thread was interrupted here.
                return
            try:
                self._is_granting = True
                while self._claims and ((link := self.take_idle()) or self._room() > 0):
                    claim = self._claims[0]
                    if not link:
                        self._opening.add(ref(claim, self._opening.discard))
                    claim.link, claim.is_granted = link, True
                    self._claims.popleft().event.set()
            finally:
                self._is_granting = False

    def _withdraw(self, claim: _Claim[L]) -> None:
        with self._lock:
            if claim in self._claims:
                self._claims.remove(claim)
            self._opening.discard(ref(claim))
        if claim.link:
            self.release(claim.link)
        elif self._claims:
            self._grant()

    async def _sweep(self) -> None:
        now = time.monotonic()
        for link in self._idle.copy():
            limit = _LARGE_IDLE_SECONDS if link.is_large else _IDLE_SECONDS
            if now - link.idle_since > limit and (link.is_large or len(self._links) > 1):
                with suppress(ValueError):  # A caller has just taken it.
                    self._idle.remove(link)
                    self.discard(link)
        self._is_sweeping = False
        idle = self._idle.copy()
        if idle and (len(self._links) > 1 or any(link.is_large for link in idle)):
            self._is_sweeping = True
            self._waiter.later(_SWEEP_SECONDS, self._sweep)


_POOLS = weakref.WeakSet[Pool[Any]]()


def _forget_inherited() -> None:
    """The links are closed by now, and threads that held the locks or waited do not exist here."""
    for pool in _POOLS:
        pool._empty()


os.register_at_fork(after_in_child=_forget_inherited)
