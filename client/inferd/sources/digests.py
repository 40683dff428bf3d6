"""A per-user cache of files' digests, so that loading an unchanged model does not read it again.

An entry is valid for one identity of a file: its device, inode, size, mtime and ctime. The kernel
sets the ctime at every change and no user can set it back, so an edited file has a new identity.
`_will_show_changes` rules out the cases in which that does not hold.

Each entry is a small file with a checksum, so processes need no lock: an entry that is half
written, damaged or absent is a miss. Any failure of the cache only costs the time of hashing.
"""

import os
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import msgspec

from inferd.version import __version__

_MAX_ENTRIES = 1024
_MIN_SIZE = 64 << 10
"""A smaller file is hashed about as quickly as it is looked up."""
_CLOCK_TICK_NS = 50_000_000
"""The kernel stamps files from a clock that advances every 1 to 10 ms. This leaves a margin."""
_WRITE_NS_PER_BYTE = 10
"""A slow write, at 100 MB/s."""
_RELIABLE_FILE_SYSTEMS = {"bcachefs", "btrfs", "ext4", "f2fs", "overlay", "xfs", "zfs"}
"""Others can miss a change: tmpfs does not stamp every write through a mapping, FAT and many FUSE
file systems have no real ctime, and a network's has another machine's clock."""


class Digest(msgspec.Struct, frozen=True):
    sha256: str
    size: int
    side_files: tuple[str, ...] | None = None
    """The files that a model refers to, or None if the file was not read as a model."""


def cached(file: BinaryIO, compute: Callable[[], Digest], *, as_model: bool) -> Digest:
    """Return the remembered digest of an open file, or else compute it and remember it."""
    status = os.fstat(file.fileno())
    known = _read(status)
    if known and not (as_model and known.side_files is None):
        return known
    # Even a small model is worth an entry, since finding its side files means importing onnx.
    wanted = as_model or status.st_size >= _MIN_SIZE
    reliable = wanted and _will_show_changes(file, status)
    digest = compute()
    if reliable and _identity(os.fstat(file.fileno())) == _identity(status):
        _write(status, digest)
    return digest


def _identity(status: os.stat_result) -> bytes:
    """The release is part of it, because another may find other side files in the same model."""
    stamps = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return f"{__version__} {stamps}\n".encode()


def _will_show_changes(file: BinaryIO, status: os.stat_result) -> bool:
    """Whether any change to the file's content from now on will give it another ctime.

    A file that changed just now is what git calls racily clean: a second change in the same tick
    of the clock would get the same ctime. A write is also stamped when it begins, so the last one
    must have had the time to end.
    """
    age_ns = time.time_ns() - status.st_ctime_ns
    if age_ns < _CLOCK_TICK_NS + status.st_size * _WRITE_NS_PER_BYTE:
        return False
    if status.st_ctime_ns % 10**9 == 0:  # The file system has whole seconds, or a made-up time.
        return False
    try:
        if _file_system(file) not in _RELIABLE_FILE_SYSTEMS:
            return False
        # A write through a mapping is stamped only if its page was clean, so clean them all.
        os.fdatasync(file)
    except (OSError, LookupError):
        return False
    return True


def _file_system(file: BinaryIO) -> str:
    """The type of the file system that an open file is on, such as `ext4`."""
    about = Path(f"/proc/self/fdinfo/{file.fileno()}").read_bytes()
    mount_id = about.partition(b"mnt_id:")[2].split()[0]
    for mount in Path("/proc/self/mountinfo").read_bytes().splitlines():
        if mount.startswith(mount_id + b" "):
            return os.fsdecode(mount.partition(b" - ")[2].split()[0])
    return ""


def _read(status: os.stat_result) -> Digest | None:
    with (
        suppress(OSError, msgspec.DecodeError),
        _private_folder() as folder,
        _open_entry(folder, status, "rb") as entry,
    ):
        checksum, content = entry.read(4), entry.read()
        if checksum == _checksum(content) and content.startswith(identity := _identity(status)):
            return msgspec.json.decode(content.removeprefix(identity), type=Digest)
    return None


def _write(status: os.stat_result, digest: Digest) -> None:
    content = _identity(status) + msgspec.json.encode(digest)
    with suppress(OSError):
        _create_folder()
        with _private_folder() as folder:
            _trim(folder)
            with _open_entry(folder, status, "wb") as entry:
                entry.write(_checksum(content) + content)


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4)


def _trim(folder: int) -> None:
    """Delete the older half of the entries if the cache is full."""
    if len(names := os.listdir(folder)) >= _MAX_ENTRIES:
        names.sort(key=lambda name: os.lstat(name, dir_fd=folder).st_mtime_ns)
        for name in names[: -_MAX_ENTRIES // 2]:
            os.unlink(name, dir_fd=folder)


def _open_entry(folder: int, status: os.stat_result, mode: str) -> BinaryIO:
    opener = partial(os.open, mode=0o600, dir_fd=folder)
    return open(f"{status.st_dev}-{status.st_ino}", mode, opener=opener)  # type: ignore[return-value]


def _location() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    if not base.startswith("/"):
        raise FileNotFoundError("this user has no folder for caches")
    return Path(base, "inferd-digests")


def _create_folder() -> None:
    """Create it, except in another user's home, which `sudo` may leave in the environment."""
    folder = _location()
    nearest = next(each for each in folder.parents if each.exists())
    if nearest.stat().st_uid in (0, os.geteuid()):
        folder.mkdir(0o700, parents=True, exist_ok=True)


@contextmanager
def _private_folder() -> Iterator[int]:
    """Open the cache, and refuse it if another user could write to it.

    Entries are opened through the descriptor, so the folder cannot be swapped after the check.
    """
    folder = os.open(_location(), os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        status = os.fstat(folder)
        if status.st_uid != os.geteuid() or status.st_mode & 0o077:
            raise PermissionError("the cache of digests is not private")
        yield folder
    finally:
        os.close(folder)
