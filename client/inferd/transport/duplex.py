"""A two-way gRPC stream that outlives its calls, so that each has a timeout of its own."""

import asyncio
import queue
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Protocol

import grpc

from inferd import errors

ENDED = "the daemon ended the stream"


class Duplex(Protocol):
    def has_ended(self) -> bool: ...

    async def send(self, messages: Iterator[Any], timeout: float | None) -> None:
        """If the stream has failed, it is `receive` that says so."""

    async def receive(self, timeout: float | None) -> Any: ...

    def close(self) -> None: ...


class BlockingDuplex:
    def __init__(self, method: Any, alarms: "Alarms") -> None:
        self._outbox: queue.SimpleQueue[Iterator[Any] | None] = queue.SimpleQueue()
        self._failures: list[Exception] = []
        self._call, self._alarms = method(_drain(self._outbox, self._failures)), alarms
        self._end_sending = weakref.finalize(self, self._outbox.put, None)

    def has_ended(self) -> bool:
        return bool(self._call.done())

    async def send(self, messages: Iterator[Any], timeout: float | None) -> None:
        self._outbox.put(messages)

    async def receive(self, timeout: float | None) -> Any:
        if timeout is not None:
            self._alarms.set(self, timeout)
        try:
            return next(self._call)
        except StopIteration:
            raise errors.Unavailable(ENDED) from None
        except grpc.RpcError:
            if self._failures:
                raise self._failures[0] from None
            raise
        finally:
            if timeout is not None:
                self._alarms.clear(self)

    def close(self) -> None:
        self._call.cancel()
        self._end_sending()

    def expire(self) -> None:
        self._failures.append(errors.timed_out())
        self.close()


def _drain(
    outbox: "queue.SimpleQueue[Iterator[Any] | None]", failures: list[Exception]
) -> Iterator[Any]:
    """gRPC runs this on a thread of its own, and answers an exception only by cancelling."""
    try:
        for messages in iter(outbox.get, None):
            yield from messages
    except Exception as failure:
        failures.append(failure)
        raise


class Expiring(Protocol):
    def expire(self) -> None: ...


class Alarms:
    """Ends the streams whose answers are late. Its thread lives only while it has work."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._times: dict[Expiring, float] = {}
        self._next: float | None = None
        """When the thread will wake. None if there is no thread."""

    def set(self, stream: Expiring, timeout: float) -> None:
        with self._changed:
            self._times[stream] = when = time.monotonic() + timeout
            if self._next is None:
                self._next = when
                threading.Thread(target=self._ring, name="inferd alarms", daemon=True).start()
            elif when < self._next:
                self._next = when
                self._changed.notify()

    def clear(self, stream: Expiring) -> None:
        with self._changed:
            self._times.pop(stream, None)

    def _ring(self) -> None:
        with self._changed:
            while self._next is not None:
                self._changed.wait(min(self._next - time.monotonic(), 1.0))
                now = time.monotonic()
                for stream in [each for each, when in self._times.items() if when <= now]:
                    del self._times[stream]
                    stream.expire()
                self._next = min(self._times.values(), default=None)


class AsyncioDuplex:
    def __init__(self, call: Any) -> None:
        self._call = call
        self._sending: asyncio.Timeout | None = None

    def has_ended(self) -> bool:
        return bool(self._call.done())

    async def send(self, messages: Iterator[Any], timeout: float | None) -> None:
        try:
            async with asyncio.timeout(timeout) as self._sending:
                with suppress(grpc.RpcError, asyncio.InvalidStateError):
                    for message in messages:
                        await self._call.write(message)
        except TimeoutError:
            if not self._call.cancelled():
                raise errors.timed_out() from None
        finally:
            self._sending = None

    async def receive(self, timeout: float | None) -> Any:
        try:
            async with asyncio.timeout(timeout):
                message = await self._call.read()
        except TimeoutError:
            raise errors.timed_out() from None
        if message is grpc.aio.EOF:
            raise errors.Unavailable(ENDED)
        return message

    def close(self) -> None:
        self._call.cancel()
        # grpc.aio never wakes a write that awaits the stream's start.
        if self._sending and not self._sending.expired():
            self._sending.reschedule(0)
