"""Making what was written survive a power cut, and noticing when it did not."""

import hashlib
import os
from pathlib import Path

import xxhash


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
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
