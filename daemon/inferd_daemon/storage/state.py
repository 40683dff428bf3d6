"""The state folder: its lock, and its SQLite databases with their formats."""

import fcntl
import os
import shutil
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from inferd.errors import FailedPrecondition, ResourceExhausted

R = TypeVar("R")
_FORMAT_1 = """
CREATE TABLE models (key TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE traces (key TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE periods (minute INT, model TEXT, version INT, calls INT, errors INT, latency BLOB);
CREATE INDEX periods_by_time ON periods (minute);
CREATE TABLE incidents (time REAL, kind TEXT, model TEXT, version INT, detail TEXT, count INT);
CREATE INDEX incidents_by_time ON incidents (time);
"""
# Format 1 does not say which models came from the config file or the repository, so each model gets
# an empty record in both tables, which the next start fills in or deletes.
_FORMAT_2 = """
CREATE TABLE config_loads (key TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE repository_loads (key TEXT PRIMARY KEY, record TEXT NOT NULL);
INSERT INTO config_loads SELECT key, '[]' FROM models;
INSERT INTO repository_loads SELECT key, '[]' FROM models;
"""


class Schema(NamedTuple):
    file: str
    migrations: Sequence[str]
    """Step N takes the file from format N to N + 1. A released step never changes."""

    def check(self, folder: Path) -> None:
        """Refuse a file of a newer format, and leave it as it is."""
        if sqlite3.sqlite_version_info < (3, 35):  # For RETURNING.
            raise FailedPrecondition(
                f"the daemon needs SQLite 3.35 or later, and this Python has "
                f"{sqlite3.sqlite_version}; use a Python that brings its own, as uv's does"
            )
        if not (path := folder / self.file).exists():
            return
        try:
            # With no log beside it the file is whole, and to read it so makes no log either.
            how = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
            with closing(
                sqlite3.connect(f"{path.absolute().as_uri()}?{how}", uri=True)
            ) as database:
                version = _version(database)
        except sqlite3.Error as error:
            raise FailedPrecondition(f"cannot open {path}: {error}") from error
        if version > len(self.migrations):
            raise FailedPrecondition(
                f"{path} has format {version}, and this inferd reads up to "
                f"{len(self.migrations)}; upgrade inferd"
            )

    def open(self, folder: Path) -> sqlite3.Connection:
        """Bring the file to today's format. Each commit on the connection reaches the disk."""
        self.check(folder)
        try:
            database = sqlite3.connect(
                folder / self.file, isolation_level=None, check_same_thread=False
            )
            if not (version := _version(database)):
                database.execute("PRAGMA auto_vacuum = INCREMENTAL")
            database.execute("PRAGMA journal_mode = WAL")
            database.execute("PRAGMA synchronous = FULL")
            for step, script in enumerate(self.migrations[version:], start=version + 1):
                database.executescript(f"BEGIN; {script} PRAGMA user_version = {step}; COMMIT;")
        except sqlite3.Error as error:
            raise FailedPrecondition(f"cannot open {folder / self.file}: {error}") from error
        return database


SCHEMA = Schema("inferd.db", [_FORMAT_1, _FORMAT_2])


class State(NamedTuple):
    folder: Path
    scratch: Path
    """A folder for work in progress, on the same file system. It is emptied at each start."""
    database: sqlite3.Connection


@contextmanager
def open_state(folder: Path, *others: Schema) -> Iterator[State]:
    """Take a state folder for this daemon alone, unless one of its databases is too new."""
    with _locked(folder) as lock:
        for schema in (SCHEMA, *others):
            schema.check(folder)
        scratch = folder / "scratch"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(exist_ok=True)
        with suppress(OSError):  # On a full disk.
            os.ftruncate(lock, 0)
            os.write(lock, f"{os.getpid()}\n".encode())
        with closing(SCHEMA.open(folder)) as database:
            yield State(folder, scratch, database)


class Table(Mapping[str, R]):
    """Records by key: read from memory, and written through to the database as JSON."""

    def __init__(self, database: sqlite3.Connection, name: str, kind: type[R]) -> None:
        self._database, self._name = database, name
        rows = database.execute(f"SELECT key, record FROM {name} ORDER BY rowid")
        self._records = {key: msgspec.json.decode(record, type=kind) for key, record in rows}

    def __getitem__(self, key: str) -> R:
        return self._records[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    def put(self, key: str, record: R, *, anyway: bool = False) -> None:
        """With `anyway`, a record that cannot be written still holds until the daemon stops."""
        if anyway:
            self._records[key] = record
        update = "ON CONFLICT DO UPDATE SET record = excluded.record"
        self._write(
            f"INSERT INTO {self._name} VALUES (?, ?) {update}",
            key,
            msgspec.json.encode(record).decode(),
        )
        self._records[key] = record

    def delete(self, key: str) -> None:
        self._write(f"DELETE FROM {self._name} WHERE key = ?", key)
        del self._records[key]

    def _write(self, statement: str, *values: str) -> None:
        try:
            self._database.execute(statement, values)
        except sqlite3.OperationalError as error:
            raise ResourceExhausted(f"cannot write to the daemon's state_dir: {error}") from error


@contextmanager
def _locked(folder: Path) -> Iterator[int]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "lock").open("a+")
    except OSError as error:
        raise FailedPrecondition(
            f"cannot use {folder} as the state folder: {error.strerror}; choose another --state-dir"
        ) from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.seek(0)
            raise FailedPrecondition(
                f"another daemon (pid {lock.read().strip() or 'unknown'}) is using {folder}; "
                "stop it, or give this one its own --state-dir"
            ) from None
        yield lock.fileno()


def _version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])
