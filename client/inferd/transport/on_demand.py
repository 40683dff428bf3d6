"""The files by which programs and daemons agree on who serves this user's socket."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from inferd.errors import FailedPrecondition
from inferd.transport import addresses

LIMITS = {
    "RLIMIT_CPU": "CPU time",
    "RLIMIT_AS": "memory",
    "RLIMIT_DATA": "memory",
    "RLIMIT_FSIZE": "the size of files",
}
"""A daemon must not inherit these from the program that starts it."""


def folder() -> Path:
    """That of the user's socket."""
    path = addresses.user_socket().parent
    path.mkdir(0o750, parents=True, exist_ok=True)
    if not addresses.is_own(path):
        raise FailedPrecondition(f"{path} belongs to another user; set XDG_RUNTIME_DIR to your own")
    return path


@contextmanager
def starting() -> Iterator[None]:
    """Keep other processes from starting a daemon. A forked child does not inherit this lock."""
    lock = os.open(folder() / "start.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)
