"""The asyncio client: the same calls as `inferd.Client`, awaited."""

from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from contextlib import asynccontextmanager
from typing import Any, Concatenate, ParamSpec, Self

from inferd.client.calls import Calls
from inferd.client.jobs import Job
from inferd.client.sessions import Session
from inferd.transport import addresses, credentials
from inferd.transport.asyncio_waiter import AsyncioWaiter
from inferd.transport.channel import Channel
from inferd.transport.credentials import Tls
from inferd.types import Capture

__all__ = ["Client", "Job", "Session", "connect"]

P = ParamSpec("P")


def _tracing(
    start: Callable[Concatenate[Calls, P], Awaitable[Capture]],
) -> Callable[Concatenate[Calls, P], AsyncIterator[Capture]]:
    async def trace(self: Calls, /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[Capture]:
        """Trace for the length of an `async with` block. Takes the arguments of `start_trace`."""
        kwargs.setdefault("temporary", True)
        capture = await start(self, *args, **kwargs)
        try:
            yield capture
        finally:
            await self.stop_trace(capture.id)

    return trace


class Client(Calls):
    """A connection to a daemon, made by `connect`. Safe to share between the tasks of one loop."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self.address = str(channel.address)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await self._channel.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    trace = asynccontextmanager(_tracing(Calls.start_trace))


def connect(
    address: str | None = None,
    *,
    token: str | None = None,
    tls: Tls | bool | None = None,
    reconnect_timeout: float = 10.0,
) -> Client:
    """As `inferd.connect`. Use the result in `async with`, or await it."""
    found = addresses.find(address)
    shown = credentials.find(found, token, tls)
    return Client(Channel(found, shown, AsyncioWaiter(), reconnect_timeout))
