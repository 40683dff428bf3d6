"""A client's way to its daemon: the RPCs, and the pools that they and its lanes come from."""

import sys
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable, Iterable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, TypeVar

from inferd import errors
from inferd.transport.addresses import Address, UnixAddress, boot_id
from inferd.transport.connections import LaneConnection, NoDescriptors
from inferd.transport.credentials import Credentials
from inferd.transport.grpc_connections import CONNECT_SECONDS, GrpcConnection, Stale
from inferd.transport.pool import POOL_SIZE, Pool
from inferd.transport.retries import DaemonAway, Retry, TurnedAway, retrying
from inferd.transport.waiting import Deadline, Waiter, deadline_after
from inferd.v1 import inference_pb2, status_pb2
from inferd.wire.frames import PROTOCOL_VERSION

T = TypeVar("T")

_MOST_RPCS = 128
"""At once, apart from those that run models."""
_BALANCED_SECONDS = 2.0
"""A balancer picks a daemon for each RPC. One that lasted could be neither drained nor moved."""
_MOST_SHORTAGES, _SHORTAGE_SECONDS = 20, 0.05
"""Other threads may hold the last descriptors for a moment, while they try to open lanes."""
_RELEASE_SECONDS = 10.0
_CLOSED = "this client is closed"


class Channel:
    def __init__(
        self, address: Address, credentials: Credentials, waiter: Waiter, reconnect_timeout: float
    ) -> None:
        self.address, self._credentials, self.waiter = address, credentials, waiter
        self._reconnect_timeout = reconnect_timeout
        self._is_balanced = self._is_closed = False
        self.is_local = False
        """Whether lanes can be had. A Unix socket may be a balancer's, or a tunnel's."""
        self._pools = weakref.WeakSet[Pool[Any]]()
        self._rpcs: Pool[GrpcConnection] = self.new_pool(_MOST_RPCS)
        self._leased: Pool[GrpcConnection] = self.new_pool(sys.maxsize, expires=False)
        """Leases have their own pool, so that no call waits for one. The daemon limits them."""
        self._leases: dict[Hashable, GrpcConnection] = {}

    async def open(self) -> None:
        """Fail at once if no daemon is there: only one that was seen before is waited for."""

        async def greet() -> Any:
            try:
                return await self._unary(status_pb2.GetStatusRequest(), deadline)
            except DaemonAway as away:
                if isinstance(away, TurnedAway) and isinstance(self.address, UnixAddress):
                    raise  # It is there, and may soon have room. Over TCP, TLS may be the cause.
                # A balancer may have chosen a daemon that was just going.
                raise Retry() if away.was_reached and next(retries, False) else away.error from None

        deadline, retries = deadline_after(CONNECT_SECONDS), iter([True] * 3)
        try:
            status = (await retrying(greet, self.waiter, patience=self._reconnect_timeout)).status
        except errors.Error as error:
            self.close()
            if isinstance(error, errors.DeadlineExceeded):
                raise errors.Unavailable(f"the daemon at {self.address} does not answer") from None
            raise
        self._is_balanced = status.balanced
        if isinstance(self.address, UnixAddress) and not status.balanced:
            self.is_local = status.boot_id in ("", ours := boot_id()) or not ours

    def close(self) -> None:
        self._is_closed = True
        for pool in list(self._pools):
            pool.close(errors.FailedPrecondition(_CLOSED))
        self._leases.clear()

    def new_pool(self, size: int = POOL_SIZE, *, expires: bool = True) -> Pool[Any]:
        """One that closes with the client."""
        self._pools.add(pool := Pool[Any](self.waiter, size, expires=expires))
        if self._is_closed:
            pool.close(errors.FailedPrecondition(_CLOSED))
        return pool

    async def call(self, request: Any, deadline: Deadline) -> Any:
        """Make the RPC that takes this request, which must be safe to repeat."""
        return await self.retrying(partial(self._unary, request, deadline), deadline)

    async def call_once(self, request: Any, deadline: Deadline) -> Any:
        """Wait until the daemon is there, and then make an RPC that must not happen twice."""
        await self.call(status_pb2.GetStatusRequest(), deadline)
        try:
            return await self._unary(request, deadline)
        except (Stale, DaemonAway):
            self._rpcs.check_open()
            raise errors.Unavailable(
                f"the call to {self.address} was cut off, and may or may not have taken effect"
            ) from None

    async def stream(
        self,
        requests: Callable[[], Iterable[Any]],
        consume: Callable[[AsyncGenerator[Any]], Awaitable[T]],
        deadline: Deadline,
    ) -> T:
        """Make an RPC with many requests or responses. Each attempt calls both functions afresh."""

        async def converse(connection: GrpcConnection) -> T:
            await connection.write(requests(), deadline, is_all=True)
            async with aclosing(_responses(connection, deadline)) as each:
                result = await consume(each)
                async for _ in each:  # Up to the status.
                    pass
                return result

        return await self.retrying(partial(self.using, self._rpcs, converse, deadline), deadline)

    async def lease(
        self,
        request: Any,
        consume: Callable[[AsyncGenerator[Any]], Awaitable[T]],
        key: Callable[[T], Hashable],
        deadline: Deadline,
    ) -> T:
        """Make an RPC that stays open after its result, until `release` or the client's end.

        The daemon keeps what it made for as long as that. It replaces a lease with the same key.
        """

        async def attempt() -> T:
            connection = await self.acquire(self._leased, deadline, may_wait=False)
            try:
                await connection.write([request], deadline, is_all=False)
                async with aclosing(_responses(connection, deadline)) as each:
                    result = await consume(each)
            except BaseException:
                self._leased.discard(connection)
                raise
            self.drop(key(result))
            self._leases[key(result)] = connection
            return result

        return await self.retrying(attempt, deadline)

    async def release(self, key: Hashable) -> None:
        """End a lease, and wait until the daemon has freed what it held."""
        if connection := self._leases.pop(key, None):
            deadline = deadline_after(_RELEASE_SECONDS)
            try:
                with suppress(errors.Error, DaemonAway, Retry):  # To hang up ends it too.
                    await connection.write((), deadline, is_all=True)
                    await connection.read(deadline)
            finally:
                self._leased.discard(connection)

    def is_outdated(self, key: Hashable) -> bool:
        """Whether a lease has ended, or the daemon has said more on it since its result."""
        connection = self._leases.get(key)
        return not connection or connection.has_news()

    def drop(self, key: Hashable) -> None:
        """End a lease, if there is one, without waiting."""
        if connection := self._leases.pop(key, None):
            self._leased.discard(connection)

    async def retrying(
        self, attempt: Callable[[], Awaitable[T]], deadline: Deadline, **policy: bool
    ) -> T:
        """Apply the retry policy, with this client's patience for a daemon that is away."""
        try:
            return await retrying(
                attempt, self.waiter, deadline, patience=self._reconnect_timeout, **policy
            )
        except errors.Unavailable:
            self._rpcs.check_open()
            raise

    async def using(
        self,
        pool: Pool[GrpcConnection],
        converse: Callable[[GrpcConnection], Awaitable[T]],
        deadline: Deadline,
        connection: GrpcConnection | None = None,
    ) -> T:
        """Make one attempt, on a connection from the pool. Any failure cancels its RPC."""
        connection = connection or await self.acquire(pool, deadline)
        try:
            result = await converse(connection)
        except BaseException as failure:
            if isinstance(failure, errors.Error) and connection.has_ended:  # A plain refusal.
                pool.release(connection)
            else:
                pool.discard(connection)
            if isinstance(failure, Stale):
                pool.discard_idle()
            raise
        pool.release(connection)
        return result

    async def acquire(
        self, pool: Pool[GrpcConnection], deadline: Deadline, *, may_wait: bool = True
    ) -> GrpcConnection:
        connect, shortages = partial(self.connect, deadline), 0
        while True:
            try:
                found = pool.take_idle() or await pool.acquire(connect, deadline, may_wait=may_wait)
            except (NoDescriptors, TurnedAway) as shortage:
                for each in list(self._pools):
                    if each.expires:
                        each.discard_idle()
                shortages += 1
                if isinstance(shortage, TurnedAway) or not may_wait or shortages > _MOST_SHORTAGES:
                    raise
                await self.waiter.sleep(_SHORTAGE_SECONDS)
                continue
            if not found.idle_since or found.resume(_BALANCED_SECONDS * self._is_balanced):
                return found
            pool.discard(found)

    async def connect(self, deadline: Deadline) -> GrpcConnection:
        connection = GrpcConnection(self.address, self._credentials, self.waiter)
        try:
            await connection.connect(deadline)
        except BaseException:
            connection.close()
            raise
        return connection

    async def open_lane(self, device: str, deadline: Deadline) -> LaneConnection:
        """Raises NoLane if none is to be had, as in a container that lacks the engine's socket."""
        request = inference_pb2.OpenLaneRequest(protocol_versions=[PROTOCOL_VERSION], device=device)
        lane = None
        try:
            grant = await self.call(request, deadline)
            lane = LaneConnection(self.waiter)
            await lane.connect(grant.socket_path, grant.ticket, deadline)
        except BaseException as failure:
            if lane:
                lane.close()
            passed_on = errors.Unavailable | errors.DeadlineExceeded | NoDescriptors
            if isinstance(failure, errors.Error | Retry | OSError) and not isinstance(
                failure, passed_on
            ):
                raise NoLane from None
            raise
        lane.may_spin = self.waiter.may_spin
        return lane

    async def _unary(self, request: Any, deadline: Deadline) -> Any:
        async def converse(connection: GrpcConnection) -> Any:
            await connection.write([request], deadline, is_all=True)
            response = await connection.read_more(deadline)
            await connection.read(deadline)  # The status.
            return response

        return await self.using(self._rpcs, converse, deadline)


async def _responses(connection: GrpcConnection, deadline: Deadline) -> AsyncGenerator[Any]:
    while (response := await connection.read(deadline)) is not None:
        yield response


class NoLane(Exception):
    """The call has to go by gRPC."""
