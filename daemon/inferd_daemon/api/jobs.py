"""JobService."""

from collections.abc import AsyncIterator
from typing import Any

from inferd.errors import InvalidArgument
from inferd.types import JobFilter, JobInfo
from inferd.v1 import jobs_pb2 as pb
from inferd.v1 import jobs_pb2_grpc
from inferd.wire import protos
from inferd.wire.frames import LOW, Reply
from inferd.wire.messages import build, read
from inferd_daemon import payloads
from inferd_daemon.api.activity import Activity
from inferd_daemon.api.chunked import head_and_chunks
from inferd_daemon.api.guard import caller
from inferd_daemon.jobs.desk import Desk


class JobService(jobs_pb2_grpc.JobServiceServicer):
    def __init__(self, desk: Desk, activity: Activity) -> None:
        self._desk, self._store, self._activity = desk, desk.store, activity

    async def SubmitJob(self, request: pb.SubmitJobRequest, context: Any) -> pb.SubmitJobResponse:
        if request.head.call.payload_size != len(payload := request.payload):
            raise InvalidArgument("the payload does not have the call's payload_size")
        job = await self._submit(request.head, payloads.chunks_of(payload))
        return build(pb.SubmitJobResponse, job=job)

    async def StreamSubmitJob(
        self, parts: AsyncIterator[pb.StreamSubmitJobRequest], context: Any
    ) -> pb.StreamSubmitJobResponse:
        job = await self._submit(*await head_and_chunks(parts))
        return build(pb.StreamSubmitJobResponse, job=job)

    async def GetJob(self, request: pb.GetJobRequest, context: Any) -> pb.GetJobResponse:
        return build(pb.GetJobResponse, job=await self._store.get(request.id, _scope()))

    async def ListJobs(self, request: pb.ListJobsRequest, context: Any) -> pb.ListJobsResponse:
        wanted = read(request.filter, JobFilter)
        jobs, token = await self._desk.page(wanted, _scope(), request.page_token, request.page_size)
        return build(pb.ListJobsResponse, jobs=jobs, next_page_token=token)

    async def WaitJob(self, request: pb.WaitJobRequest, context: Any) -> pb.WaitJobResponse:
        with self._activity.resting():
            job = await self._store.wait(request.id, _scope(), read(request, JobFilter).state)
        return build(pb.WaitJobResponse, job=job)

    async def GetJobResult(
        self, request: pb.GetJobResultRequest, context: Any
    ) -> AsyncIterator[pb.GetJobResultResponse]:
        job, outputs = await self._store.outputs(request.id, _scope())
        if not job.done:
            with self._activity.resting():
                await self._store.wait(request.id, _scope())
            job, outputs = await self._store.outputs(request.id, _scope())
        response = build(pb.GetJobResultResponse, job=job)
        if not outputs:
            yield response
            return
        head, chunks = outputs
        protos.fill_reply(response.outputs, Reply(head.values, 0, head.payload_size, job.version))
        response.chunk = await anext(chunks, b"")
        yield response
        async for chunk in chunks:
            yield pb.GetJobResultResponse(chunk=chunk)

    async def CancelJob(self, request: pb.CancelJobRequest, context: Any) -> pb.CancelJobResponse:
        return build(pb.CancelJobResponse, job=await self._desk.cancel(request.id, _scope()))

    async def RemoveJobs(
        self, request: pb.RemoveJobsRequest, context: Any
    ) -> pb.RemoveJobsResponse:
        count = await self._desk.remove(read(request.filter, JobFilter), _scope())
        return pb.RemoveJobsResponse(count=count)

    async def _submit(self, head: pb.JobHead, chunks: AsyncIterator[bytes]) -> JobInfo:
        call = protos.request_from_proto(head.call)
        if not head.call.priority:
            call.priority = LOW
        return await self._desk.submit(call, caller.get().name, head.key, head.group, chunks)


def _scope() -> str | None:
    """Whose jobs the caller sees."""
    return None if (who := caller.get()).is_admin else who.name
