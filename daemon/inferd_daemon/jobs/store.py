"""The jobs on disk, and waiting for them to change."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from inferd.errors import Error, ResourceExhausted
from inferd.types import JobFilter, JobInfo, JobState, JobTotals
from inferd.units import format_size
from inferd.wire.sizes import inline_size
from inferd_daemon.jobs import ledger
from inferd_daemon.jobs.bodies import Bodies, Body, Head
from inferd_daemon.jobs.commits import Commits
from inferd_daemon.jobs.ledger import Claim, Ending, QueueKey, Submission
from inferd_daemon.storage import disk
from inferd_daemon.storage.held import HeldPaths

_WAIT_SECONDS = 5.0
_REMOVED_AT_ONCE = 100


class Store:
    """Where a method takes an owner, it sees only that owner's jobs; with None it sees all."""

    def __init__(self, folder: Path, max_size: int, held: HeldPaths) -> None:
        self._folder, self.max_size, self._held = folder, max_size, held
        self.bodies = Bodies(folder / "jobs")
        held.add(folder / "jobs")
        database = ledger.SCHEMA.open(folder, held)
        self.bodies.sweep(ledger.files(database))
        self.commits = Commits(database, ledger.tallies)
        self.on_end: list[Callable[[JobInfo], None]] = []
        self._waiters: dict[str, dict[asyncio.Future[JobInfo], JobState | None]] = defaultdict(dict)

    def totals(self) -> JobTotals:
        counts = Counter[str]()
        for tally in (tallies := self.commits.summary):
            counts[tally.state] += tally.jobs
        queued, running = counts.pop("queued", 0), counts.pop("running", 0)
        return JobTotals(
            queued, running, counts.total(), sum(t.size for t in tallies), self.max_size
        )

    async def add(
        self,
        queue: QueueKey,
        version: int,
        key: str,
        group: str,
        head: Head,
        chunks: AsyncIterator[bytes],
    ) -> JobInfo:
        size = _size(head)
        refusal = self._why_no_room(size)
        # A retry must still find its job, which may be the very one that filled the store.
        if refusal and not await self.commits.make(partial(ledger.has_key, queue.owner, key)):
            raise refusal
        body = await self._write_body(head, chunks)
        new = Submission(queue, version, key, group, body, size)
        added = self.commits.make(partial(ledger.add, new, self.max_size))

        def delete_unless_added(_: object) -> None:
            if added.exception() or not added.result()[1]:
                self.bodies.delete([body.file])

        added.add_done_callback(delete_unless_added)
        return (await asyncio.shield(added))[0]

    async def get(self, id: str, owner: str | None) -> JobInfo:
        return await self.commits.make(partial(ledger.get, id, owner))

    async def find(
        self, wanted: JobFilter, owner: str | None, before: str, limit: int
    ) -> list[JobInfo]:
        step = partial(ledger.find, wanted, owner, ledger.number_of(before), limit)
        return await self.commits.make(step)

    async def wait(self, id: str, owner: str | None, state: JobState | None = None) -> JobInfo:
        """Wait until the job ends or leaves `state`, but at most a few seconds."""
        with self._waiting_for(id, state) as change:
            if (job := await self.get(id, owner)).done or state not in (None, job.state):
                return job
            await asyncio.wait([change], timeout=_WAIT_SECONDS)
            return change.result() if change.done() else await self.get(id, owner)

    async def outputs(
        self, id: str, owner: str | None, patience: float = 0.0
    ) -> tuple[JobInfo, tuple[Head, AsyncIterator[bytes]] | None]:
        step = partial(ledger.get_with_outputs, id, owner)
        with self._waiting_for(id, None) as change:
            job, body = await self.commits.make(step)
            if not job.done and (await asyncio.wait([change], timeout=patience))[0]:
                job, body = await self.commits.make(step)
        return job, body and self.bodies.read(body)

    async def claim(self, queue: QueueKey, most: int, most_bytes: int) -> list[Claim]:
        claims = await self.commits.make(partial(ledger.claim, queue, most, most_bytes))
        for claim in claims:
            self._wake_waiters(claim.job)
        return claims

    async def succeed(
        self, id: str, version: int, head: Head, chunks: AsyncIterator[bytes]
    ) -> None:
        await self._end(
            id, None, Ending(await self._write_body(head, chunks), _size(head), version)
        )

    async def fail(self, id: str, owner: str | None, error: Error) -> JobInfo:
        """With `Cancelled`, this cancels the job."""
        return await self._end(id, owner, Ending(error=error))

    async def remove(self, wanted: JobFilter, owner: str | None, age: float = 0.0) -> int:
        """Remove ended jobs a few at a time, so that submits are not held up."""

        def delete_files(removed: asyncio.Future[tuple[int, list[str]]]) -> None:
            self.bodies.delete([] if removed.exception() else removed.result()[1])

        total, limit, ended_before = 0, _REMOVED_AT_ONCE, time.time() - age
        while True:
            step = partial(ledger.remove, wanted, owner, ended_before, limit)
            (removed := self.commits.make(step)).add_done_callback(delete_files)
            try:
                count, _ = await asyncio.shield(removed)
            except ResourceExhausted:
                if not (limit := limit // 10):  # On a full disk, fewer may fit in the log.
                    raise
                continue
            total += count
            if count < limit:
                break
        if total:
            await self.commits.shrink()
        return total

    async def _write_body(self, head: Head, chunks: AsyncIterator[bytes]) -> Body:
        try:
            return await self.bodies.write(head, chunks)
        except FileNotFoundError:
            self._held.check()
            raise

    async def _end(self, id: str, owner: str | None, ending: Ending) -> JobInfo:
        ended = self.commits.make(partial(ledger.end, id, owner, ending))

        def follow_up(_: object) -> None:
            if ended.exception():
                return self.bodies.delete([ending.body.file] if ending.body else [])
            job, just_now, unused = ended.result()
            if just_now:
                self._wake_waiters(job)
                for listener in self.on_end:
                    listener(job)
            return self.bodies.delete(unused)

        ended.add_done_callback(follow_up)
        return (await asyncio.shield(ended))[0]

    @contextmanager
    def _waiting_for(self, id: str, state: JobState | None) -> Iterator[asyncio.Future[JobInfo]]:
        """Yield a future that gets the job when it ends, or leaves `state`."""
        change: asyncio.Future[JobInfo] = asyncio.get_running_loop().create_future()
        self._waiters[id][change] = state
        try:
            yield change
        finally:
            del self._waiters[id][change]
            if not self._waiters[id]:
                del self._waiters[id]

    def _wake_waiters(self, job: JobInfo) -> None:
        for change, state in self._waiters.get(job.id, {}).items():
            if (job.done or state not in (None, job.state)) and not change.done():
                change.set_result(job)

    def _why_no_room(self, size: int) -> ResourceExhausted | None:
        room = disk.room(self._folder)
        if size + disk.LEAST_FREE > room.free or not room.has_inodes:
            left = format_size(room.free) if room.has_inodes else "no inodes"
            return ResourceExhausted(
                f"the disk of the daemon's state_dir is full: it has {left} free, "
                f"and the job takes {format_size(size)}; free some space on it"
            )
        return ledger.why_no_room(self.totals().size, size, self.max_size)


def _size(head: Head) -> int:
    return head.payload_size + sum(map(inline_size, head.values.values()))
