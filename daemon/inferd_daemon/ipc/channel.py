"""Messages between the daemon and a child, over a stream socket: a length, then MessagePack."""

import socket
import struct
import threading
from collections.abc import Callable
from typing import Any

from msgspec import Struct, msgpack

from inferd import errors
from inferd_daemon.logs import log

LENGTH = struct.Struct("<I")


def frame(message: object) -> bytes:
    data = msgpack.encode(message)
    return LENGTH.pack(len(data)) + data


class Channel:
    """A child's end. Any thread may send, and one receives."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._reader = sock.makefile("rb")
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        with self._sending:
            self._socket.sendall(frame(message), socket.MSG_NOSIGNAL)

    def receive(self, kind: Any) -> Any:
        """The next message. Raises EOFError once the daemon has hung up."""
        return msgpack.decode(self._read(*LENGTH.unpack(self._read(LENGTH.size))), type=kind)

    def _read(self, size: int) -> bytes:
        try:
            data = self._reader.read(size)
        except ConnectionError:
            raise EOFError from None
        if len(data) < size:
            raise EOFError
        return data


class Outcome(Struct, tag=True):
    id: int
    result: bytes = b""
    error: tuple[str, str] | None = None

    def unwrap(self, kind: Any) -> Any:
        """Decode the result as a `kind`, or raise the child's error."""
        if self.error:
            raise errors.from_reason(*self.error)
        return msgpack.decode(self.result, type=kind)


def attempt(work: Callable[[], object], id: int = 0) -> Outcome:
    try:
        return Outcome(id, msgpack.encode(work()))
    except Exception as exception:
        error = explain(exception)
        return Outcome(id, error=(error.reason, str(error)))


def explain(exception: Exception) -> errors.Error:
    """The error to give a caller. An expected failure passes quietly, and a bug is logged."""
    if isinstance(exception, errors.Error):
        return exception
    if isinstance(exception, MemoryError):
        return errors.ResourceExhausted("the daemon's machine is out of memory")
    if isinstance(exception, OSError) and "space" in (exception.strerror or ""):
        return errors.ResourceExhausted(f"the daemon's disk is full: {exception.strerror}")
    log.error("unexpected error", exc_info=exception)
    return errors.Internal(f"{type(exception).__name__}: {exception}")
