"""SQLite databases that open, and take deletes, on a full disk.

Space that is freed may be taken by another program at once, so nothing here frees space in order
to use it. A delete needs no new block, because:

- the write-ahead log keeps `_LOG_RESERVE` bytes, under another name while the database is closed;
- a commit first allocates the pages that it adds, so the log can always be checkpointed and reused;
- the connection is exclusive, so there is no `-shm` file to make.
"""

import os
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from inferd.errors import FailedPrecondition, ResourceExhausted
from inferd_daemon.storage import disk
from inferd_daemon.storage.held import HeldPaths

T = TypeVar("T")

_LOG_RESERVE = 1 << 20
_LOG_HEADER_SIZE = 32
_MAGIC, _USER_VERSION = b"SQLite format 3\0", slice(60, 64)
_VACUUM_PAGES = 32
"""So many pages can be moved within the log's reserve."""


class Schema(NamedTuple):
    file: str
    migrations: Sequence[str]
    """Step N takes the file from format N to N + 1. A released step never changes."""

    def check(self, folder: Path) -> None:
        """Refuse a file of a newer format. Only its header is read, so nothing is changed."""
        if sqlite3.sqlite_version_info < (3, 35):  # For RETURNING.
            raise FailedPrecondition(
                f"the daemon needs SQLite 3.35 or later, and this Python has "
                f"{sqlite3.sqlite_version}; use a Python that brings its own, as uv's does"
            )
        with suppress(FileNotFoundError), (folder / self.file).open("rb") as file:
            if (header := file.read(_USER_VERSION.stop)).startswith(_MAGIC):
                self._check_version(folder, int.from_bytes(header[_USER_VERSION]))

    def open(self, folder: Path, held: HeldPaths | None = None) -> "Database":
        """Bring the file to today's format. It takes no writes once a path in `held` is lost."""
        self.check(folder)
        path = folder / self.file
        try:
            with ExitStack() as stack:
                stack.callback((database := Database(path, held or HeldPaths())).close)
                self._check_version(folder, version := database.pragma("user_version"))
                database.prepare(version, self.migrations)
                stack.pop_all()
        except (sqlite3.Error, OSError, ResourceExhausted) as error:
            is_full = isinstance(error, ResourceExhausted) or disk.room(folder).is_full
            reason = "its disk is full; free some space, or choose another --state-dir"
            raise FailedPrecondition(
                f"cannot open {path}: {reason if is_full else error}"
            ) from error
        return database

    def _check_version(self, folder: Path, version: int) -> None:
        if version > len(self.migrations):
            raise FailedPrecondition(
                f"{folder / self.file} has format {version}, and this inferd reads up to "
                f"{len(self.migrations)}; upgrade inferd"
            )


