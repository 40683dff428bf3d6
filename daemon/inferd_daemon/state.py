"""The state folder: its lock and its database."""

import fcntl
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from inferd.errors import FailedPrecondition

# Step N takes the folder from format N to N + 1. A released step never changes.
_MIGRATIONS = [
    """
    CREATE TABLE models (name TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE traces (id TEXT PRIMARY KEY, record TEXT NOT NULL);
    """,
]
FORMAT_VERSION = len(_MIGRATIONS)


class State(NamedTuple):
    folder: Path
    scratch: Path
    """For work in progress, on the same file system. Emptied at each start."""
    database: sqlite3.Connection


@contextmanager
def open_state(folder: Path) -> Iterator[State]:
    """Take a state folder for this daemon alone."""
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder), closing(_open_database(folder / "inferd.db")) as database:
        scratch = folder / "scratch"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(exist_ok=True)
        yield State(folder, scratch, database)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with (folder / "lock").open("a+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.seek(0)
            raise FailedPrecondition(
                f"another daemon (pid {lock.read().strip() or 'unknown'}) is using {folder}; "
                "stop it, or give this one its own --state-dir"
            ) from None
        lock.truncate(0)
        print(os.getpid(), file=lock, flush=True)
        yield


def _open_database(path: Path) -> sqlite3.Connection:
    try:
        database = sqlite3.connect(path, isolation_level=None)
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            database.close()
            raise FailedPrecondition(
                f"{path} has format {version}, and this inferd reads up to {FORMAT_VERSION}; "
                "upgrade inferd"
            )
        database.execute("PRAGMA journal_mode = WAL")
        for step, script in enumerate(_MIGRATIONS[version:], start=version + 1):
            database.executescript(f"BEGIN; {script} PRAGMA user_version = {step}; COMMIT;")
    except sqlite3.Error as error:
        raise FailedPrecondition(f"cannot open {path}: {error}") from error
    return database
