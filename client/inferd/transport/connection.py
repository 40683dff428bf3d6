"""The gRPC side of a client: stubs, deadlines, reconnection and the translation of errors."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from typing import Any, TypeVar

import grpc

from inferd import errors
from inferd.transport import failures
from inferd.transport.addresses import Address, UnixAddress, boot_id
from inferd.transport.transport import Transport
from inferd.v1 import (
    blobs_pb2_grpc,
    cache_pb2_grpc,
    compiler_pb2_grpc,
    devices_pb2_grpc,
    history_pb2_grpc,
    inference_pb2_grpc,
    intermediates_pb2_grpc,
    jobs_pb2_grpc,
    models_pb2_grpc,
    sessions_pb2_grpc,
    status_pb2,
    status_pb2_grpc,
    traces_pb2_grpc,
    tuning_pb2_grpc,
    usage_pb2_grpc,
)

T = TypeVar("T")

CONNECT_SECONDS = 10.0
_RETRY_SECONDS = 0.05
_OPENING_ATTEMPTS = 4
"""A balancer may have chosen a daemon that was just going."""


def deadline_after(timeout: float | None) -> float | None:
    """The moment on the monotonic clock at which a timeout passes."""
    if timeout is None:
        return None
    if not (isinstance(timeout, int | float) and timeout >= 0):
        raise errors.InvalidArgument(f"a timeout is a number of seconds, not {timeout!r}")
    return time.monotonic() + timeout if timeout < 1e9 else None


def time_left(deadline: float | None) -> float | None:
    return None if deadline is None else max(deadline - time.monotonic(), 0.0)


class Connection:
    def __init__(self, address: Address, transport: Transport, reconnect_timeout: float) -> None:
        self.address = address
        self.transport = transport
        self._reconnect_timeout = reconnect_timeout
        self._closed_because = ""
        self.is_balanced = False
        self.is_local = False
        """Whether lanes can be had. A Unix socket may be a balancer's, or a tunnel's."""
        self.blobs = blobs_pb2_grpc.BlobServiceStub(transport.channel)
        self.cache = cache_pb2_grpc.CacheServiceStub(transport.channel)
        self.compiler = compiler_pb2_grpc.CompilerServiceStub(transport.channel)
        self.devices = devices_pb2_grpc.DeviceServiceStub(transport.channel)
        self.history = history_pb2_grpc.HistoryServiceStub(transport.channel)
        self.inference = inference_pb2_grpc.InferenceServiceStub(transport.channel)
        self.intermediates = intermediates_pb2_grpc.IntermediateServiceStub(transport.channel)
        self.jobs = jobs_pb2_grpc.JobServiceStub(transport.channel)
        self.models = models_pb2_grpc.ModelServiceStub(transport.channel)
        self.sessions = sessions_pb2_grpc.SessionServiceStub(transport.channel)
        self.status = status_pb2_grpc.StatusServiceStub(transport.channel)
        self.traces = traces_pb2_grpc.TraceServiceStub(transport.channel)
        self.tuning = tuning_pb2_grpc.TuningServiceStub(transport.channel)
        self.usage = usage_pb2_grpc.UsageServiceStub(transport.channel)

    async def open(self) -> None:
        """Fail at once if no daemon is there: only one that was seen before is waited for."""
        request = status_pb2.GetStatusRequest()
        for attempts_left in reversed(range(_OPENING_ATTEMPTS)):
            try:
                with self.while_open():
                    answer = await self.transport.call(
                        self.status.GetStatus, request, CONNECT_SECONDS
                    )
                break
            except grpc.RpcError as failure:
                error = self.translate(failure)
                if attempts_left and failures.may_pass(failure, error):
                    continue
            await self.close()
            if isinstance(error, errors.DeadlineExceeded):
                error = errors.Unavailable(f"the daemon at {self.address} does not answer")
            raise error
        self.is_balanced, theirs = answer.status.balanced, answer.status.boot_id
        if isinstance(self.address, UnixAddress) and not self.is_balanced:
            self.is_local = theirs in ("", ours := boot_id()) or not ours

    async def close(self) -> None:
        if not self._closed_because:
            self._closed_because = "this client is closed"
            await self.transport.close()

    def abandon(self, reason: str) -> None:
        """Refuse all further calls, without touching the channel."""
        self._closed_because = reason

    async def call(self, method: Any, request: Any, deadline: float | None) -> Any:
        """Call an RPC that is safe to repeat."""
        return await self.persist(lambda left: self.transport.call(method, request, left), deadline)

    async def call_once(self, method: Any, request: Any, deadline: float | None) -> Any:
        """Wait until the daemon is there, then call an RPC that must not happen twice."""
        await self.call(self.status.GetStatus, status_pb2.GetStatusRequest(), deadline)
        try:
            with self.while_open():
                return await self.transport.call(method, request, time_left(deadline))
        except grpc.RpcError as failure:
            raise self.translate(failure) from None

    async def stream(
        self,
        method: Any,
        request: Callable[[], Any],
        consume: Callable[[AsyncGenerator[Any]], Awaitable[T]],
        deadline: float | None,
    ) -> T:
        """Call a streaming RPC that is safe to repeat. `consume` starts afresh each time."""

        async def attempt(left: float | None) -> T:
            async with aclosing(self.transport.stream(method, request(), left)) as responses:
                return await consume(responses)

        return await self.persist(attempt, deadline)

    async def persist(
        self, attempt: Callable[[float | None], Awaitable[T]], deadline: float | None
    ) -> T:
        """Repeat an attempt while the daemon is away, up to the deadline or else for a while."""
        give_up = deadline
        while True:
            try:
                with self.while_open():
                    return await attempt(time_left(deadline))
            except grpc.RpcError as failure:
                error = self.translate(failure)
            give_up = give_up or time.monotonic() + self._reconnect_timeout
            away = isinstance(error, errors.Unavailable | errors.Cancelled)
            if not away or time.monotonic() + 2 * _RETRY_SECONDS > give_up:
                raise error
            await self.transport.sleep(_RETRY_SECONDS)

    @contextmanager
    def while_open(self) -> Iterator[None]:
        """Refuse a call once the client is closed, and say so if closing is what ended it."""
        if not self._closed_because:
            try:
                yield
                return
            except asyncio.CancelledError:  # How grpc.aio ends the calls of a closed channel.
                task = asyncio.current_task()
                if not self._closed_because or (task and task.cancelling()):
                    raise
            except (grpc.RpcError, grpc.aio.UsageError, ValueError):
                if not self._closed_because:
                    raise
        raise errors.FailedPrecondition(self._closed_because) from None

    def translate(self, failure: grpc.RpcError) -> errors.Error:
        return failures.translate(failure, self.address, self.transport.credentials)
