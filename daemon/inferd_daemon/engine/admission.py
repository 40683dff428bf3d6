"""Letting lanes in, and noticing when their callers leave."""

import os
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from inferd.errors import Error, InvalidArgument, ResourceExhausted
from inferd.wire.frames import Failure, Welcome
from inferd.wire.lane import Arena, Lane, refuse
from inferd_daemon import procfs
from inferd_daemon.engine.sessions.state import Session
from inferd_daemon.ipc.limits import MESSAGE_ALLOWANCE
from inferd_daemon.logs import log
from inferd_daemon.runtime.calls import Caller

_TICKET_SECONDS = 30.0
_HANDSHAKE_SECONDS = 10.0


class LaneCaller(Caller):
    """The caller at the far end of a lane, with its session if it has opened one."""

    __slots__ = ("lane", "session")

    def __init__(self, name: str, program: str, lane: Lane) -> None:
        super().__init__(name, program)
        self.lane = lane
        self.session: Session | None = None


class Admission:
    """Gives each lane a thread. `run` accepts lanes, and stops the calls of callers that leave."""

    def __init__(
        self,
        listener: socket.socket,
        max_lanes: int,
        max_request_size: int,
        serve: Callable[[Lane, LaneCaller], None],
        on_hang_up: Callable[[LaneCaller], None],
    ) -> None:
        self._listener, self.max_lanes = listener, max_lanes
        self._max_frame = max_request_size + MESSAGE_ALLOWANCE
        self._serve, self._on_hang_up = serve, on_hang_up
        self._lock = threading.Lock()
        self._tickets: dict[bytes, tuple[float, bool]] = {}
        self._client_lanes = 0
        self._callers: dict[int, LaneCaller] = {}
        self._events = select.epoll()
        self._events.register(listener, select.EPOLLIN)
        listener.setblocking(False)

    def admit(self, ticket: bytes, for_daemon: bool) -> None:
        now = time.monotonic()
        with self._lock:
            if not for_daemon:
                self._check_room()
            self._tickets = {key: grant for key, grant in self._tickets.items() if grant[0] > now}
            self._tickets[ticket] = (now + _TICKET_SECONDS, for_daemon)

    def run(self) -> None:
        while True:
            for fd, _ in self._events.poll():
                if fd == self._listener.fileno():
                    self._accept()
                else:
                    self._hang_up(fd)

    def _accept(self) -> None:
        try:
            sock, _ = self._listener.accept()
            threading.Thread(target=self._run_lane, args=(sock,), name="lane", daemon=True).start()
        except BlockingIOError:
            pass
        except (OSError, RuntimeError) as error:  # Out of descriptors or of threads.
            log.warning("cannot accept a lane", reason=str(error))
            time.sleep(0.1)

    def _hang_up(self, fd: int) -> None:
        with self._lock:
            # The event may be that of a lane that has closed since, whose number a new one has.
            check = select.poll()
            check.register(fd, select.POLLRDHUP)
            if (caller := self._callers.get(fd)) and check.poll(0):
                self._on_hang_up(caller)

    def _run_lane(self, sock: socket.socket) -> None:
        with sock, suppress(OSError):
            try:
                arena, for_daemon = self._handshake(sock)
            except Error as error:
                return refuse(sock, Failure(error.reason, str(error)))
            lane = Lane(sock, arena, self._max_frame)
            caller = LaneCaller(*("", "") if for_daemon else _peer(sock), lane)
            try:
                with self._lock:
                    self._callers[sock.fileno()] = caller
                    self._events.register(sock, select.EPOLLRDHUP | select.EPOLLONESHOT)
                lane.send(Welcome())
                self._serve(lane, caller)
            finally:
                with self._lock:
                    self._client_lanes -= not for_daemon
                    del self._callers[sock.fileno()]
                    lane.close()

    def _handshake(self, sock: socket.socket) -> tuple[Arena, bool]:
        sock.settimeout(_HANDSHAKE_SECONDS)
        ticket, fds, _, _ = socket.recv_fds(sock, 256, 1)
        sock.settimeout(None)
        try:
            with self._lock:
                expiry, for_daemon = self._tickets.pop(ticket, (0.0, False))
                if expiry < time.monotonic() or len(fds) != 1:
                    raise InvalidArgument("a lane needs a fresh ticket from OpenLane, and a memfd")
                if not for_daemon:
                    self._check_room()
                arena = Arena.adopt(fds.pop())
                self._client_lanes += not for_daemon
                return arena, for_daemon
        finally:
            for fd in fds:
                os.close(fd)

    def _check_room(self) -> None:
        if self._client_lanes >= self.max_lanes:
            raise ResourceExhausted(f"all {self.max_lanes} lanes are taken; raise max_lanes")


def _peer(sock: socket.socket) -> tuple[str, str]:
    """The process and the program. A process in another namespace has no pid here."""
    pid, uid = procfs.peer(sock)
    process = f"{procfs.program_name(pid) or 'unknown'} ({pid})" if pid else ""
    return process, procfs.describe(pid, uid)
