"""The state folder: its lock, its folders, and the tables of its main database."""

import fcntl
import os
import shutil
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from inferd.errors import FailedPrecondition, ResourceExhausted
from inferd_daemon.storage.database import Database, Schema
from inferd_daemon.storage.held import HeldPaths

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
_FORMAT_3 = """
ALTER TABLE periods RENAME COLUMN minute TO start;
ALTER TABLE periods ADD COLUMN seconds REAL NOT NULL DEFAULT 60;
ALTER TABLE periods ADD COLUMN detail BLOB NOT NULL DEFAULT x'';
CREATE INDEX fine_periods ON periods (start) WHERE seconds < 60;
"""
SCHEMA = Schema("inferd.db", [_FORMAT_1, _FORMAT_2, _FORMAT_3])

_WHEN_LOST = (
    ", so the daemon can store nothing, though its warm models still answer; "
    "move it back, or restart the daemon"
)


class State(NamedTuple):
    folder: Path
    scratch: Path
    """A folder for work in progress, on the same file system. It is emptied at each start."""
    database: Database
    held: HeldPaths
    """What must stay in place for a write to be found again after a restart."""

    def mend(self) -> None:
        """Make the folders that the daemon can lose without harm, if they are missing."""
        for folder in (self.scratch, self.folder / "traces"):
            with suppress(OSError):  # On a full disk, it waits for the next time.
                folder.mkdir(exist_ok=True)


@contextmanager
def open_state(folder: Path, *others: Schema) -> Iterator[State]:
    """Take a state folder for this daemon alone, unless one of its databases is too new."""
    with _locked(folder) as lock, closing(HeldPaths(_WHEN_LOST)) as held:
        for schema in (SCHEMA, *others):
            schema.check(folder)
        held.add(folder)
        with suppress(OSError):  # On a full disk.
            os.ftruncate(lock, 0)
            os.write(lock, f"{os.getpid()}\n".encode())
        _empty(scratch := folder / "scratch")
        with closing(SCHEMA.open(folder, held)) as database:
            (state := State(folder, scratch, database, held)).mend()
            yield state


class Table(Mapping[str, R]):
    """Records by key: read from memory, and written through to the database as JSON."""

    def __init__(self, database: Database, name: str, kind: type[R]) -> None:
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
            self._database.transact(lambda database: database.execute(statement, values))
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


def _empty(folder: Path) -> None:
    """The folder itself stays, since a full disk might not let it be made again."""
    for path in folder.glob("*"):
        shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            path.unlink()
