"""Making what was written survive a power cut, and noticing when it did not."""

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
    hashed = xxhash.xxh3_128()  # Not by hashlib, which would load OpenSSL into the engine.
    with Path(path).open("rb") as file:
        while block := file.read(1 << 16):
            hashed.update(block)
    return hashed.hexdigest()
