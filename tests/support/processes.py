"""What /proc says about a daemon's processes."""

import os
import signal
from contextlib import contextmanager, suppress
from pathlib import Path


def children(pid, containing="", thread=None):
    """The children whose command line holds some text. By default, those of the main thread."""
    found = []
    for child in Path(f"/proc/{pid}/task/{thread or pid}/children").read_text().split():
        with suppress(OSError):
            if containing in Path(f"/proc/{child}/cmdline").read_text():
                found.append(int(child))
    return found


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@contextmanager
def paused(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)
