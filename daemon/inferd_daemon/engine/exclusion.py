"""Keeping other work off a GPU while a CUDA graph is captured.

onnxruntime captures in CUDA's global mode. Meanwhile another thread that allocates or synchronises
gets an error, and spoils the capture too.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_changed = threading.Condition()
_users = 0
_capturing = False


@contextmanager
def shared() -> Iterator[None]:
    """For any use of the device. It must not be nested."""
    global _users
    with _changed:
        _changed.wait_for(lambda: not _capturing)
        _users += 1
    try:
        yield
    finally:
        with _changed:
            _users -= 1
            _changed.notify_all()


@contextmanager
def alone() -> Iterator[None]:
    """Waits for the uses that have begun, and holds back new ones."""
    global _capturing
    with _changed:
        _changed.wait_for(lambda: not _capturing)
        _capturing = True
        _changed.wait_for(lambda: not _users)
    try:
        yield
    finally:
        with _changed:
            _capturing = False
            _changed.notify_all()
