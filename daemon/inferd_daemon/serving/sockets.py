"""The addresses that the daemon listens on."""

import os
import socket
import stat
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from inferd.errors import FailedPrecondition
from inferd.transport import addresses
from inferd.transport.addresses import MAX_SOCKET_PATH, Address, UnixAddress
from inferd_daemon.storage import disk
from inferd_daemon.storage.held import HeldPaths

OWNER_AND_GROUP = 0o660
WHEN_LOST = ", so no new connection can be made to that socket; restart the daemon"

_DYING_SECONDS = 5.0
"""How long the engine of a daemon that was killed may still hold its socket."""
_QUIET_SECONDS, _PROBE_SECONDS, _LOST_SECONDS = 20, 10, 50
"""When a silent TCP peer is first probed, how often after that, and when it counts as gone."""


def parse_all(texts: Sequence[str]) -> list[Address]:
    return list(dict.fromkeys(map(addresses.parse, texts)))


def claim(path: Path, patience: float = 0.0) -> None:
    """Free a path for a socket. Only a socket that a dead daemon left is deleted."""
    if not path.parent.exists():
        path.parent.mkdir(parents=True)
        path.parent.chmod(0o750)
    if path == addresses.user_socket() and not addresses.is_own(path.parent):
        raise FailedPrecondition(
            f"{path.parent} belongs to another user; choose a --listen address"
        )
    if not path.exists() and not path.is_symlink():
        return
    if not stat.S_ISSOCK(path.lstat().st_mode):
        raise FailedPrecondition(
            f"{path} exists and is not a socket; choose another --listen address"
        )
    give_up = time.monotonic() + patience
    while not isinstance(UnixAddress(path).probe(), ConnectionRefusedError | FileNotFoundError):
        if time.monotonic() >= give_up:
            raise FailedPrecondition(
                f"something is listening on {path} already; "
                "stop it, or choose another --listen address"
            )
        time.sleep(0.05)
    path.unlink(missing_ok=True)


def probe_peers(port: int) -> None:
    """Have the kernel close a port's connections whose peer has vanished, which ends their leases.

    gRPC's pings cannot do this, since the library reads a connection only during a call. gRPC does
    not hand out its listening sockets either, so they are found among this process's descriptors.
    Each connection inherits their options.
    """
    for entry in Path("/proc/self/fd").iterdir():
        with suppress(OSError):  # It has been closed meanwhile, or is no TCP socket.
            if not entry.is_socket():
                continue
            with socket.socket(fileno=os.dup(int(entry.name))) as sock:
                listens = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if listens and sock.getsockname()[1:2] == (port,):
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                    sock.setsockopt(socket.SOL_TCP, socket.TCP_KEEPIDLE, _QUIET_SECONDS)
                    sock.setsockopt(socket.SOL_TCP, socket.TCP_KEEPINTVL, _PROBE_SECONDS)
                    sock.setsockopt(socket.SOL_TCP, socket.TCP_USER_TIMEOUT, _LOST_SECONDS * 1000)


@contextmanager
def lane_listener(
    listening: Sequence[Address], bound: HeldPaths, device: str
) -> Iterator[socket.socket]:
    """Open an engine's socket beside the daemon's, so that the same callers can reach it.

    The daemon keeps it open, and passes it to each new engine for the device.
    """
    with ExitStack() as stack:
        near = [f"{each.path}.{device}" for each in listening if isinstance(each, UnixAddress)]
        if near and len(near[0].encode()) <= MAX_SOCKET_PATH:
            path = Path(near[0])
        else:
            parent = "/dev/shm" if disk.room(Path("/tmp")).is_full else "/tmp"
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="inferd-", dir=parent))
            path = Path(folder, device)
        claim(path, _DYING_SECONDS)
        listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        try:
            listener.bind(str(path))
        except OSError as error:
            raise FailedPrecondition(
                f"cannot make the socket {path}: {error.strerror}; choose another --listen address"
            ) from None
        stack.callback(path.unlink, missing_ok=True)
        bound.add(path)
        stack.callback(bound.discard, path)
        path.chmod(OWNER_AND_GROUP)
        listener.listen(socket.SOMAXCONN)
        yield listener
