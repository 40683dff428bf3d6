"""The gRPC service for jobs."""

from collections.abc import AsyncIterator
from typing import Any

from inferd.errors import InvalidArgument, PermissionDenied
from inferd.types import JobFilter, JobInfo
from inferd.v1 import jobs_pb2 as pb
from inferd.v1 import jobs_pb2_grpc
from inferd.wire import protos
from inferd.wire.frames import LOW, Reply
from inferd.wire.messages import build, read
from inferd_daemon.ipc import payloads
from inferd_daemon.jobs.bodies import Head
from inferd_daemon.jobs.queue import JobQueue
from inferd_daemon.models.catalog import Catalog
from inferd_daemon.serving.activity import Activity
from inferd_daemon.serving.grpc.streams import MAX_INLINE, CallStreams, chunks_in
from inferd_daemon.serving.guard import caller, check_offered

_FETCH_SECONDS = 0.25
"""How long a fetch waits for its job. A client has few streams, so it waits longer by WaitJob."""
_STREAM_JOBS = "/inferd.v1.JobService/StreamJobs"


class JobService(jobs_pb2_grpc.JobServiceServicer):
    def __init__(
        self, queue: JobQueue, catalog: Catalog, activity: Activity, streams: CallStreams
    ) -> None:
        self._queue, self._store, self._catalog = queue, queue.store, catalog
        self._activity, self._streams = activity, streams

    async def SubmitJob(self, request: pb.SubmitJobRequest, context: Any) -> pb.SubmitJobResponse:
        job = await self._submit(request.head, payloads.chunks_of(b""))
        return build(pb.SubmitJobResponse, job=job)

    async def StreamJobs(
        self, parts: AsyncIterator[pb.StreamJobsRequest], context: Any
    ) -> AsyncIterator[pb.StreamJobsResponse]:
        async for part in self._streams.heads(parts := aiter(parts), _STREAM_JOBS):
            if part.HasField("submit"):
                job = await self._submit(
                    part.submit, chunks_in(parts, part.submit.call.payload_size)
                )
                yield build(pb.StreamJobsResponse, job=job)
                continue
            job, outputs = await self._store.outputs(part.fetch, _scope(), _FETCH_SECONDS)
            response = build(pb.StreamJobsResponse, job=job)
            if not outputs:
                yield response
                continue
            head, chunks = outputs
            protos.fill_reply(response.outputs, _reply(job, head))
            response.chunk = await anext(chunks, b"")
            yield response
            async for chunk in chunks:
                yield pb.StreamJobsResponse(chunk=chunk)

    async def GetJob(self, request: pb.GetJobRequest, context: Any) -> pb.GetJobResponse:
        return build(pb.GetJobResponse, job=await self._store.get(request.id, _scope()))

    async def ListJobs(self, request: pb.ListJobsRequest, context: Any) -> pb.ListJobsResponse:
        wanted = _allowed(read(request.filter, JobFilter), "list jobs")
        jobs, token = await self._queue.page(
            wanted, _scope(), request.page_token, request.page_size
        )
        return build(pb.ListJobsResponse, jobs=jobs, next_page_token=token)

    async def WaitJob(self, request: pb.WaitJobRequest, context: Any) -> pb.WaitJobResponse:
        with self._activity.resting():
            job = await self._store.wait(request.id, _scope(), read(request, JobFilter).state)
        return build(pb.WaitJobResponse, job=job)

    async def GetJobResult(
        self, request: pb.GetJobResultRequest, context: Any
    ) -> pb.GetJobResultResponse:
        job, outputs = await self._store.outputs(request.id, _scope())
        response = build(pb.GetJobResultResponse, job=job)
        if outputs:
            head, chunks = outputs
            if head.payload_size > MAX_INLINE:
                raise InvalidArgument("the outputs are too large for one message; use StreamJobs")
            payload = memoryview(b"".join([chunk async for chunk in chunks]))
            protos.fill_reply(response.outputs, _reply(job, head), inline=payload)
        return response

    async def CancelJob(self, request: pb.CancelJobRequest, context: Any) -> pb.CancelJobResponse:
        return build(pb.CancelJobResponse, job=await self._queue.cancel(request.id, _scope()))

    async def RemoveJobs(
        self, request: pb.RemoveJobsRequest, context: Any
    ) -> pb.RemoveJobsResponse:
        wanted = _allowed(read(request.filter, JobFilter), "remove jobs by a filter")
        count = await self._queue.remove(wanted, _scope())
        return pb.RemoveJobsResponse(count=count)

    async def _submit(self, head: pb.JobHead, chunks: AsyncIterator[bytes]) -> JobInfo:
        check_offered(self._catalog, head.call.model)
        call = protos.request_from_proto(head.call)
        if not head.call.priority:
            call.priority = LOW
        return await self._queue.submit(call, caller.get().name, head.key, head.group, chunks)


def _reply(job: JobInfo, head: Head) -> Reply:
    return Reply(head.values, 0, head.payload_size, job.version)


def _allowed(wanted: JobFilter, action: str) -> JobFilter:
    """Anonymous callers share one owner, so only a job's id shows whose it is."""
    if wanted.id is None and caller.get().is_anonymous:
        raise PermissionDenied(
            f"a caller with no credentials reaches a job only by its id; to {action}, use the "
            "daemon's Unix socket, or give the daemon and the caller a token"
        )
    return wanted


def _scope() -> str | None:
    """The owner whose jobs the caller sees, or None for an administrator, who sees all."""
    return None if (who := caller.get()).is_admin else who.name
