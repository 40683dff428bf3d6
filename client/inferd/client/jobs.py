"""The calls that submit jobs and find them again, and a job's own calls."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeVar, get_args

from inferd import errors, names
from inferd.client.arguments import build_request
from inferd.client.base import Base
from inferd.transport.channel import Channel
from inferd.transport.grpc_connections import GrpcConnection, with_chunks
from inferd.transport.pool import Pool
from inferd.transport.waiting import Deadline, deadline_after
from inferd.types import JobFilter, JobInfo, JobState, Priority
from inferd.v1 import jobs_pb2 as pb
from inferd.wire import protos
from inferd.wire.codec import decode_all
from inferd.wire.messages import build, read

T = TypeVar("T")

_PAGE = 1000


class Job(JobInfo, frozen=True, dict=True):
    """A job as it stood when it was asked about. Its calls return it as it stands then."""

    @classmethod
    def of(cls, message: pb.Job, calls: "JobCalls") -> Self:
        job = read(message, cls)
        vars(job)["calls"] = calls
        return job

    async def result(self, timeout: float | None = None) -> dict[str, Any]:
        """Wait for its outputs, or raise the error that it ended with. A timeout leaves it be."""
        deadline, request = deadline_after(timeout), pb.StreamJobsRequest(fetch=self.id)
        fetch = partial(self._calls._exchange, lambda: [request], _receive_result, deadline)
        while (outputs := await fetch()) is None:
            await self._wait_out(None, deadline)
        return outputs

    async def wait(self, timeout: float | None = None) -> "Job":
        """Wait for its outcome, whatever that is."""
        job, deadline = self, deadline_after(timeout)
        while not job.done:
            job = await self._wait_out(None, deadline)
        return job

    async def watch(self, timeout: float | None = None) -> AsyncGenerator["Job"]:
        """Yield it as it stood, and then in each state that it is seen to reach."""
        deadline = deadline_after(timeout)
        yield (job := self)
        while not job.done:
            if (state := job.state) != (job := await self._wait_out(state, deadline)).state:
                yield job

    async def cancel(self, timeout: float | None = None) -> "Job":
        """End it, and stop its run. If it has an outcome already, it keeps that."""
        calls, request = self._calls, pb.CancelJobRequest(id=self.id)
        response = await calls._call(request, timeout)
        return Job.of(response.job, calls)

    @property
    def _calls(self) -> "JobCalls":
        if "calls" not in vars(self):
            raise errors.FailedPrecondition("a copy of a job has no client; use `client.job(id)`")
        return vars(self)["calls"]  # type: ignore[no-any-return]

    async def _wait_out(self, state: JobState | None, deadline: Deadline) -> "Job":
        channel = self._calls._channel
        request = build(pb.WaitJobRequest, id=self.id, state=state)
        response = await channel.call(request, deadline)
        return Job.of(response.job, self._calls)


class JobCalls(Base):
    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._job_streams: Pool[GrpcConnection] = channel.new_pool()

    async def submit(
        self,
        model: str,
        inputs: Mapping[str, object],
        *,
        outputs: Sequence[str] | None = None,
        version: int | None = None,
        priority: Priority = "low",
        key: str | None = None,
        group: str | None = None,
        timeout: float | None = None,
    ) -> Job:
        """Hand a call to the daemon, and return once it is on disk there.

        A second submit with the same `key` returns the first one's job. `group` is for `jobs`.
        """
        deadline = deadline_after(timeout)
        if isinstance(inputs, Mapping):  # So that equal inputs are equal bytes, for the key.
            inputs = dict(sorted(inputs.items(), key=lambda item: str(item[0])))
        request, payload = build_request(model, inputs, outputs, version, priority)
        # Without a key, a submit that is cut off and sent again would make two jobs.
        head = build(pb.JobHead, key=key or names.secret_key(), group=group)
        protos.fill_request((first := pb.StreamJobsRequest(submit=head)).submit.call, request)
        parts = partial(with_chunks, first, payload)
        return Job.of(await self._exchange(parts, _receive_job, deadline), self)

    async def job(self, id: str, *, timeout: float | None = None) -> Job:
        """Find a job, whichever process submitted it."""
        request = build(pb.GetJobRequest, id=id)
        response = await self._call(request, timeout)
        return Job.of(response.job, self)

    async def jobs(
        self,
        *,
        model: str | None = None,
        state: JobState | None = None,
        group: str | None = None,
        limit: int | None = 100,
        timeout: float | None = None,
    ) -> list[Job]:
        """The newest jobs that match, newest first. With a `limit` of None, all of them."""
        channel, deadline = self._channel, deadline_after(timeout)
        request = build(pb.ListJobsRequest, filter=_filter(None, model, state, group))
        found: list[Job] = []
        while limit is None or len(found) < limit:
            request.page_size = _PAGE if limit is None else min(limit - len(found), _PAGE)
            page = await channel.call(request, deadline)
            found += [Job.of(job, self) for job in page.jobs]
            request.page_token = page.next_page_token
            if not request.page_token:
                break
        return found

    async def remove_jobs(
        self,
        id: str | None = None,
        *,
        model: str | None = None,
        state: JobState | None = None,
        group: str | None = None,
        timeout: float | None = None,
    ) -> int:
        """Delete the jobs that match and have ended, with their results, and return how many."""
        request = build(pb.RemoveJobsRequest, filter=_filter(id, model, state, group))
        return int((await self._call(request, timeout)).count)

    async def _exchange(
        self,
        requests: Callable[[], Iterable[pb.StreamJobsRequest]],
        receive: Callable[[GrpcConnection, Deadline], Awaitable[T]],
        deadline: Deadline,
    ) -> T:
        """On an RPC that stays open, since to open one costs as much as a small job."""

        async def converse(stream: GrpcConnection) -> T:
            await stream.write(requests(), deadline, is_all=False)
            return await receive(stream, deadline)

        attempt = partial(self._channel.using, self._job_streams, converse, deadline)
        return await self._channel.retrying(attempt, deadline)


def _filter(
    id: str | None, model: str | None, state: JobState | None, group: str | None
) -> JobFilter:
    if state not in (None, *get_args(JobState)):
        raise errors.InvalidArgument(
            f"{state!r:.40} is not a state; a job is {', '.join(get_args(JobState))}"
        )
    return JobFilter(id, model, state, group)


async def _receive_job(stream: GrpcConnection, deadline: Deadline) -> pb.Job:
    response: pb.StreamJobsResponse = await stream.read_more(deadline)
    return response.job


async def _receive_result(stream: GrpcConnection, deadline: Deadline) -> dict[str, Any] | None:
    """None if the job has not ended."""
    first = await stream.read_more(deadline)
    if first.job.error_reason:
        raise errors.from_reason(first.job.error_reason, first.job.error)
    if not first.HasField("outputs"):
        return None
    reply = protos.reply_from_proto(first.outputs)
    return decode_all(reply.outputs, await stream.read_payload(reply, first.chunk, deadline))
