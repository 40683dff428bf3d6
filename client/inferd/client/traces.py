"""The calls that record traces and fetch them."""

import io
import os
from collections.abc import AsyncGenerator, Sequence

from inferd.analysis.trace.file import Trace
from inferd.client import arguments
from inferd.client.arguments import Duration, Size
from inferd.client.base import Base
from inferd.errors import Internal
from inferd.transport.waiting import deadline_after
from inferd.types import Capture, CaptureOptions
from inferd.v1 import traces_pb2
from inferd.wire.messages import build, read


class TraceCalls(Base):
    async def start_trace(
        self,
        model: str | Sequence[str] | None = None,
        *,
        duration: Duration | None = None,
        runs: int | None = None,
        sample: int | None = None,
        slower_than: Duration | None = None,
        keep_inputs: bool = False,
        max_size: Size | None = None,
        cuda_gpu_trace: bool = False,
        id: str | None = None,
        temporary: bool = False,
        timeout: float | None = None,
    ) -> Capture:
        """Start tracing one model, several, or by default all.

        One capture runs at a time, or two if one of them has `slower_than`.
        It ends after `duration` or `runs`, if given, and keeps the newest requests that fit in
        `max_size`. `sample=N` records one request in N. `slower_than` records every request that
        took so long, and times the operators of only one in `sample`, by default 100. `id` names
        the trace, so that several daemons' can share one. A `temporary` capture also ends when this
        client closes or dies.
        """
        options = CaptureOptions(
            models=arguments.model_names(model),
            max_size=arguments.size(max_size),
            duration=arguments.seconds(duration),
            runs=runs,
            sample=sample,
            slower_than=arguments.seconds(slower_than),
            keep_inputs=keep_inputs,
            cuda_gpu_trace=cuda_gpu_trace,
        )
        request = build(traces_pb2.StartTraceRequest, options=options, id=id)
        if temporary:
            lease, deadline = traces_pb2.LeaseTraceRequest(start=request), deadline_after(timeout)
            return await self._channel.lease(lease, _started, lambda c: (Capture, c.id), deadline)
        response = await self._call_once(request, timeout)
        return read(response.capture, Capture)

    async def stop_trace(self, id: str | None = None, *, timeout: float | None = None) -> Capture:
        """End the newest capture, or the one with that id, and return once it is stored."""
        request = build(traces_pb2.StopTraceRequest, id=id)
        try:
            capture = read((await self._call_once(request, timeout)).capture, Capture)
            id = capture.id
        finally:
            self._channel.drop((Capture, id))
        return capture

    async def traces(self, *, timeout: float | None = None) -> list[Capture]:
        """The stored traces and the running capture, oldest first."""
        request = traces_pb2.ListTracesRequest()
        response = await self._call(request, timeout)
        return [read(capture, Capture) for capture in response.captures]

    async def pull_trace(
        self, id: str, path: str | os.PathLike[str] | None = None, *, timeout: float | None = None
    ) -> Trace:
        """Fetch a trace, and save it if a path is given."""

        async def join(parts: AsyncGenerator[traces_pb2.PullTraceResponse]) -> bytes:
            data = io.BytesIO()
            async for part in parts:
                data.write(part.chunk)
            return data.getvalue()

        channel, request = self._channel, build(traces_pb2.PullTraceRequest, id=id)
        deadline = deadline_after(timeout)
        trace = Trace(await channel.stream(lambda: [request], join, deadline))
        if path is not None:
            await channel.waiter.offload(lambda: trace.save(path))
        return trace

    async def remove_trace(self, id: str, *, timeout: float | None = None) -> None:
        """Delete a stored trace."""
        request = build(traces_pb2.RemoveTraceRequest, id=id)
        await self._call_once(request, timeout)


async def _started(responses: AsyncGenerator[traces_pb2.LeaseTraceResponse]) -> Capture:
    async for response in responses:
        return read(response.capture, Capture)
    raise Internal("the daemon ended the call before its result")
