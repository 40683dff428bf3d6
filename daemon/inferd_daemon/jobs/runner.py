"""Running the jobs that are queued: enough at once to fill an engine's batches, and no more."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple, TypeVar

from inferd.errors import EngineCrashed, Error, Overloaded, ResourceExhausted, Unavailable
from inferd.types import JobInfo
from inferd.units import format_size
from inferd.wire.frames import Reply, Request
from inferd_daemon.calls.inference import Inference
from inferd_daemon.ipc import payloads
from inferd_daemon.ipc.channel import explain
from inferd_daemon.jobs import ledger
from inferd_daemon.jobs.bodies import Head
from inferd_daemon.jobs.ledger import Claim, QueueKey
from inferd_daemon.jobs.store import Store
from inferd_daemon.logs import log

T = TypeVar("T")

_WINDOW, _WINDOW_BYTES = 64, 256 << 20
"""For the jobs of one priority, whose lines share it."""
_RETRY_SECONDS = 0.5
_MOST_INTERRUPTIONS = 8


class _Running(NamedTuple):
    line: QueueKey
    size: int
    task: asyncio.Task[None]


class Runner:
    def __init__(self, store: Store, inference: Inference, max_queue: int) -> None:
        self._store, self._inference = store, inference
        self.max_queue = max_queue
        self._running: dict[str, _Running] = {}
        self._last_turns: dict[QueueKey, int] = {}
        self._turns = 0
        store.on_end.append(self._ended)

    async def run(self) -> None:
        """Until cancelled. Jobs that were running when the last daemon died start again."""
        await _insist(lambda: self._store.commits.make(partial(ledger.requeue, True)))
        changed = self._store.commits.changed
        while True:
            changed.clear()
            await _insist(self._start_some)
            await changed.wait()

    async def stop(self, patience: float) -> None:
        """After `run`. The jobs that do not end in time are queued for the next daemon."""
        tasks = [each.task for each in self._running.values()]
        try:
            if tasks:
                await asyncio.wait(tasks, timeout=patience)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            requeued = self._store.commits.make(partial(ledger.requeue, False))
            await asyncio.gather(requeued, return_exceptions=True)

    async def _start_some(self) -> None:
        if (totals := self._store.totals()).size > totals.max_size and totals.ended:
            return  # Results have filled it, and each that expires or is removed makes room.
        waiting = {t.line: t.jobs for t in self._store.commits.summary if t.state == "queued"}
        self._last_turns = {line: self._last_turns.get(line, 0) for line in waiting}
        rivals = Counter(line.priority for line in waiting)
        for line in sorted(waiting, key=lambda line: (line.priority, self._last_turns[line])):
            peers = [each for each in self._running.values() if each.line.priority == line.priority]
            share = min(max(_WINDOW // rivals[line.priority], _WINDOW // 8), self.max_queue)
            own = sum(each.line == line for each in peers)
            # A line that has just come need not wait for the slow jobs that fill the window.
            most = min(share - own, (_WINDOW if own else 2 * _WINDOW) - len(peers))
            most_bytes = _WINDOW_BYTES - sum(each.size for each in peers)
            # Each claim is a commit, so while the engine has plenty, let some gather.
            worth_it = own < share // 2 or min(most, waiting[line]) >= share // 4
            if most > 0 and most_bytes > 0 and worth_it:
                self._last_turns[line] = self._turns = self._turns + 1
                for claim in await self._store.claim(line, most, most_bytes):
                    task = asyncio.create_task(self._see_through(claim, line))
                    self._running[claim.job.id] = _Running(line, claim.job.size, task)

    def _ended(self, job: JobInfo) -> None:
        if running := self._running.pop(job.id, None):
            if job.state == "cancelled":
                running.task.cancel()
            self._store.commits.changed.set()

    async def _see_through(self, claim: Claim, line: QueueKey) -> None:
        while True:
            try:
                return await self._attempt(claim, line)
            except (Overloaded, Unavailable):
                await asyncio.sleep(_RETRY_SECONDS)
            except Exception as exception:
                error = explain(exception)
                log.info("job failed", job=claim.job.id, reason=error.reason, message=str(error))
                await _insist(partial(self._store.fail, claim.job.id, None, error))
                return None

    async def _attempt(self, claim: Claim, line: QueueKey) -> None:
        job = claim.job
        if claim.interruptions >= _MOST_INTERRUPTIONS:
            raise EngineCrashed(
                f"the job was set aside: the daemon died {claim.interruptions} times as it ran"
            )
        head, chunks = self._store.bodies.read(claim.body)
        request = Request(job.model, head.values, head.payload_size, head.outputs, job.version)
        request.request_id, request.priority = job.id, line.priority
        request.peer, request.suspect = f"jobs of {job.owner}", claim.interruptions > 1
        async with self._inference.run(request, chunks, profile=False) as (reply, payload):
            if len(payload) > self._store.max_size:
                raise ResourceExhausted(
                    f"the job's outputs take {format_size(len(payload))}, and the daemon's "
                    f"job_store_size is {format_size(self._store.max_size)}"
                )
            await _insist(partial(self._keep, job.id, reply, payload))

    async def _keep(self, id: str, reply: Reply, payload: memoryview) -> None:
        head = Head(reply.outputs, len(payload))
        await self._store.succeed(id, reply.version, head, payloads.chunks_of(payload))


async def _insist(write: Callable[[], Awaitable[T]]) -> T:
    """A disk that is full, or failing, loses no job: the work waits for it."""
    complained = False
    while True:
        try:
            return await write()
        except (Error, OSError) as error:
            if not complained:
                log.warning("jobs wait for the disk", reason=str(error))
            complained = True
            await asyncio.sleep(_RETRY_SECONDS)
