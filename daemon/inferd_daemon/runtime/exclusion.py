"""Which threads may use a device at once, to run, open or free a model.

WebGPU's models share state with no lock, and crash or hang unless they are used one at a time.
CUDA's need no lock, except while a graph is captured: onnxruntime does that in CUDA's global mode,
in which another thread that allocates or synchronises gets an error and spoils the capture.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

_exclusive = threading.RLock()
_changed = threading.Condition()
_users: list[int] = []
"""The threads that use the device, once for each use. Garbage collection can nest uses."""
_capturing = False


def using(device: str) -> AbstractContextManager[object]:
    return nullcontext() if device == "cpu" else _exclusive if device == "webgpu" else _shared()


def capturing(device: str) -> AbstractContextManager[object]:
    """Take the device alone: wait for the uses that have begun, and block new ones."""
    return _exclusive if device == "webgpu" else _alone()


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
        _changed.wait_for(lambda: not _capturing or thread in _users)
        _users.append(thread)
    try:
        yield
    finally:
        with _changed:
            _users.remove(thread)
            _changed.notify_all()


@contextmanager
def _alone() -> Iterator[None]:
    global _capturing
    thread = threading.get_ident()
    with _exclusive:
        with _changed:
            _users.append(thread)
            _capturing = True
            _changed.wait_for(lambda: _users == [thread])
        try:
            yield
        finally:
            with _changed:
                _users.remove(thread)
                _capturing = False
                _changed.notify_all()
