"""The daemon's socket and folders."""

import grp
import os
import shutil
import stat
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from inferd.cli.doctor.check import Check
from inferd.units import format_size

_LEAST_FREE = 10**9


def socket(path: Path) -> Iterator[Check]:
    """Nothing if there is none."""
    try:
        mode = path.stat().st_mode
    except PermissionError:
        yield _closed(path, _nearest(path))
        return
    except OSError:
        return
    if not stat.S_ISSOCK(mode):
        yield Check("socket", "problem", f"{path} is not a socket", "move it, or change --listen")
    elif not os.access(path, os.W_OK):
        yield _closed(path, path)
    elif mode & stat.S_IWOTH and all(up.stat().st_mode & stat.S_IXOTH for up in path.parents):
        why = f"every user may open {path}, and so control the daemon"
        yield Check("socket", "problem", why, f"run `chmod o-rwx {path}`")
    else:
        yield Check("socket", "ok", f"{path} is {stat.filemode(mode)}, group {_group(path)}")


def folder(name: str, path: Path, *, own: bool) -> Check:
    """With `own`, this user is the one whose daemon will write there."""
    there, move = _nearest(path), f"choose another --{name}-dir"
    if own and not (there.is_dir() and os.access(there, os.W_OK | os.X_OK)):
        return Check(name, "problem", f"{path} cannot be written", move)
    free = shutil.disk_usage(there).free
    detail = f"{path} has {format_size(free)} free"
    if free < _LEAST_FREE:
        fix = f"free some space, as with `infer-ctl cache prune`, or {move}"
        return Check(name, "problem", detail, fix)
    return Check(name, "ok", detail)


def default_folders() -> Iterator[Check]:
    """Those of a daemon that this user would start."""
    command = [sys.executable, "-P", "-m", "inferd_daemon.folders"]
    done = subprocess.run(command, capture_output=True, text=True, errors="surrogateescape")
    if done.returncode:
        yield Check("settings", "problem", done.stderr.strip().rpartition("\n")[2])
    else:
        for name, path in zip(("state", "cache"), done.stdout.split("\0"), strict=True):
            yield folder(name, Path(path), own=True)


def _closed(path: Path, barrier: Path) -> Check:
    fix = f"run `sudo usermod -aG {_group(barrier)} $USER`, and log in again"
    if barrier.stat().st_gid in (0, os.getgid(), *os.getgroups()):  # That would be no cure.
        fix = f"ask the owner of {barrier} to open it to a group of yours"
    return Check("socket", "problem", f"this user may not open {path}", fix)


def _nearest(path: Path) -> Path:
    """The path, or the closest folder above it that this user can see."""
    return next(each for each in (path, *path.parents) if os.access(each, os.F_OK))


def _group(path: Path) -> str:
    number = path.stat().st_gid
    try:
        return grp.getgrgid(number).gr_name
    except KeyError:
        return str(number)
