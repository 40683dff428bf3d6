"""One end of a lane: a Unix socket for frames, and shared memory for payloads."""

import fcntl
import math
import mmap
import os
import select
import socket
from time import perf_counter
from typing import Self, TypeVar

from msgspec import msgpack

from inferd.errors import InvalidArgument, ResourceExhausted
from inferd.units import format_size
from inferd.wire.frames import BARE, MAX_FRAME, Answer, Failure, Reply, Request, Spilled, Step
from inferd.wire.sizes import align

F = TypeVar("F")

SPIN_SECONDS = 200e-6
"""How long to poll before sleeping. Waking a thread costs more than a small model's run."""
REQUESTS: msgpack.Decoder[Request | Step | Spilled] = msgpack.Decoder(Request | Step | Spilled)
ANSWERS: msgpack.Decoder[Answer | Spilled] = msgpack.Decoder(Answer | Spilled)

_AT_ONCE = int(socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
"""With one request at a time, only a peer that never reads can fill the socket."""
_encode = msgpack.Encoder().encode
_INITIAL_SIZE = 1 << 20
_KEPT_SIZE = 32 << 20
_SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL

NOTHING = memoryview(b"")


class Arena:
    """A memfd that either end may grow and neither can shrink.

    Touching a mapping past the end of its file raises SIGBUS, so the seal is what lets the engine
    read a client's memory safely.
    """

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._remap()

    @classmethod
    def create(cls) -> Self:
        fd = os.memfd_create("inferd-lane", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.ftruncate(fd, _INITIAL_SIZE)
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, _SEALS)
            return cls(fd)
        except OSError:
            os.close(fd)
            raise

    @classmethod
    def adopt(cls, fd: int) -> Self:
        """Take over the other end's memory, if it is sealed."""
        try:
            if fcntl.fcntl(fd, fcntl.F_GET_SEALS) & _SEALS == _SEALS:  # The kernel may add one.
                return cls(fd)
        except (OSError, ValueError):
            pass
        os.close(fd)
        raise InvalidArgument("a lane's memory must be a memfd that is sealed against shrinking")

    def read(self, offset: int, size: int) -> memoryview:
        """Bytes that the other end says it wrote."""
        if not size:
            return NOTHING
        if offset + size > len(self._view):
            self._remap()
            if offset + size > len(self._view):
                raise InvalidArgument(f"{size} bytes at {offset} lie outside the lane's memory")
        return self._view[offset : offset + size]

    def reserve(self, offset: int, size: int) -> memoryview:
        """Room to write in. The file is sparse: only what is written takes memory."""
        if offset + size > len(self._view):
            if offset + size > os.fstat(self.fd).st_size:
                os.ftruncate(self.fd, 1 << (offset + size - 1).bit_length())
            self._remap()
        return self._view[offset : offset + size]

    def trim(self) -> None:
        """Give back the memory of an unusually large call."""
        if len(self._view) > _KEPT_SIZE:
            self.memory.madvise(mmap.MADV_REMOVE, _KEPT_SIZE)

    def close(self) -> None:
        """Drop the memory. The mapping goes with the last array that looks into it."""
        fd, self.fd = self.fd, -1  # First, so that a child forked meanwhile does not close it too.
        if fd >= 0:
            self._view = NOTHING
            del self.memory
            os.close(fd)

    def _remap(self) -> None:
        self.memory = mmap.mmap(self.fd, 0)
        self.memory.madvise(mmap.MADV_DONTDUMP)
        self._view = memoryview(self.memory)


class Lane:
    """Carries one request at a time. Closing it cancels that request."""

    def __init__(self, sock: socket.socket, arena: Arena, max_frame: float = math.inf) -> None:
        self._max_frame = max_frame
        self.socket = sock
        self.arena = arena
        (poller := select.poll()).register(sock, select.POLLIN)
        self.poll = poller.poll

    @classmethod
    def connect(cls, path: str, ticket: bytes, arena: Arena) -> Self:
        """Offer the engine a ticket and the memory. It answers with Welcome or Failure."""
        sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            sock.setblocking(False)
            sock.connect(path)
            sock.setblocking(True)
            socket.send_fds(sock, [ticket], [arena.fd])
        except OSError:
            sock.close()
            raise
        return cls(sock, arena)

    def send(self, frame: Request | Step | Answer | bytes, used: int = 0) -> None:
        """Send a frame. The first `used` bytes of the memory hold payloads."""
        data = frame if type(frame) is bytes else _encode(frame)
        if len(data) > MAX_FRAME:
            offset = align(used)
            self.arena.reserve(offset, len(data))[:] = data
            data = _encode(Spilled(offset, len(data)))
        self.socket.send(data, _AT_ONCE)

    def receive(self, decoder: msgpack.Decoder[F | Spilled]) -> F | bytes:
        """Wait for the next frame. Raises ConnectionError if the other end is gone."""
        data = self.socket.recv(MAX_FRAME)
        if not data:
            raise ConnectionResetError("the lane is closed")
        if data[0] == BARE:
            return data
        frame = decoder.decode(data)
        if isinstance(frame, Spilled):
            if frame.size > self._max_frame:
                raise ResourceExhausted(
                    f"the call takes {format_size(frame.size)}, which is past the daemon's "
                    "max_request_size"
                )
            frame = decoder.decode(bytes(self.arena.read(frame.offset, frame.size)))
            if isinstance(frame, Spilled):
                raise ConnectionAbortedError("a spilled frame points at another")
        return frame

    def payload(self, reply: Reply) -> memoryview:
        return self.arena.read(reply.payload_offset, reply.payload_size)

    def spin(self) -> bool:
        """Poll briefly, and say whether a frame has come."""
        poll, until = self.poll, perf_counter() + SPIN_SECONDS
        while not poll(0):
            if perf_counter() > until:
                return False
        return True

    def wait(self, timeout: float | None) -> bool:
        """Sleep until a frame comes, and say whether it did."""
        return bool(self.poll(None if timeout is None else min(timeout * 1e3, 2**31 - 1)))

    def close(self) -> None:
        self.socket.close()
        self.arena.close()


def refuse(sock: socket.socket, failure: Failure) -> None:
    """Answer a connection that is not to become a lane."""
    sock.send(_encode(failure), _AT_ONCE)
