"""The few operations in which blocking and asyncio differ."""

import _thread
import asyncio
import concurrent.futures
import os
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

import grpc

from inferd.transport.coroutines import finish
from inferd.transport.credentials import Credentials, read_bytes
from inferd.transport.direct import open_direct
from inferd.transport.duplex import Alarms, AsyncioDuplex, BlockingDuplex, Duplex
from inferd.transport.forks import claim_grpc
from inferd.wire.lane import SPIN_SECONDS, Lane

T = TypeVar("T")

_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    # gRPC's own back-off would leave a restarted daemon unused for seconds.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
]
_TCP_OPTIONS = [
    # A machine that vanishes closes nothing, and a call with no timeout would wait for ever.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class Transport(Protocol):
    channel: Any
    credentials: Credentials

    async def call(self, method: Any, request: Any, timeout: float | None) -> Any:
        """Call an RPC that gives one response."""

    def stream(self, method: Any, request: Any, timeout: float | None) -> AsyncGenerator[Any]:
        """Call an RPC that gives a stream. Closing the generator cancels the call."""

    def duplex(self, method: Any) -> Duplex:
        """Open a stream that goes both ways."""

    async def wait_for_frame(self, lane: Lane, timeout: float | None) -> bool:
        """Wait until the lane has a frame, and say whether it has."""

    async def wait(self, future: concurrent.futures.Future[Any], timeout: float | None) -> None:
        """Wait until the future is done, or the time is up."""

    async def offload(self, work: Callable[[], T]) -> T:
        """Do work that blocks."""

    def later(self, seconds: float, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Do some work in the background. Safe on any thread, and in a finalizer."""

    async def sleep(self, seconds: float) -> None: ...

    async def close(self) -> None: ...


class BlockingTransport:
    def __init__(self, target: str, credentials: Credentials) -> None:
        self.channel, self._metadata = _open_channel(grpc, target, credentials)
        self.credentials = credentials
        self._has_spare_core = len(os.sched_getaffinity(0)) > 1
        self._answers_come_fast = False
        self._alarms = Alarms()

    async def call(self, method: Any, request: Any, timeout: float | None) -> Any:
        with _sending(request) as sent:
            return method(sent, timeout=timeout, metadata=self._metadata)

    async def stream(self, method: Any, request: Any, timeout: float | None) -> AsyncGenerator[Any]:
        with _sending(request) as sent:
            call = method(sent, timeout=timeout, metadata=self._metadata)
            try:
                for response in call:
                    yield response
            finally:
                call.cancel()

    def duplex(self, method: Any) -> Duplex:
        direct = open_direct(method, self._metadata, self._alarms)
        return direct or BlockingDuplex(partial(method, metadata=self._metadata), self._alarms)

    async def wait_for_frame(self, lane: Lane, timeout: float | None) -> bool:
        # Polling pays only if the answer comes at once. Otherwise it takes a core from the model.
        if self._answers_come_fast and lane.spin():
            return True
        start = time.perf_counter()
        came = lane.wait(timeout)
        fast = time.perf_counter() - start < SPIN_SECONDS
        self._answers_come_fast = fast and self._has_spare_core
        return came

    async def wait(self, future: concurrent.futures.Future[Any], timeout: float | None) -> None:
        concurrent.futures.wait([future], timeout)

    async def offload(self, work: Callable[[], T]) -> T:
        return work()

    def later(self, seconds: float, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        def run() -> None:
            time.sleep(seconds)
            finish(work())

        # `Thread.start` takes locks, which a finalizer may find its own thread holding.
        with suppress(RuntimeError):  # The interpreter is ending.
            _thread.start_new_thread(run, ())

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def close(self) -> None:
        self.channel.close()


class AsyncioTransport:
    def __init__(self, target: str, credentials: Credentials) -> None:
        self.channel, self._metadata = _open_channel(grpc.aio, target, credentials)
        self.credentials = credentials
        self._loop = asyncio.get_event_loop()
        self._streams = WeakSet[AsyncioDuplex]()
        self._background: set[asyncio.Task[None]] = set()

    async def call(self, method: Any, request: Any, timeout: float | None) -> Any:
        with _sending(request) as sent:
            return await _keep_status(method(sent, timeout=timeout, metadata=self._metadata))

    async def stream(self, method: Any, request: Any, timeout: float | None) -> AsyncGenerator[Any]:
        with _sending(request) as sent:
            call = _keep_status(method(sent, timeout=timeout, metadata=self._metadata))
            try:
                async for response in call:
                    yield response
            finally:
                call.cancel()

    def duplex(self, method: Any) -> Duplex:
        self._streams.add(stream := AsyncioDuplex(_keep_status(method(metadata=self._metadata))))
        return stream

    async def wait_for_frame(self, lane: Lane, timeout: float | None) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await lane.readable()
                return True
        return False

    async def wait(self, future: concurrent.futures.Future[Any], timeout: float | None) -> None:
        await asyncio.wait([asyncio.wrap_future(future)], timeout=timeout)

    async def offload(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    def later(self, seconds: float, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        def start() -> None:
            self._background.add(task := asyncio.create_task(work()))
            task.add_done_callback(self._background.discard)

        with suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(self._loop.call_later, seconds, start)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def close(self) -> None:
        for stream in list(self._streams):  # Some releases of grpc.aio overlook them.
            stream.close()
        await self.channel.close(None)


def _open_channel(api: Any, target: str, credentials: Credentials) -> tuple[Any, Any]:
    """The channel, and the metadata for each call on it."""
    claim_grpc()
    token, tls = credentials
    metadata = (("authorization", f"Bearer {token}"),) if token else None
    options = _CHANNEL_OPTIONS + ([] if target.startswith("unix:") else _TCP_OPTIONS)
    if not tls:
        return api.insecure_channel(target, options), metadata
    files = (read_bytes(path) if path else None for path in (tls.ca, tls.key, tls.cert))
    secure = grpc.ssl_channel_credentials(*files)
    return api.secure_channel(target, secure, options), metadata


@contextmanager
def _sending(request: Any) -> Iterator[Any]:
    """Let the caller see an exception in its stream of requests. gRPC only cancels the call."""
    failures: list[Exception] = []

    def watched() -> Iterator[Any]:
        try:
            yield from request
        except Exception as failure:
            failures.append(failure)
            raise

    try:
        yield watched() if isinstance(request, Iterator) else request
    except (grpc.RpcError, asyncio.CancelledError):
        if failures:
            raise failures[0] from None
        raise


class _StatusKeeper:
    def __init__(self, core: Any) -> None:
        self._core = core

    def __getattr__(self, name: str) -> Any:
        return getattr(self._core, name)

    def set_internal_error(self, _: str) -> None:
        pass


def _keep_status(call: Any) -> Any:
    """Keep the daemon's reason for refusing a call that is still sending.

    The refusal makes a write fail, and grpc.aio then replaces the status with INTERNAL. It has no
    public way round that: https://github.com/grpc/grpc/issues/36066
    """
    if hasattr(call, "write") and hasattr(call, "_cython_call"):
        call._cython_call = _StatusKeeper(call._cython_call)
    return call
