"""SQLite files that say which format they are in."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from inferd.errors import FailedPrecondition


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


def _version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])
