"""A session's steps, taken one at a time over its tether."""

import asyncio
import secrets
import threading
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress

import grpc

from inferd import errors
from inferd.transport import forks
from inferd.transport.connection import Connection, deadline_after, time_left
from inferd.transport.tethers import Result, Tether, open_tether
from inferd.wire.codec import Payload
from inferd.wire.frames import Action, Failure, Request, Step

_RELEASE_SECONDS = 0.1
"""How long a dropped handle waits for a call to take it along, before it goes by itself."""
_CLOSE_SECONDS = 5.0
_CLOSED = "this session is closed"


class Steps:
    def __init__(self, connection: Connection, carry: Mapping[str, str]) -> None:
        self._connection, self._carry = connection, dict(carry)
        self.id = secrets.token_hex(6)
        self._tether: Tether | None = None
        """From the first step that succeeds, until the end."""
        self._opening: Tether | None = None
        self._end: errors.Error | None = None
        self._dropped: deque[int] = deque()
        self._sweep_is_due = False
        self._lock = threading.Lock()
        self._busy = False
        self._waiting: deque[Future[None]] = deque()
        forks.clients.add(self)

    async def take(self, step: Step, payload: Payload, deadline: float | None) -> Result:
        released, step.release = step.release, []
        try:
            await self._wait_turn(deadline)
        finally:
            self._dropped.extend(released)  # No sooner, since calls ahead of it may use them.
        try:
            self._check_open()
            if not self._tether:
                step.session_id, step.carry = self.id, self._carry
                return await self._connection.persist(
                    lambda _: self._begin(step, payload, deadline), deadline
                )
            step.release = [self._dropped.popleft() for _ in range(len(self._dropped))]
            if isinstance(outcome := await self._continue(step, payload, deadline), Failure):
                self._dropped.extend(step.release)  # The step may not have reached the engine.
                raise errors.from_reason(outcome.reason, outcome.message)
            return outcome
        finally:
            self._pass_turn()

    async def tell(self, action: Action, deadline: float | None, ids: Sequence[int] = ()) -> None:
        """A step that at most releases, which a session that has not begun or is over can skip."""
        if self._tether and not self._end:
            with suppress(errors.StateLost):
                step = Step(action, Request("", {}), release=list(ids))
                await self.take(step, Payload(), deadline)

    def drop(self, id: int) -> None:
        """Release a handle soon. It is called by finalizers, and so takes no lock."""
        self._dropped.append(id)
        if not (self._sweep_is_due or self._end):
            self._sweep_is_due = True
            self._connection.transport.later(_RELEASE_SECONDS, self._sweep)

    async def close(self) -> None:
        """If it is idle, wait until the engine has freed it. If not, its call is cancelled."""
        try:
            if not self._busy:
                with suppress(errors.Error):
                    await self.tell("close", deadline_after(_CLOSE_SECONDS))
        finally:
            self.abandon(errors.FailedPrecondition(_CLOSED))

    def abandon(self, why: errors.Error) -> None:
        with self._lock:
            self._end, tether = why, self._tether or self._opening
            if tether:
                (tether.interrupt if self._busy else tether.close)()

    def _rest(self) -> None:
        """Its stream cannot be ended and opened again."""

    def _disown(self, reason: str) -> None:
        if self._tether:
            self._finalizer.detach()
            self._tether.close_in_child()
        self._end, self._lock = errors.FailedPrecondition(reason), threading.Lock()
        self._busy = False
        self._tether = self._opening = None

    async def _begin(self, step: Step, payload: Payload, deadline: float | None) -> Result:
        """Until a step has succeeded there is nothing to lose, and the next may start afresh."""
        tether = self._opening = await open_tether(self._connection, step.request, deadline)
        try:
            self._check_open()
            if isinstance(outcome := await tether.exchange(step, payload, deadline), Failure):
                raise errors.from_reason(outcome.reason, outcome.message)
        except BaseException as failure:
            self._opening = None
            tether.close()
            if not _is_from_outside(failure):
                self._check_open()
            raise
        self._tether, self._opening = tether, None
        self._finalizer = weakref.finalize(self, tether.close)
        self._finalizer.atexit = False
        return outcome

    async def _continue(
        self, step: Step, payload: Payload, deadline: float | None
    ) -> Result | Failure:
        assert self._tether
        try:
            try:
                with self._connection.while_open():
                    return await self._tether.exchange(step, payload, deadline)
            except grpc.RpcError as failure:
                raise self._connection.translate(failure) from None
        except BaseException as failure:
            if self._end:
                if not _is_from_outside(failure):
                    self._check_open()
            elif isinstance(failure, errors.StateLost):
                self._end = errors.StateLost(str(failure))  # With no traceback to hold the inputs.
            elif isinstance(failure, errors.Unavailable | errors.Cancelled):
                self._end = errors.state_lost("the daemon has stopped, or cannot be reached")
                self._check_open()
            else:  # Nobody knows whether the step was taken.
                self._end = errors.state_lost("one of its calls was given up before its answer")
            raise

    async def _sweep(self) -> None:
        self._sweep_is_due = False
        if self._dropped:
            with suppress(errors.Error):
                await self.tell("release", None)

    def _check_open(self) -> None:
        if self._end:
            raise type(self._end)(str(self._end)) from None

    async def _wait_turn(self, deadline: float | None) -> None:
        with self._lock:
            if not self._busy:
                self._busy = True
                return
            (turn := Future[None]()).set_running_or_notify_cancel()
            self._waiting.append(turn)
        try:
            await self._connection.transport.wait(turn, time_left(deadline))
            if not turn.done():
                raise errors.timed_out()
        except BaseException:
            with self._lock:
                if not turn.done():
                    self._waiting.remove(turn)
                    raise
            self._pass_turn()
            raise

    def _pass_turn(self) -> None:
        with self._lock:
            if self._end and self._tether:
                self._tether.close()
            if self._waiting:
                self._waiting.popleft().set_result(None)
            else:
                self._busy = False


def _is_from_outside(failure: BaseException) -> bool:
    """Ctrl-C, or the caller's task being cancelled. grpc.aio ends a closed stream's call alike."""
    if isinstance(failure, asyncio.CancelledError):
        return bool((task := asyncio.current_task()) and task.cancelling())
    return not isinstance(failure, Exception)