class Database(sqlite3.Connection):
    """A connection for one thread at a time. Every change must go through `transact`."""

    def __init__(self, path: Path, held: HeldPaths) -> None:
        self._path, self.held = path, held
        self._log, self._reserve = Path(f"{path}-wal"), Path(f"{path}-reserve")
        self._fds: list[int] = []
        """Those of the file and its log. To close the first would drop SQLite's lock."""
        self._migration = ""
        """The migration that is not stored yet. It is kept uncommitted, so that reads see it."""
        self._take_reserve()
        super().__init__(path, isolation_level=None, check_same_thread=False)
        self.execute("PRAGMA locking_mode = EXCLUSIVE")

    def prepare(self, version: int, migrations: Sequence[str]) -> None:
        """Set the connection up and migrate. On a full disk, a later change stores the result."""
        if not version:
            self.execute("PRAGMA auto_vacuum = INCREMENTAL")
        self.execute("PRAGMA journal_mode = WAL")
        self.execute("PRAGMA synchronous = FULL")
        self.execute("PRAGMA temp_store = MEMORY")
        self.execute("PRAGMA secure_delete = FAST")  # Or a delete logs as much as it removes.
        self._page_size = self.pragma("page_size")
        self.pragma("user_version")  # A read, which makes the log.
        for path in (self._path, self._log):
            self._fds.append(os.open(path, os.O_RDWR))
            self.held.add(path)
        if steps := migrations[version:]:
            self._migration = f"{''.join(steps)} PRAGMA user_version = {len(migrations)};"
        try:
            self.transact(lambda _: None)
        except ResourceExhausted:
            if not version:
                raise
        self._reserve_log()

    def pragma(self, name: str) -> int:
        return int(self.execute(f"PRAGMA {name}").fetchone()[0])

    def transact(self, step: Callable[[sqlite3.Connection], T]) -> T:
        """Run a step in a transaction, perhaps twice. On return its changes are on the disk."""
        try:
            with suppress(ResourceExhausted):
                return self._attempt(step)
            self._checkpoint()
            return self._attempt(step)
        finally:
            if self._migration:
                self._begin()

    def transact_lightly(self, step: Callable[[sqlite3.Connection], T]) -> T:
        """Do not wait for the disk. The changes outlive a kill, but perhaps not a power cut."""
        if self._migration:
            return self.transact(step)
        self.execute("PRAGMA synchronous = NORMAL")
        try:
            return self.transact(step)
        finally:
            self.execute("PRAGMA synchronous = FULL")

    def shrink(self) -> None:
        """Give the pages of deleted rows back to the file system, as far as SQLite can just now."""
        if self._migration:  # A script would commit it.
            return
        with suppress(sqlite3.OperationalError):
            self.executescript("PRAGMA incremental_vacuum")
        with suppress(sqlite3.OperationalError):
            for _ in range(0, self.pragma("freelist_count"), _VACUUM_PAGES):  # The disk is full.
                self._checkpoint()
                self.executescript(f"PRAGMA incremental_vacuum({_VACUUM_PAGES})")
            self._checkpoint()
            # SQLite trims the log only at the first commit after a checkpoint.
            self.execute(f"PRAGMA journal_size_limit = {_LOG_RESERVE}")
            self.execute(f"PRAGMA user_version = {self.pragma('user_version')}")
        self.execute("PRAGMA journal_size_limit = -1")

    def close(self) -> None:
        """Keep the log's space for the next start, since SQLite would delete the log."""
        self.rollback()
        with suppress(OSError):
            is_ours = self._fds and os.path.samestat(os.fstat(self._fds[-1]), self._log.stat())
            if is_ours and self._checkpoint():
                self._log.replace(self._reserve)
                disk.sync(self._path.parent)
                os.truncate(self._reserve, min(self._reserve.stat().st_size, _LOG_RESERVE))
        super().close()
        while self._fds:
            os.close(self._fds.pop())

    def _attempt(self, step: Callable[[sqlite3.Connection], T]) -> T:
        try:
            with self:
                if not self.in_transaction:
                    self._begin()
                changes, pages = self.total_changes, self.pragma("page_count")
                result = step(self)
                if is_write := self._migration or self.total_changes != changes:
                    self.held.check()
                    if (needed := self.pragma("page_count")) > pages or self._migration:
                        _allocate(self._fds[0], needed * self._page_size)
        except (sqlite3.OperationalError, OSError) as error:
            code = getattr(error, "sqlite_errorcode", None)
            if code == sqlite3.SQLITE_FULL or disk.is_out_of_space(error):
                raise ResourceExhausted(
                    "the disk of the daemon's state_dir is full; free some space on it"
                ) from error
            raise
        if self._migration:
            self._migration = ""
            self._checkpoint()  # So that the file's header has the format, for `Schema.check`.
        if is_write:
            self._reserve_log()
            self.held.check()  # The file may have been deleted during the commit.
        return result

    def _begin(self) -> None:
        self.executescript(f"BEGIN; {self._migration}")

    def _checkpoint(self) -> bool:
        """Copy the log into the file, so that the next commit reuses it. Say if that worked."""
        try:
            return not self.pragma("wal_checkpoint(RESTART)")
        except sqlite3.OperationalError:
            return False

    def _reserve_log(self) -> None:
        with suppress(OSError):  # The next commit tries again.
            _allocate(self._fds[1], _LOG_RESERVE)

    def _take_reserve(self) -> None:
        """Make the reserve the log, unless a crash left one. With no header, a log is empty."""
        with suppress(OSError):
            if not self._log.exists():
                with self._reserve.open("r+b", buffering=0) as file:
                    file.write(bytes(_LOG_HEADER_SIZE))
                    os.fsync(file.fileno())
                self._reserve.rename(self._log)
        self._reserve.unlink(missing_ok=True)


def _allocate(fd: int, size: int) -> None:
    if (present := os.fstat(fd).st_size) < size:
        os.posix_fallocate(fd, present, size - present)
