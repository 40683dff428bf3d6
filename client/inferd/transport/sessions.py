"""A session's connection: a lane or a gRPC stream of its own, which the session ends with."""

import os
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

from inferd import errors
from inferd.transport.channel import Channel, NoLane
from inferd.transport.connections import LaneBroke, LaneConnection, exchange
from inferd.transport.grpc_connections import GrpcConnection
from inferd.transport.pool import Pool
from inferd.transport.retries import DaemonAway, Retry, retrying
from inferd.transport.waiting import Deadline, deadline_after
from inferd.v1 import sessions_pb2
from inferd.wire.codec import Payload, decode_all
from inferd.wire.frames import Action, Failure, Reply, Request, Step

Result: TypeAlias = tuple[dict[str, Any], int]
"""A step's outputs, and the version that gave them."""
_Either: TypeAlias = LaneConnection | GrpcConnection

_RELEASE_SECONDS = 0.1
"""How long a dropped handle waits for a step to take it along, before it goes by itself."""
_CLOSE_SECONDS = 5.0
_GIVEN_UP = "one of its calls was given up before its answer"


class SessionConnection:
    """Takes steps one at a time: callers queue for the one connection in its pool.

    Until a step has succeeded there is nothing to lose, so the first may be tried again on a new
    connection. After it, no step is ever sent twice.
    """

    def __init__(self, channel: Channel, carry: Mapping[str, str]) -> None:
        self._channel, self._carry = channel, dict(carry)
        self.id, self._pid = os.urandom(6).hex(), os.getpid()
        self._pool: Pool[_Either] = channel.new_pool(1, expires=False)
        self._device = ""
        self._has_begun = self._is_busy = self._release_is_due = False
        self._dropped: deque[int] = deque()
        """The ids of the tensors that the next step releases."""

    async def take(self, step: Step, payload: Payload, deadline: Deadline) -> Result:
        if self._pid != os.getpid():
            raise errors.FailedPrecondition(
                "this session belongs to the process that this one was forked from; open a new one"
            )
        released = deque(step.release)
        try:
            attempt = partial(self._attempt, step, payload, released, deadline)
            return await self._channel.retrying(attempt, deadline)
        finally:
            self._dropped.extend(released)

    async def tell(self, action: Action, deadline: Deadline, ids: Sequence[int] = ()) -> None:
        """Take a step that at most releases. A session that has not begun or is over skips it."""
        if self._has_begun and not self._pool.is_closed and self._pid == os.getpid():
            with suppress(errors.StateLost):
                step = Step(action, Request("", {}), release=list(ids))
                await self.take(step, Payload(), deadline)

    def drop(self, id: int) -> None:
        """Release a tensor soon. Finalizers call this, so it takes no lock."""
        self._dropped.append(id)
        if not (self._release_is_due or self._pool.is_closed):
            self._release_is_due = True
            self._channel.waiter.later(_RELEASE_SECONDS, self._release_dropped)

    async def close(self) -> None:
        """If it is idle, wait until the engine has freed it. If not, cancel its step."""
        try:
            if not self._is_busy:
                with suppress(errors.Error):
                    await self.tell("close", deadline_after(_CLOSE_SECONDS))
        finally:
            self._pool.close(errors.FailedPrecondition("this session is closed"))

    async def _attempt(
        self, step: Step, payload: Payload, released: deque[int], deadline: Deadline
    ) -> Result:
        pool = self._pool
        connection = await pool.acquire(partial(self._open, step.request, deadline), deadline)
        # No sooner, since the steps ahead of this one may use them.
        step.release = _take_all(released) + _take_all(self._dropped)
        step.session_id, step.carry = ("", {}) if self._has_begun else (self.id, self._carry)
        self._is_busy = True
        try:
            deliver = partial(self._deliver, connection, step, payload, deadline)
            outcome = await retrying(deliver, self._channel.waiter)
        except BaseException as failure:
            replacement = self._end(failure)
            pool.discard(connection)
            if replacement:
                raise replacement from None
            raise
        finally:
            self._is_busy = False
        if not isinstance(outcome, Failure):
            self._has_begun = True
            pool.release(connection)
            return outcome
        self._dropped.extend(step.release)  # The step may not have reached the engine.
        (pool.release if self._has_begun else pool.discard)(connection)
        raise errors.from_reason(outcome.reason, outcome.message)

    async def _deliver(
        self, connection: _Either, step: Step, payload: Payload, deadline: Deadline
    ) -> Result | Failure:
        """A `Failure` leaves the session as it was. An exception ends it."""
        try:
            answer, data = await exchange(connection, step, payload, deadline)
        except LaneBroke:
            raise errors.state_lost() from None
        except DaemonAway as away:
            raise _Lost(away) from None
        if type(answer) is Reply:
            return decode_all(answer.outputs, data), answer.version
        if isinstance(answer, Failure):
            if answer.reason == errors.StateLost.reason:
                raise errors.StateLost(answer.message)
            return answer
        try:  # The engine lacks the model, and has not taken the step.
            await self._place(step.request, self._device, deadline)
        except errors.Error as error:
            return Failure(error.reason, str(error))
        raise Retry

    def _end(self, failure: BaseException) -> Exception | None:
        """End the session if it has begun. Returns what to raise in the failure's place."""
        replacement = failure.away if isinstance(failure, _Lost) else None
        if self._pool.is_closed and isinstance(failure, Exception):
            return self._pool.error()
        if not self._has_begun:
            return replacement
        if isinstance(failure, errors.StateLost):
            self._pool.close(errors.StateLost(str(failure)))  # With no traceback to hold inputs.
        elif replacement:
            self._pool.close(errors.state_lost("the daemon has stopped, or cannot be reached"))
            return self._pool.error()
        else:  # Nobody knows whether the step was taken.
            self._pool.close(errors.state_lost(_GIVEN_UP))
        return None

    async def _open(self, first: Request, deadline: Deadline) -> _Either:
        if self._has_begun:  # An interrupt lost its connection.
            self._pool.close(errors.state_lost(_GIVEN_UP))
            self._pool.check_open()
        if self._channel.is_local:
            self._device = await self._place(first, "", deadline)
            with suppress(NoLane):
                return await self._channel.open_lane(self._device, deadline)
        return await self._channel.connect(deadline)

    async def _place(self, request: Request, device: str, deadline: Deadline) -> str:
        """Have the daemon make a model ready for a session, and say on which device."""
        asked = sessions_pb2.PlaceSessionRequest(
            model=request.model, version=request.version, device=device
        )
        return str((await self._channel.call(asked, deadline)).device)

    async def _release_dropped(self) -> None:
        self._release_is_due = False
        if self._dropped:
            with suppress(errors.Error):
                await self.tell("release", None)


class _Lost(Exception):
    """Carries a `DaemonAway` past the retries that use the same connection."""

    def __init__(self, away: DaemonAway) -> None:
        self.away = away


def _take_all(ids: deque[int]) -> list[int]:
    return [ids.popleft() for _ in range(len(ids))]
