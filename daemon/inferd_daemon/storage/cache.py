"""The disk cache of compiled models. Every method blocks.

An entry is a folder named by its key, with a manifest that holds its files' checksums. It is built
under another name, published by rename and never changed, so a crash leaves either all or nothing.
Anything in the cache may vanish at any time, and several daemons may share one.
"""

import fcntl
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash
from msgspec import Struct

from inferd.types import CacheEntry, ModelOptions
from inferd_daemon.ipc.artifacts import Seal, stamp
from inferd_daemon.ipc.tasks import Built
from inferd_daemon.logs import log
from inferd_daemon.storage import disk

FORMAT_VERSION = 1
_MANIFEST = "manifest"


class Manifest(Struct, frozen=True, kw_only=True):
    key: str
    source: str
    digest: str
    options: ModelOptions
    provider: str
    runtime_version: str
    create_time: datetime
    built: Built


class Found(NamedTuple):
    folder: Path
    manifest: Manifest
    seals: dict[str, Seal]


class _Damaged(Exception):
    """An entry is damaged. The message says how."""


class DiskCache:
    def __init__(self, folder: Path, max_size: int) -> None:
        self.max_size = max_size
        self._entries = folder / f"v{FORMAT_VERSION}"
        self._partial = folder / "partial"
        self._checked: dict[str, dict[str, Seal]] = {}
        self._sizes: dict[str, int] = {}

    def find(self, key: str) -> Found | None:
        """An entry whose checksums are right. A damaged one is deleted."""
        if not (self._entries / key).exists():
            return None
        try:
            found = self._check(key)
        except _Damaged as damage:
            log.warning(
                "a cache entry is damaged, and will be rebuilt", key=key, problem=str(damage)
            )
            self._delete(key)
            return None
        self.touch(key)
        return found

    def touch(self, key: str) -> None:
        now = time.time_ns()  # The kernel's own stamps are coarse, and would tie two quick uses.
        with suppress(OSError):
            os.utime(self._entries / key, ns=(now, now))

    @contextmanager
    def workspace(self) -> Iterator[Path | None]:
        """An empty folder to build an entry in, or None if the cache cannot be written."""
        folder = self._partial / secrets.token_hex(8)
        try:
            folder.mkdir(parents=True)
            fd = os.open(folder, os.O_RDONLY)
        except OSError as error:
            log.warning("cannot write to the cache", reason=str(error))
            yield None
            return
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)  # So that no other daemon takes it for abandoned.
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            os.close(fd)

    def publish(self, folder: Path, manifest: Manifest) -> Found | None:
        """Make a workspace an entry. None if that failed, as it does when the cache is deleted."""
        data = msgspec.json.encode(manifest)
        try:
            (folder / _MANIFEST).write_bytes(_checksum(data) + b"\n" + data)
            disk.sync(folder / _MANIFEST)
            self._entries.mkdir(exist_ok=True)
            entry = folder.rename(self._entries / manifest.key)
            self._checked[manifest.key] = _seals(entry, manifest)
        except (OSError, _Damaged) as error:
            log.warning("cannot publish a cache entry", key=manifest.key, reason=str(error))
        if self._may_be_too_large():
            self.prune(self.max_size, keep=lambda key: key == manifest.key)
        return self.find(manifest.key)  # Another daemon may have published it first.

    def entries(self) -> list[CacheEntry]:
        """Most recently used first."""
        return [self._describe(key, size, used) for key, size, used in reversed(self._by_age())]

    def verify(self) -> list[CacheEntry]:
        """Checksum every entry afresh, and delete the damaged ones."""
        self._checked.clear()
        entries = self.entries()
        for index, entry in enumerate(entries):
            try:
                self._check(entry.key)
            except _Damaged as damage:
                entries[index] = msgspec.structs.replace(entry, problem=str(damage))
                self._delete(entry.key)
        return entries

    def prune(
        self, max_size: int, keep: Callable[[str], bool] = lambda _: False
    ) -> list[CacheEntry]:
        """Delete the least recently used entries until the rest fit, and give those deleted."""
        self._clear_abandoned()
        by_age, deleted = self._by_age(), []
        total = sum(size for _, size, _ in by_age)
        for key, size, used in by_age:
            if (total > max_size or not max_size) and not keep(key):
                deleted.append(self._describe(key, size, used))
                self._delete(key)
                total -= size
        return deleted

    def discard(self, unwanted: Callable[[Manifest], bool]) -> list[CacheEntry]:
        """Delete the entries whose manifest is `unwanted`, and return them."""
        deleted = []
        for key, size, used in self._by_age():
            with suppress(_Damaged):
                if unwanted(self._manifest(key)):
                    deleted.append(self._describe(key, size, used))
                    self._delete(key)
        return deleted

    def _check(self, key: str) -> Found:
        folder, manifest = self._entries / key, self._manifest(key)
        seals = _seals(folder, manifest)
        if seals != self._checked.get(key):
            for name, expected in manifest.built.checksums.items():
                try:
                    if disk.checksum(folder / name) != expected:
                        raise _Damaged(f"{name} has changed")
                except OSError as error:
                    raise _Damaged(f"{name} cannot be read: {error.strerror}") from None
            self._checked[key] = seals
        return Found(folder, manifest, seals)

    def _manifest(self, key: str) -> Manifest:
        with suppress(OSError, msgspec.DecodeError):
            expected, _, data = (self._entries / key / _MANIFEST).read_bytes().partition(b"\n")
            if _checksum(data) == expected:
                manifest = msgspec.json.decode(data, type=Manifest)
                if manifest.key == key:
                    return manifest
        raise _Damaged("its manifest is missing or has changed")

    def _describe(self, key: str, size: int, used: float) -> CacheEntry:
        last_use = datetime.fromtimestamp(used, UTC)
        try:
            manifest = self._manifest(key)
        except _Damaged as damage:
            return CacheEntry(key=key, size=size, last_use_time=last_use, problem=str(damage))
        return CacheEntry(
            key=key,
            size=size,
            last_use_time=last_use,
            create_time=manifest.create_time,
            source=manifest.source,
            digest=manifest.digest,
            provider=manifest.provider,
            runtime_version=manifest.runtime_version,
        )

    def _may_be_too_large(self) -> bool:
        """An entry never changes, so only those that are new since the last time are measured."""
        with suppress(OSError):
            known, keys = self._sizes, os.listdir(self._entries)  # noqa: PTH208
            self._sizes = {k: known[k] if k in known else _size(self._entries / k) for k in keys}
            return sum(self._sizes.values()) > self.max_size
        return True

    def _by_age(self) -> list[tuple[str, int, float]]:
        found = []
        for folder in _children(self._entries):
            with suppress(OSError):
                found.append((folder.name, _size(folder), folder.stat().st_mtime))
        return sorted(found, key=lambda entry: entry[2])

    def _delete(self, key: str) -> None:
        self._checked.pop(key, None)
        shutil.rmtree(self._entries / key, ignore_errors=True)
        with suppress(OSError):
            (self._entries / key).unlink()  # If something other than a folder had the name.

    def _clear_abandoned(self) -> None:
        for folder in _children(self._partial):
            with suppress(OSError):
                fd = os.open(folder, os.O_RDONLY)
                try:
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
                finally:
                    os.close(fd)


def _seals(folder: Path, manifest: Manifest) -> dict[str, Seal]:
    seals = {}
    for name, checksum in manifest.built.checksums.items():
        if (found := stamp(folder / name)) is None:
            raise _Damaged(f"{name} is missing")
        seals[str(folder / name)] = Seal(checksum, found)
    return seals


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*"))


def _children(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:
        return []


def _checksum(data: bytes) -> bytes:
    return xxhash.xxh3_128_hexdigest(data).encode()
