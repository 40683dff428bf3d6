"""Holding off a fork for a moment.

Python's imports, the resolver and OpenSSL take locks that nothing resets in a child. If another
thread held one at the fork, the child would wait for it for ever. So the library does such work in
`with no_fork:`, and a fork waits until the other threads have left those blocks.
"""

# concurrent.futures and logging take locks at a fork. Imported first, they take them after the
# wait, and no late import can add their hooks half-way through a fork.
import concurrent.futures.thread  # noqa: F401
import importlib
import logging  # noqa: F401
import os
import threading
from types import ModuleType

_LONGEST_WAIT_SECONDS = 10.0
"""The thread that forks may itself hold a lock that the others need."""


class _NoFork:
    def __init__(self) -> None:
        self._inside: list[int] = []
        self._reset()
        os.register_at_fork(
            before=self._before, after_in_parent=self._after, after_in_child=self._reset
        )

    def __enter__(self) -> None:
        thread = threading.get_ident()
        with self._changed:
            while self._forks and thread not in self._inside and thread not in self._forks:
                self._changed.wait()
            self._inside.append(thread)

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._inside.remove(threading.get_ident())
            self._changed.notify_all()

    def _before(self) -> None:
        with self._changed:
            self._forks.append(threading.get_ident())
            self._changed.wait_for(lambda: {*self._inside} <= {*self._forks}, _LONGEST_WAIT_SECONDS)

    def _after(self) -> None:
        with self._changed:
            self._forks.remove(threading.get_ident())
            self._changed.notify_all()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._forks: list[int] = []
        self._inside = [thread for thread in self._inside if thread == threading.get_ident()]


no_fork = _NoFork()


def late_import(name: str) -> ModuleType:
    """Import a module that most programs never need, and that would slow the start of each."""
    with no_fork:
        return importlib.import_module(name)
