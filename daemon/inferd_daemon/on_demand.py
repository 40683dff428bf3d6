"""A daemon that a program starts, because it finds none.

It uses the user's socket and state, leaves when it is idle, and makes way for one that the user
starts.
"""

import fcntl
import os
import resource
import signal
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import msgspec

from inferd.errors import FailedPrecondition
from inferd.files import replacing
from inferd.transport import addresses, on_demand
from inferd.transport.addresses import UnixAddress
from inferd_daemon import procfs
from inferd_daemon.config import loading
from inferd_daemon.config.settings import Settings
from inferd_daemon.logs import log

_DEFAULTS = {"idle_timeout": "1h", "log_level": "warning"}
_RETENTION = (
    *("keep_versions", "job_retention", "trace_retention", "trace_store_size"),
    *("history_retention", "history_size", "cache_size", "shared_retention", "shared_store_size"),
)
_RETENTION_FILE, _LOCK_FILE = "retention.json", "on-demand.lock"
_LEAVING_SECONDS = 120
_POLL_SECONDS = 0.05


def lift_limits() -> None:
    """Those of the program that started it are not for all the others that will use it."""
    os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))  # A cpuset still holds.
    with suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, 0, min(os.getpriority(os.PRIO_PROCESS, 0), 0))
    for kind in (getattr(resource, name) for name in on_demand.LIMITS):
        resource.setrlimit(kind, (most := resource.getrlimit(kind)[1], most))


def source(flags: Mapping[str, Any], config: Path | None) -> loading.Source:
    """The user's settings. It deletes nothing sooner than the user's own daemon last did."""
    usual = loading.users_file()
    config = config or (usual if usual.exists() else None)
    flags, defaults = {**flags, "listen": [f"unix:{addresses.user_socket()}"]}, dict(_DEFAULTS)
    with suppress(FileNotFoundError):
        text = (loading.load(flags, config).state_dir / _RETENTION_FILE).read_bytes()
        defaults |= msgspec.json.decode(text)
    return loading.Source(flags, config, defaults)


def note_retention(settings: Settings) -> None:
    values = {name: str(int(getattr(settings, name))) for name in _RETENTION}
    with suppress(OSError), replacing(settings.state_dir / _RETENTION_FILE) as partial:
        partial.write_bytes(msgspec.json.encode(values))


@contextmanager
def claiming(settings: Settings) -> Iterator[None]:
    """Be the user's one daemon on demand, once any that is leaving has left."""
    with _lock_file() as lock:
        give_up = time.monotonic() + _LEAVING_SECONDS
        while not _try_lock(lock):
            if time.monotonic() > give_up or not UnixAddress(addresses.user_socket()).probe():
                raise FailedPrecondition("another program has started a daemon")
            time.sleep(_POLL_SECONDS)
        lock.truncate(0)
        lock.write(bytes(settings.state_dir.resolve()))
        yield


@contextmanager
def displacing(settings: Settings) -> Iterator[None]:
    """Stop a daemon on demand that has our socket or state. None starts within the block."""
    path = addresses.user_socket()
    is_in_the_way = UnixAddress(path) in map(addresses.parse, settings.listen)
    with suppress(OSError):
        is_in_the_way |= (path.parent / _LOCK_FILE).read_bytes() == bytes(
            settings.state_dir.resolve()
        )
    if not is_in_the_way:
        yield
        return
    with on_demand.starting():
        with _lock_file() as lock:
            _stop_holder(lock, path)
        yield


def _stop_holder(lock: IO[bytes], path: Path) -> None:
    if _try_lock(lock):
        return
    log.info("taking over from a daemon that a program started")
    with suppress(OSError), socket.socket(socket.AF_UNIX) as peer:  # It may be leaving already.
        peer.connect(str(path))
        if pid := procfs.peer(peer)[0]:
            os.kill(pid, signal.SIGTERM)
    give_up = time.monotonic() + _LEAVING_SECONDS
    while not _try_lock(lock) and time.monotonic() < give_up:
        time.sleep(_POLL_SECONDS)


def _lock_file() -> IO[bytes]:
    """A daemon on demand holds this lock, and writes the path of its state folder in the file."""
    return (on_demand.folder() / _LOCK_FILE).open("a+b", buffering=0)


def _try_lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
