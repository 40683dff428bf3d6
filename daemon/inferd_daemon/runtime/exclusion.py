"""Which threads may use a device at once, to run, open or free a model.

WebGPU's models share state with no lock, and crash or hang unless they are used one at a time.
CUDA's need no lock, except while a graph is captured: onnxruntime does that in CUDA's global mode,
in which another thread that allocates or synchronises gets an error and spoils the capture.
A run whose kernels are timed has the device alone too.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

_exclusive = threading.RLock()
_changed = threading.Condition()
_users: list[int] = []
"""The threads that use the device, once for each use. Garbage collection can nest uses."""
_is_taken = False
_owners: set[int] = set()
"""The thread that has the device alone, and any thread that it has lent the device to."""


def using(device: str) -> AbstractContextManager[object]:
    return nullcontext() if device == "cpu" else _exclusive if device == "webgpu" else _shared()


def capturing(device: str) -> AbstractContextManager[object]:
    """Take the device alone: wait for the uses that have begun, and block new ones."""
    return _exclusive if device == "webgpu" else alone()


class DeviceObject:
    """An object that frees its attributes inside `using`, on whichever thread drops it."""

    device = "cpu"

    def __del__(self) -> None:
        with using(self.device):
            self.__dict__.clear()


@contextmanager
def _shared() -> Iterator[None]:
    thread = threading.get_ident()
    with _changed:
        _changed.wait_for(lambda: not _is_taken or thread in _users or thread in _owners)
        _users.append(thread)
    try:
        yield
    finally:
        with _changed:
            _users.remove(thread)
            _changed.notify_all()


@contextmanager
def alone(patience: float | None = None) -> Iterator[bool]:
    """Take a CUDA device alone, and yield whether the other uses ended within so many seconds.

    With `patience=0` it does not wait for another thread that has the device alone.
    """
    global _is_taken
    thread = threading.get_ident()
    if thread in _owners or not _exclusive.acquire(blocking=patience != 0):
        yield thread in _owners
        return
    try:
        with _changed:
            _users.append(thread)
            _is_taken = True
            if is_alone := _changed.wait_for(lambda: _users == [thread], patience):
                _owners.add(thread)
        yield is_alone
    finally:
        with _changed:
            _users.remove(thread)
            _owners.clear()
            _is_taken = False
            _changed.notify_all()
        _exclusive.release()


def lend(thread: int) -> None:
    """If this thread has the device alone, let another that works for it use the device too."""
    if threading.get_ident() in _owners:
        with _changed:
            _owners.add(thread)
            _changed.notify_all()
