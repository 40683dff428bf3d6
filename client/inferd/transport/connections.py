"""What every connection offers, and the lane, which is the quickest kind."""

import errno
import os
import socket
import weakref
from contextlib import suppress
from time import perf_counter
from typing import TYPE_CHECKING, Any, Protocol

from inferd.errors import ResourceExhausted, timed_out
from inferd.forks import no_fork
from inferd.transport.retries import Retry
from inferd.transport.waiting import Deadline, Waiter, within
from inferd.wire import mailbox
from inferd.wire.frames import Answer, Reply, Request, RunningAlone, Step, Welcome
from inferd.wire.lane import ANSWERS, NOTHING, SPIN_SECONDS, Arena, Lane
from inferd.wire.mailbox import NO_TOKEN, TOKEN

if TYPE_CHECKING:  # The daemon uses this module, and has no numpy.
    from inferd.wire.codec import Payload
    from inferd.wire.prepared import Layout, Plan

_HANDSHAKE_SECONDS = 5.0
_FAST_SECONDS = 1.5 * SPIN_SECONDS
"""An answer that came this soon, with the time to wake, would have come during a poll."""
_LARGE = 2 << 20


class Link:
    """A socket that one caller uses at a time. To close it cancels that caller's call."""

    socket: "socket.socket | None" = None
    idle_since = 0.0
    is_large = False
    """Whether it holds much memory, and so should not stay idle for long."""

    def __init__(self) -> None:
        _LINKS.add(self)

    def interrupt(self) -> None:
        """End the call that another thread or task is waiting for."""
        with suppress(OSError):
            if self.socket:
                self.socket.shutdown(socket.SHUT_RDWR)

    def trim(self) -> None:
        """Give back the memory of an unusually large call, once its answer has been read."""

    def close(self) -> None:
        if self.socket:
            self.socket.close()

    def __del__(self) -> None:
        self.close()


_LINKS = weakref.WeakSet[Link]()


def _close_inherited() -> None:
    """A child's copies would take the parent's answers, and keep its sessions open after it."""
    for link in _LINKS:
        link.close()


os.register_at_fork(after_in_child=_close_inherited)


class NoDescriptors(ResourceExhausted):
    """This process may open no more files."""


def check_descriptors(error: OSError) -> None:
    if error.errno in (errno.EMFILE, errno.ENFILE):
        raise NoDescriptors(f"cannot connect: {error.strerror}; raise `ulimit -n`") from None


class Connection(Protocol):
    """Carries a call or a session's step to an engine: a lane, or a gRPC stream."""

    async def send(self, frame: Request | Step, payload: "Payload", deadline: Deadline) -> None: ...

    async def receive(self, deadline: Deadline) -> tuple[Answer, memoryview]:
        """The answer and its payload, which is valid until the next `send`."""


async def exchange(
    connection: Connection, frame: Request | Step, payload: "Payload", deadline: Deadline
) -> tuple[Answer, memoryview]:
    await connection.send(frame, payload, deadline)
    return await connection.receive(deadline)


class LaneBroke(Retry):
    """The engine died, or had died, before it answered."""

    def __init__(self, *, was_sent: bool, ran_alone: bool = False) -> None:
        self.was_sent, self.ran_alone = was_sent, ran_alone


class LaneConnection(Link):
    """The caller's end of a lane. If the lane breaks, its memory stays, with the call's inputs."""

    _lane: Lane

    def __init__(self, waiter: Waiter) -> None:
        self._waiter = waiter
        self.may_spin = False
        """Whether to poll briefly for an answer before sleeping, which takes a core."""
        self._answers_come_fast = False
        self._token, self._token_expires = NO_TOKEN, 0.0
        self.plans: dict[int, tuple[Plan, Layout | None]] = {}
        """Those that the engine has accepted here, by number, with the layouts of their answers."""
        try:
            self.arena = Arena.create()
        except OSError as error:
            check_descriptors(error)
            raise
        super().__init__()

    async def connect(self, path: str, ticket: bytes, deadline: Deadline) -> None:
        super().close()
        try:
            with no_fork:  # A child must find the socket, to close its copy.
                self._lane = Lane.connect(path, ticket, self.arena)
                self.socket = self._lane.socket
            came = await self._waiter.until_ready(self.socket, within(_HANDSHAKE_SECONDS, deadline))
            if came and isinstance(self._lane.receive(ANSWERS), Welcome):
                return
        except OSError as error:
            check_descriptors(error)
        raise LaneBroke(was_sent=False)

    async def send(self, frame: Request | Step, payload: "Payload", deadline: Deadline) -> None:
        self.send_now(frame, payload)

    def send_now(self, frame: Request | Step, payload: "Payload | int") -> None:
        """In place of a payload, give the size of one that is in the arena already."""
        size = payload if isinstance(payload, int) else payload.size
        self._token = NO_TOKEN
        try:
            if size:
                self.is_large |= size > _LARGE
                if not isinstance(payload, int):
                    payload.write(self.arena.reserve(0, size))
            self._lane.send(frame, size)
        except OSError:
            if type(frame) is not Step:  # A session's engine may have left word of why it hung up.
                raise LaneBroke(was_sent=False) from None

    def send_bare(self, frame: bytes) -> bytes | None:
        """Send a bare frame. Returns its answer if that came at once, through the mailbox."""
        token, self._token = self._token, NO_TOKEN
        try:
            if token == NO_TOKEN or perf_counter() > self._token_expires:
                self._lane.send(frame)
                return None
            return mailbox.exchange(self._lane, token, frame)
        except OSError:
            raise LaneBroke(was_sent=False) from None

    def read_bare(self, answer: bytes) -> dict[str, Any]:
        layout = self.plans[answer[1]][1]
        assert layout
        if self.may_spin:
            self._token, self._token_expires = answer[TOKEN], perf_counter() + SPIN_SECONDS / 2
        return layout.copy(answer)

    async def receive(self, deadline: Deadline) -> tuple[Answer, memoryview]:
        answer = await self.next_answer(deadline)
        assert not isinstance(answer, bytes)
        return answer, self.payload(answer) if type(answer) is Reply else NOTHING

    def payload(self, reply: Reply) -> memoryview:
        if reply.payload_size:
            self.is_large |= reply.payload_offset + reply.payload_size > _LARGE
        return self._lane.payload(reply)

    async def next_answer(self, deadline: Deadline) -> Answer | bytes:
        lane, ran_alone = self._lane, False
        while True:
            # Polling pays only if the answer comes at once. If not, it takes a core from the model.
            start = perf_counter()
            if not (self._answers_come_fast and self.may_spin and lane.spin()):
                if not await self._waiter.until_ready(lane.socket, deadline):
                    raise timed_out()
                self._answers_come_fast = perf_counter() - start < _FAST_SECONDS
            try:
                answer = lane.receive(ANSWERS)
            except OSError:
                raise LaneBroke(was_sent=True, ran_alone=ran_alone) from None
            if type(answer) is not RunningAlone:
                return answer
            ran_alone = True

    def trim(self) -> None:
        if self.is_large:
            self.arena.trim()

    def close(self) -> None:
        super().close()
        if hasattr(self, "arena"):
            self.arena.close()
