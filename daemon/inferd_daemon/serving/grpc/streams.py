"""Helpers for streaming RPCs: calls sent as a head and chunks, progress, and leases."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, TypeVar

from inferd.errors import InvalidArgument, ResourceExhausted
from inferd.types import Progress
from inferd_daemon.ipc.children import OnStage
from inferd_daemon.ipc.limits import SESSION_PAUSE_SECONDS
from inferd_daemon.serving.activity import Activity
from inferd_daemon.serving.guard import Guard, request_id

MAX_INLINE = 2**31 - 2**20
"""The most bytes of tensors in one message."""
T = TypeVar("T")


class CallStreams:
    """Reads the streams that carry one call after another, for as long as their client likes."""

    def __init__(self, activity: Activity, guard: Guard) -> None:
        self.activity, self._guard = activity, guard

    async def messages(
        self, messages: AsyncIterator[Any], method: str, *, in_session: bool = False
    ) -> AsyncIterator[Any]:
        """Yield each call's message. A stop does not wait for the next, except in a session."""
        stream_id, access = request_id.get(), self._guard.access
        for number in itertools.count():
            with self.activity.resting(SESSION_PAUSE_SECONDS if in_session and number else 0):
                message = await anext(messages, None)
            if message is None:
                return
            request_id.set(f"{stream_id}.{number}" if number else stream_id)
            if access is not (access := self._guard.access):  # Its token may have been revoked.
                self._guard.admit(method)
            yield message

    async def heads(
        self, parts: AsyncIterator[Any], method: str, *, in_session: bool = False
    ) -> AsyncIterator[Any]:
        """Like `messages`, for a stream in which each call is a head and then chunks."""
        async for part in self.messages(parts, method, in_session=in_session):
            if part.WhichOneof("part") in (None, "chunk"):
                raise InvalidArgument("a call must begin with a head, and have no chunks to spare")
            yield part


class LeaseStreams:
    """Serves the streams that keep something alive for as long as their client keeps them open."""

    def __init__(self, activity: Activity, limit: int) -> None:
        self._activity, self._limit, self._open = activity, limit, 0

    @asynccontextmanager
    async def holding(
        self, requests: AsyncIterator[Any]
    ) -> AsyncIterator[tuple[Any, AsyncExitStack]]:
        """Yield the stream's request, and a stack that is unwound when the lease ends.

        After the block it waits for that end, though a stop does not. At a stop nothing is unwound,
        since running calls may need it, and the services release it after the last call.
        """
        with self._activity.resting():
            request = await anext(requests := aiter(requests), None)
        if request is None:
            raise InvalidArgument("the call has no request")
        if self._open >= self._limit:
            raise ResourceExhausted(
                f"the daemon holds {self._limit} leases on temporary models and captures, which is "
                "all that its limit on open files allows; close some clients, or raise that limit"
            )
        self._open, releases = self._open + 1, AsyncExitStack()
        try:
            yield request, releases
            with self._activity.resting():
                await _expect_end(requests)
        finally:
            self._open -= 1
            if not self._activity.is_stopping:
                await releases.aclose()

    async def changes(
        self, requests: AsyncIterator[Any], changed: asyncio.Event
    ) -> AsyncGenerator[None]:
        """Within `holding`, yield each time that an event is set, until the requests end."""
        ending = asyncio.ensure_future(_expect_end(requests))
        ending.add_done_callback(lambda _: changed.set())
        try:
            while True:
                with self._activity.resting():
                    await changed.wait()
                changed.clear()
                if ending.done():
                    ending.result()
                    return
                yield
        finally:
            ending.cancel()


async def _expect_end(requests: AsyncIterator[Any]) -> None:
    if await anext(requests, None) is not None:
        raise InvalidArgument("a lease takes one request; open a stream for each")


async def chunks_in(parts: AsyncIterator[Any], size: int) -> AsyncIterator[bytes]:
    """Yield one call's chunks, until they add up to its size."""
    while size > 0 and (part := await anext(parts, None)) is not None and part.HasField("chunk"):
        size -= len(chunk := part.chunk)
        yield chunk


async def head_and_chunks(parts: AsyncIterator[Any]) -> tuple[Any, AsyncIterator[bytes]]:
    first = await anext(parts := aiter(parts), None)
    if first is None or not first.HasField("head"):
        raise InvalidArgument("a call must begin with a head")
    return first.head, (part.chunk async for part in parts)


async def with_progress(
    work: Callable[[OnStage], Coroutine[Any, Any, T]],
) -> AsyncGenerator[Progress | T]:
    """Yield each stage that the work reports, then its result. Closing this cancels the work."""
    stages: asyncio.Queue[str | Progress | None] = asyncio.Queue()
    task = asyncio.create_task(work(stages.put_nowait))
    task.add_done_callback(lambda _: stages.put_nowait(None))
    try:
        while (stage := await stages.get()) is not None:
            yield Progress(stage) if isinstance(stage, str) else stage
        yield task.result()
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
