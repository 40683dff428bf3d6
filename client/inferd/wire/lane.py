"""One end of a lane: a Unix socket for frames, and shared memory for payloads."""

import asyncio
import select
import socket
from contextlib import suppress
from time import perf_counter
from typing import Self, TypeVar

from msgspec import msgpack

from inferd.wire.arena import Arena
from inferd.wire.codec import align
from inferd.wire.frames import Answer, Failure, Reply, Request, Spilled
from inferd.wire.mailbox import SIZE, Mailbox

SPIN_SECONDS = 200e-6
"""How long to poll before sleeping. Waking a thread costs more than a small model's run."""

_MAX_FRAME = 1 << 16
_NO_MAILBOX = Mailbox(memoryview(bytearray(SIZE)))
_AT_ONCE = int(socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
"""With one request at a time, only a peer that never reads can fill the socket."""
_encode = msgpack.Encoder().encode

REQUESTS: msgpack.Decoder[Request | Spilled] = msgpack.Decoder(Request | Spilled)
ANSWERS: msgpack.Decoder[Answer | Spilled] = msgpack.Decoder(Answer | Spilled)

F = TypeVar("F")


class Lane:
    """Carries one request at a time. Closing it cancels that request."""

    def __init__(self, sock: socket.socket, arena: Arena, *, in_engine: bool = False) -> None:
        self.socket = sock
        self.arena = arena
        self._poll = select.poll()
        self._poll.register(sock, select.POLLIN)
        boxes = arena.to_engine, arena.to_client
        self._inbox, self._outbox = boxes if in_engine else boxes[::-1]
        self._sent = self._received = 0
        self._early: bytes | None = None
        """The next frame, from the mailbox."""
        self._twins = 0
        """The frames in the socket that have come by the mailbox already."""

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

    def send(self, frame: Request | Answer, used: int = 0) -> None:
        """Send a frame. The first `used` bytes of the memory hold payloads."""
        data = _encode(frame)
        self._sent += 1
        if len(data) > _MAX_FRAME:
            offset = align(used)
            self.arena.reserve(offset, len(data))[:] = data
            data = _encode(Spilled(offset, len(data)))
        elif not used:
            self._outbox.post(self._sent, data)
        self.socket.send(data, _AT_ONCE)

    def receive(self, decoder: msgpack.Decoder[F | Spilled]) -> F:
        """Wait for the next frame. Raises ConnectionError if the other end is gone."""
        if data := self._early:
            self._early = None
        else:
            while self._twins:
                self._drop_twin()
            data = self.socket.recv(_MAX_FRAME)
        self._received += 1
        if not data:
            raise ConnectionResetError("the lane is closed")
        frame = decoder.decode(data)
        if isinstance(frame, Spilled):
            frame = decoder.decode(bytes(self.arena.read(frame.offset, frame.size)))
            if isinstance(frame, Spilled):
                raise ConnectionAbortedError("a spilled frame points at another")
        return frame

    def payload(self, reply: Reply) -> memoryview:
        return self.arena.read(reply.payload_offset, reply.payload_size)

    def spin(self) -> bool:
        """Poll briefly, and say whether a frame has come."""
        poll, collect, until = self._poll.poll, self._inbox.collect, perf_counter() + SPIN_SECONDS
        if self._twins and poll(0):
            self._drop_twin()
        while not (early := collect(self._received + 1)):
            if poll(0):  # Which also lets other threads have the GIL.
                if not self._twins:
                    return True
                self._drop_twin()
            elif perf_counter() > until:
                return False
        self._early = early
        self._twins += 1
        return True

    def wait(self, timeout: float | None) -> bool:
        """Sleep until a frame comes, and say whether it did."""
        while self._poll.poll(None if timeout is None else min(timeout * 1e3, 2**31 - 1)):
            if not self._twins:
                return True
            self._drop_twin()
        return False

    async def readable(self) -> None:
        """Wait for a frame without blocking the event loop."""
        loop = asyncio.get_running_loop()
        ready = asyncio.Event()
        fd = self.socket.fileno()
        loop.add_reader(fd, ready.set)
        try:
            while await ready.wait() and not self.wait(0):
                ready.clear()
        finally:
            loop.remove_reader(fd)

    def close(self) -> None:
        self.socket.close()
        self.arena.close()
        self._inbox = self._outbox = _NO_MAILBOX  # Which would keep the memory mapped.

    def _drop_twin(self) -> None:
        self._twins -= 1
        with suppress(ConnectionError):  # Whoever reads on finds the lane closed.
            self.socket.recv(1)


def refuse(sock: socket.socket, failure: Failure) -> None:
    """Answer a connection that is not to become a lane."""
    sock.send(_encode(failure), _AT_ONCE)
