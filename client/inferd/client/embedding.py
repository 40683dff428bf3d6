"""A private daemon, for scripts, notebooks and tests."""

import fcntl
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from inferd.client.blocking import Client, connect
from inferd.errors import FailedPrecondition, Unavailable
from inferd.forks import no_fork
from inferd.transport import addresses
from inferd.transport.connections import Link

_IN_USE = "in-use.lock"
_READY = b"ready"
_STOP_SECONDS = 120


@contextmanager
def embedded(**settings: object) -> Iterator[Client]:
    """Start a daemon that only this block knows, and yield a client for it.

    Keywords are the daemon's settings, such as `memory_budget="2GB"` or `cache_dir=path`. By
    default its socket, state and cache are in a temporary folder, and it logs only warnings.
    The daemon stops when the block ends, or when this process does.
    """
    if importlib.util.find_spec("inferd_daemon") is None:
        raise FailedPrecondition(
            "a private daemon needs the whole of inferd, and only its client is installed"
        )
    with _own_folder() as (folder, lock):
        defaults = {
            "listen": f"unix:{folder}/inferd.sock",
            "state_dir": Path(folder, "state"),
            "cache_dir": Path(folder, "cache"),
            "log_level": "warning",
        }
        chosen = {name: value for name, value in settings.items() if value is not None}
        flags = [
            f"--{name.replace('_', '-')}={item}"
            for name, value in (defaults | chosen).items()
            for item in (value if isinstance(value, list | tuple) else [value])
        ]
        with (
            _daemon([f"--temporary={folder}", *flags], lock) as address,
            connect(address) as client,
        ):
            yield client


@contextmanager
def _own_folder() -> Iterator[tuple[str, int]]:
    """Yield a new folder, and the descriptor of a lock that shows it to be in use."""
    _delete_abandoned_folders()
    folder, owner = tempfile.mkdtemp(prefix="inferd-"), os.getpid()
    try:
        with (unlocked := Path(folder, "new.lock")).open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            unlocked.rename(Path(folder, _IN_USE))
            yield folder, lock.fileno()
    finally:
        if os.getpid() == owner:  # A forked child may leave the block too.
            shutil.rmtree(folder, ignore_errors=True)


def _delete_abandoned_folders() -> None:
    """Delete the folders of private daemons that were killed together with their programs."""
    for folder in Path(tempfile.gettempdir()).glob("inferd-*"):
        with suppress(OSError):
            if addresses.is_own(folder):
                with (folder / _IN_USE).open() as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)


@contextmanager
def _daemon(flags: list[str], lock: int) -> Iterator[str]:
    """Run a daemon that says on a lifeline how its start went, and stops when that closes."""
    lifeline, owner = Link(), os.getpid()  # A forked child closes its copy of a link.
    with no_fork:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        lifeline.socket = ours
    with closing(lifeline):
        with theirs:
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "inferd_daemon",
                    f"--lifeline={theirs.fileno()}",
                    *flags,
                ],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), lock],
                start_new_session=True,  # Ctrl-C in a notebook is not meant for it.
            )
        try:
            outcome, _, detail = ours.recv(1 << 16).partition(b" ")
            if outcome != _READY:
                cause = detail.decode() or "its messages are on standard error"
                raise Unavailable(f"the private daemon did not start: {cause}")
            yield detail.decode()
        finally:
            if os.getpid() == owner:
                _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
