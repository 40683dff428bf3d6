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
from inferd_daemon import tasks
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
"""The most jobs, and bytes, that run at once. The queues of one priority share these."""
_RETRY_SECONDS = 0.5
_MOST_INTERRUPTIONS = 8


class _Running(NamedTuple):
    queue: QueueKey
    size: int
    task: asyncio.Task[None]


class Runner:
    def __init__(self, store: Store, inference: Inference, max_queue: int) -> None:
        self._store, self._inference = store, inference
        self.max_queue = max_queue
        self._running: dict[str, _Running] = {}
        self._last_served: dict[QueueKey, int] = {}
        self._claims = 0
        store.on_end.append(self._ended)

    async def run(self) -> None:
        """Start jobs until cancelled, including those that were running when a daemon died."""
        await _retry_on_disk_error(lambda: self._store.commits.make(partial(ledger.requeue, True)))
        await tasks.keep("jobs", self._start_all)

    async def _start_all(self) -> None:
        changed = self._store.commits.changed
        while True:
            changed.clear()
            await _retry_on_disk_error(self._start_some)
            await changed.wait()

    async def stop(self, patience: float) -> None:
        """Wait for the running jobs, after `run` has ended. Any that are late are queued again."""
        running = [each.task for each in self._running.values()]
        try:
            if running:
                await asyncio.wait(running, timeout=patience)
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)
            requeued = self._store.commits.make(partial(ledger.requeue, False))
            await asyncio.gather(requeued, return_exceptions=True)

    async def _start_some(self) -> None:
        if (totals := self._store.totals()).size > totals.max_size and totals.ended:
            return  # Results fill the store. Wait for some to expire or be removed.
        waiting = {t.queue: t.jobs for t in self._store.commits.summary if t.state == "queued"}
        self._last_served = {queue: self._last_served.get(queue, 0) for queue in waiting}
        queues_by_priority = Counter(queue.priority for queue in waiting)
        for queue in sorted(waiting, key=lambda queue: (queue.priority, self._last_served[queue])):
            peers = [
                each for each in self._running.values() if each.queue.priority == queue.priority
            ]
            share = min(
                max(_WINDOW // queues_by_priority[queue.priority], _WINDOW // 8), self.max_queue
            )
            own = sum(each.queue == queue for each in peers)
            # A new queue need not wait for the slow jobs that fill the window.
            most = min(share - own, (_WINDOW if own else 2 * _WINDOW) - len(peers))
            most_bytes = _WINDOW_BYTES - sum(each.size for each in peers)
            # Each claim is a commit, so while the engine has plenty, let some gather.
            worth_it = own < share // 2 or min(most, waiting[queue]) >= share // 4
            if most > 0 and most_bytes > 0 and worth_it:
                self._last_served[queue] = self._claims = self._claims + 1
                for claim in await self._store.claim(queue, most, most_bytes):
                    task = asyncio.create_task(self._run_job(claim, queue))
                    self._running[claim.job.id] = _Running(queue, claim.job.size, task)

    def _ended(self, job: JobInfo) -> None:
        if running := self._running.pop(job.id, None):
            if job.state == "cancelled":
                running.task.cancel()
            self._store.commits.changed.set()

    async def _run_job(self, claim: Claim, queue: QueueKey) -> None:
        while True:
            try:
                return await self._attempt(claim, queue)
            except (Overloaded, Unavailable):
                await asyncio.sleep(_RETRY_SECONDS)
            except Exception as exception:
                error = explain(exception)
                log.info("job failed", job=claim.job.id, reason=error.reason, message=str(error))
                await _retry_on_disk_error(partial(self._store.fail, claim.job.id, None, error))
                return None

    async def _attempt(self, claim: Claim, queue: QueueKey) -> None:
        job = claim.job
        if claim.interruptions >= _MOST_INTERRUPTIONS:
            raise EngineCrashed(
                f"the job was set aside: the daemon died {claim.interruptions} times as it ran"
            )
        head, chunks = self._store.bodies.read(claim.body)
        request = Request(job.model, head.values, head.payload_size, head.outputs, job.version)
        request.request_id, request.priority = job.id, queue.priority
        request.peer, request.suspect = f"jobs of {job.owner}", claim.interruptions > 1
        request.caller = request.peer if job.owner else "jobs"
        async with self._inference.run(request, chunks, profile=False) as (reply, payload):
            if len(payload) > self._store.max_size:
                raise ResourceExhausted(
                    f"the job's outputs take {format_size(len(payload))}, and the daemon's "
                    f"job_store_size is {format_size(self._store.max_size)}"
                )
            await _retry_on_disk_error(partial(self._store_outputs, job.id, reply, payload))

    async def _store_outputs(self, id: str, reply: Reply, payload: memoryview) -> None:
        head = Head(reply.outputs, len(payload))
        await self._store.succeed(id, reply.version, head, payloads.chunks_of(payload))


async def _retry_on_disk_error(write: Callable[[], Awaitable[T]]) -> T:
    """Retry a write until it succeeds, so that a full or failing disk loses no job."""
    complained = False
    while True:
        try:
            return await write()
        except (Error, OSError) as error:
            if not complained:
                log.warning("jobs wait for the disk", reason=str(error))
            complained = True
            await asyncio.sleep(_RETRY_SECONDS)
