"""A child's side of its life: joining the daemon, and for a worker, performing its tasks."""

import ctypes
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from msgspec import Struct

from inferd.types import Progress
from inferd_daemon import logs
from inferd_daemon.ipc.channel import Channel, attempt

SCRATCH_VARIABLE = "_INFERD_SCRATCH"
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15

OnStage: TypeAlias = Callable[[str | Progress], None]


class Stage(Struct, tag=True):
    name: str | Progress


def join_parent(role: str) -> Channel:
    """Arrange to die with the daemon, and return the channel to it."""
    fd, parent, log_level = sys.argv[1:]
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    prctl(_PR_SET_NAME, f"inferd-{role}".encode())
    if os.getppid() != int(parent):
        sys.exit(1)
    # A service manager may signal the whole group. The daemon decides when its children stop.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with suppress(OSError):  # When memory runs out, the kernel should take a worker first.
        Path("/proc/self/oom_score_adj").write_text("500" if role == "engine" else "1000")
    logs.configure(log_level, role)
    return Channel(socket.socket(fileno=int(fd)))


def scratch_folder() -> Path:
    """The daemon's scratch folder. Unlike the working folder, it can be deleted and made again."""
    return Path(os.environ.get(SCRATCH_VARIABLE) or Path.cwd())


def work(role: str, tasks: Any, perform: Callable[[Any, OnStage], object]) -> None:
    """Perform the daemon's tasks, one at a time, until it hangs up."""
    channel = join_parent(role)
    with suppress(EOFError):
        while True:
            task = channel.receive(tasks)
            channel.send(attempt(partial(perform, task, lambda name: channel.send(Stage(name)))))
