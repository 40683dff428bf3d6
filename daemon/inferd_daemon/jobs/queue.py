"""The operations that callers have on jobs: submit, list, cancel and remove."""

import asyncio
from collections.abc import AsyncIterator

from inferd.errors import Cancelled, Error, FailedPrecondition, InvalidArgument
from inferd.types import JobFilter, JobInfo
from inferd.wire.frames import Request
from inferd.wire.sizes import check_limits
from inferd_daemon.ipc.limits import check_request
from inferd_daemon.jobs.bodies import Head
from inferd_daemon.jobs.ledger import QueueKey, number_of
from inferd_daemon.jobs.store import Store
from inferd_daemon.logs import log
from inferd_daemon.models.catalog import Catalog

_LONGEST_LABEL = 256
_USUAL_PAGE, _LARGEST_PAGE = 100, 1000
_EXPIRY_SECONDS = 60.0


class JobQueue:
    def __init__(
        self, store: Store, catalog: Catalog, max_request_size: int, retention: float
    ) -> None:
        self.store, self._catalog = store, catalog
        self._max_request_size, self.retention = max_request_size, retention

    async def submit(
        self, call: Request, owner: str, key: str, group: str, chunks: AsyncIterator[bytes]
    ) -> JobInfo:
        """Store a job. Its inputs are checked when it runs, since the model may change by then."""
        check_request(call, self._max_request_size)
        for value in call.inputs.values():
            check_limits(value)
        if max(len(key), len(group)) > _LONGEST_LABEL:
            raise InvalidArgument(f"a job's key and group have at most {_LONGEST_LABEL} characters")
        self._catalog.registration(call.model).version(call.version).check_in_service(call.model)
        head = Head(call.inputs, call.payload_size, call.outputs)
        queue = QueueKey(call.priority, call.model, owner)
        return await self.store.add(queue, call.version, key, group, head, chunks)

    async def page(
        self, wanted: JobFilter, owner: str | None, token: str, size: int
    ) -> tuple[list[JobInfo], str]:
        """Some jobs, and the token for the next page."""
        if token and not number_of(token):
            raise InvalidArgument(f"{token!r:.60} is not a page token")
        size = min(size or _USUAL_PAGE, _LARGEST_PAGE)
        jobs = await self.store.find(wanted, owner, token, size + 1)
        return jobs[:size], jobs[size - 1].id if len(jobs) > size else ""

    async def cancel(self, id: str, owner: str | None) -> JobInfo:
        return await self.store.fail(id, owner, Cancelled(f"job {id} was cancelled"))

    async def remove(self, wanted: JobFilter, owner: str | None) -> int:
        if wanted.id is not None and not (await self.store.get(wanted.id, owner)).done:
            raise FailedPrecondition(f"job {wanted.id} has not ended; cancel it first")
        return await self.store.remove(wanted, owner)

    async def expire(self) -> None:
        """Remove the jobs that are past their retention, until cancelled."""
        while True:
            try:
                if self.retention:
                    await self.store.remove(JobFilter(), None, self.retention)
            except (Error, OSError) as error:
                log.warning("cannot remove old jobs", reason=str(error))
            await asyncio.sleep(min(_EXPIRY_SECONDS, self.retention or _EXPIRY_SECONDS))
