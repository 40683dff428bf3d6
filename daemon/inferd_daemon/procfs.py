"""What /proc says about other processes: the program, its user and its systemd unit."""

import pwd
import re
import socket
import struct
from contextlib import suppress
from pathlib import Path, PurePath

from inferd.names import printable

_LONGEST_NAME = 64
_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")


def peer(connection: socket.socket) -> tuple[int, int]:
    """The pid and the uid at a Unix socket's other end. The pid is 0 in another container."""
    data = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    pid, uid, _ = struct.unpack("3i", data)
    return pid, uid


def program_name(pid: int) -> str:
    """A Python program goes by its script or its module. Empty if the process cannot be seen."""
    try:
        name = _read(pid, "comm").strip()
        first, *arguments = _read(pid, "cmdline").split("\0")
        if "--multiprocessing-fork" in arguments:
            return program_name(int(stat_fields(pid)[1])) or name
    except OSError:
        return ""
    first = PurePath(first).name
    fuller = _script(arguments) if _PYTHON.fullmatch(first) else first
    # The kernel's name is cut at 15 bytes, and a program may have set it.
    if fuller and (_PYTHON.fullmatch(name) or fuller.startswith(name)):
        name = fuller
    return printable(name)[:_LONGEST_NAME]


def describe(pid: int, uid: int) -> str:
    """Such as `indexer.py (search, indexer.service)`."""
    facts = [f"uid {uid}"]
    with suppress(KeyError):
        facts[0] = pwd.getpwuid(uid).pw_name
    with suppress(OSError):
        facts += re.findall(r"/([^/\n]+\.service)$", _read(pid, "cgroup"), re.MULTILINE)[:1]
    return f"{program_name(pid) or 'unknown'} ({printable(', '.join(facts))})"


def stat_fields(pid: int) -> list[str]:
    """Those after the name, so that number 0 is the state."""
    return _read(pid, "stat").rpartition(")")[2].split()


def _script(arguments: list[str]) -> str:
    words = iter(arguments)
    for word in words:
        if word in ("-W", "-X"):
            next(words, "")
        elif found := re.match(r"-[^-WXcm]*([cm])(.*)|-$", word, re.DOTALL):
            return (found[2] or next(words, "")) if found[1] == "m" else ""
        elif not word.startswith("-"):
            return PurePath(word).name
    return ""


def _read(pid: int, name: str) -> str:
    return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
