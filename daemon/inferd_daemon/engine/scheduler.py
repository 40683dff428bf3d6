"""Deciding whose turn it is to run."""

import threading
from collections import deque


class Scheduler:
    """Lets a few calls run at once, first come first served. Each runs on its own lane's thread."""

    def __init__(self, slots: int) -> None:
        self._slots = self._free = slots
        self._lock = threading.Lock()
        self._waiting: deque[tuple[int, threading.Lock]] = deque()

    def enter(self, alone: bool) -> None:
        """Wait for a turn. A call that runs alone takes every slot."""
        needed = self._slots if alone else 1
        with self._lock:
            if self._free >= needed and not self._waiting:
                self._free -= needed
                return
            turn = threading.Lock()
            turn.acquire()
            self._waiting.append((needed, turn))
        turn.acquire()

    def leave(self, alone: bool) -> None:
        with self._lock:
            self._free += self._slots if alone else 1
            while self._waiting and self._waiting[0][0] <= self._free:
                needed, turn = self._waiting.popleft()
                self._free -= needed
                turn.release()
