"""Making what was written survive a power cut, noticing when it did not, and measuring room."""

import errno
import os
from pathlib import Path
from typing import NamedTuple

import xxhash

LEAST_FREE = 16 << 20
"""With less, a disk counts as full. Submits stop here, so that accepted jobs can still end."""


class Room(NamedTuple):
    free: int
    has_inodes: bool

    @property
    def is_full(self) -> bool:
        return self.free < LEAST_FREE or not self.has_inodes


def room(folder: Path) -> Room:
    """The room on the disk that a folder is on, or would be made on."""
    found = os.statvfs(next(each for each in (folder, *folder.parents) if each.exists()))
    # A file system with no fixed number of inodes, such as Btrfs, reports none at all.
    return Room(found.f_bavail * found.f_frsize, found.f_favail > 0 or not found.f_files)


def is_out_of_space(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def sync(path: Path) -> None:
    """Flush a file's content, or a folder's list of names."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def publish(partial: Path, path: Path) -> None:
    """Give a finished file its name."""
    sync(partial)
    partial.replace(path)
    sync(path.parent)


def checksum(path: Path | str) -> str:
    """A hash that finds damage, many times faster than SHA-256. It does not resist an attacker."""
    hashed = xxhash.xxh3_128()  # Not by hashlib, which would load OpenSSL into the engine.
    with Path(path).open("rb") as file:
        while block := file.read(1 << 16):
            hashed.update(block)
    return hashed.hexdigest()
