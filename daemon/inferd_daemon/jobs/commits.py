"""A database on a thread of its own. Changes that wait together share one flush to the disk."""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeAlias, TypeVar

from inferd.errors import Error, Internal
from inferd_daemon.storage.database import Database

S = TypeVar("S")
T = TypeVar("T")

_GATHER_SECONDS = 0.003
"""The pause after a commit that several callers shared, so that they share the next too."""

Step: TypeAlias = Callable[[sqlite3.Connection], T]
"""A read or change of the database.

After a rollback it runs again, and it may raise an Error only before it writes.
"""


class Commits(Generic[S]):
    """Runs steps in batches.

    A step runs even if its caller gives up, and its result comes only once it is durable.
    """

    def __init__(self, database: Database, summarize: Step[S]) -> None:
        self._database, self._summarize = database, summarize
        self.summary = summarize(database)
        """The result of `summarize` at the last commit."""
        self.changed = asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "jobs")
        self._pending: list[tuple[Step[Any], asyncio.Future[Any]]] = []
        self._committing: asyncio.Task[None] | None = None

    def make(self, step: Step[T]) -> asyncio.Future[T]:
        self._pending.append((step, result := asyncio.get_running_loop().create_future()))
        self._committing = self._committing or asyncio.create_task(self._commit_all())
        return result

    async def shrink(self) -> None:
        """Give the pages of deleted rows back to the file system, if SQLite can just now."""
        await asyncio.wrap_future(self._thread.submit(self._database.shrink))

    async def close(self) -> None:
        if self._committing:
            await self._committing
        self._thread.shutdown()
        self._database.close()

    async def _commit_all(self) -> None:
        loop = asyncio.get_running_loop()
        while self._pending:
            (steps, futures), self._pending = zip(*self._pending, strict=True), []
            before = self._database.total_changes
            results = await loop.run_in_executor(self._thread, self._commit, steps)
            if self._database.total_changes != before:
                self.changed.set()
            for future, result in zip(futures, results, strict=True):
                if not future.done():
                    failed = isinstance(result, Exception)
                    (future.set_exception if failed else future.set_result)(result)
            if len(steps) > 2:
                await asyncio.sleep(_GATHER_SECONDS)
        self._committing = None

    def _commit(self, steps: tuple[Step[Any], ...]) -> list[Any]:
        """Commit steps together, or else one by one, since a full disk may still take some."""

        def run(database: sqlite3.Connection) -> tuple[list[Any], S]:
            return [_attempt(step, database) for step in steps], self._summarize(database)

        try:
            results, self.summary = self._database.transact(run)
            return results
        except Exception as failure:
            if len(steps) > 1:
                return [self._commit((step,))[0] for step in steps]
            return [_explain(failure)]


def _attempt(step: Step[T], database: sqlite3.Connection) -> T | Error:
    try:
        return step(database)
    except Error as refusal:
        return refusal


def _explain(failure: Exception) -> Exception:
    if not isinstance(failure, sqlite3.OperationalError):
        return failure
    return Internal(f"cannot use the daemon's store of jobs: {failure}")
