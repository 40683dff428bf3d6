"""Getting a call to its model: by lane if that works, and otherwise by gRPC.

The lane is only the fast path. Whatever is unusual, such as a model that the engine has never seen
or an engine that died, goes by gRPC, where the daemon knows what to do. So the errors are the same
both ways.
"""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from inferd import errors
from inferd.transport.channel import Channel, NoLane
from inferd.transport.connections import LaneBroke, LaneConnection, NoDescriptors
from inferd.transport.grpc_connections import GrpcConnection
from inferd.transport.pool import Pool
from inferd.transport.retries import DaemonAway, Retry
from inferd.transport.waiting import Deadline
from inferd.wire.codec import Payload, decode_all
from inferd.wire.frames import Failure, Reply, Request
from inferd.wire.prepared import Layout, Plan

Outputs = dict[str, Any]

_EMPTY = Payload()
_PAUSE_SECONDS = 1.0
"""After a lane is refused, calls go by gRPC for so long before another is asked for."""


class InFlightCall(NamedTuple):
    """A call that has been sent. Exactly one of the two functions must be called."""

    finish: Callable[[Deadline], Awaitable[Outputs]]
    abandon: Callable[[], None]


class Router:
    """For one priority, so that no call waits in the client behind those of a lower one."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._streams: Pool[GrpcConnection] = channel.new_pool()
        self._lanes: dict[str, Pool[LaneConnection]] = {"": channel.new_pool()}
        """By device. Those under the empty name lead to whichever engine the daemon chose."""
        self._devices: dict[tuple[str, int], str] = {}
        """For each model and version, once a daemon with several devices has named one."""
        self._no_lanes_until = 0.0

    async def call(
        self, request: Request, payload: Payload, deadline: Deadline, outlast_overload: bool = False
    ) -> Outputs:
        device = self._devices.get((request.model, request.version), "")
        lanes = self._lanes[device]
        lane = lanes.take_idle() or await self._acquire_lane(device, deadline, may_wait=True)
        if lane and _send(lanes, lane, request, payload):
            return await self._finish(lanes, lane, request, payload, outlast_overload, deadline)
        return (await self.by_grpc(request, payload, deadline, outlast_overload))[0]

    async def call_prepared(self, plan: Plan, frame: bytes, deadline: Deadline) -> Outputs:
        """Make a prepared call. A lane that does not know the plan is offered it."""
        request = plan.request
        device = self._devices.get((request.model, request.version), "") if self._devices else ""
        lanes = self._lanes[device]
        if lane := lanes.take_idle() or await self._acquire_lane(device, deadline, may_wait=True):
            known, outputs = lane.plans.get(plan.number), None
            try:
                if not (known and known[0] is plan):
                    lane.send_now(plan.expand(frame), _EMPTY)
                elif answer := lane.send_bare(frame):
                    outputs = lane.read_bare(answer)
            except BaseException as failure:
                _discard_or_raise(lanes, lane, failure)
            else:
                if outputs is None:
                    return await self._finish(lanes, lane, (plan, frame), _EMPTY, False, deadline)
                lanes.release(lane)
                return outputs
        return (await self.by_grpc(plan.expand(frame), _EMPTY, deadline))[0]

    async def start(
        self, request: Request, payload: Payload, deadline: Deadline
    ) -> InFlightCall | None:
        """Send a call if that takes no waiting. If a full queue refuses it, it is sent again."""
        device = self._devices.get((request.model, request.version), "")
        lanes, streams = self._lanes[device], self._streams
        if not (lanes.has_plenty() and streams.has_plenty()):
            return None
        with suppress(errors.Error, Retry, DaemonAway):  # Which `call` will meet in its turn.
            lane = lanes.take_idle() or await self._acquire_lane(device, deadline, may_wait=False)
            if lane and _send(lanes, lane, request, payload):
                finish = partial(self._finish, lanes, lane, request, payload, True)
                return InFlightCall(finish, partial(lanes.discard, lane))
            stream = await self._channel.acquire(streams, deadline, may_wait=False)
            try:
                await stream.send(request, payload, deadline)
            except BaseException:
                streams.discard(stream)
                raise

            async def finish_by_grpc(deadline: Deadline) -> Outputs:
                return (await self.by_grpc(request, payload, deadline, True, sent_on=stream))[0]

            return InFlightCall(finish_by_grpc, partial(streams.discard, stream))
        return None

    async def by_grpc(
        self,
        request: Request,
        payload: Payload,
        deadline: Deadline,
        outlast_overload: bool = False,
        *,
        profile: bool = False,
        sent_on: GrpcConnection | None = None,
    ) -> tuple[Outputs, Reply]:
        """The outputs, and the reply that they came in."""

        async def converse(stream: GrpcConnection) -> tuple[Outputs, Reply]:
            nonlocal sent_on
            is_sent, sent_on = sent_on is stream, None
            if not is_sent:
                await stream.send(request, payload, deadline, profile=profile)
            reply, data = await stream.receive(deadline)
            assert isinstance(reply, Reply)
            return decode_all(reply.outputs, data), reply

        outputs, reply = await self._channel.retrying(
            lambda: self._channel.using(self._streams, converse, deadline, sent_on),
            deadline,
            outlast_overload=outlast_overload,
        )
        if device := reply.lane_device:
            if device not in self._lanes:
                self._lanes.setdefault(device, self._channel.new_pool())
            self._devices[request.model, request.version] = device
        elif self._devices:
            self._devices.pop((request.model, request.version), None)
        return outputs, reply

    async def _acquire_lane(
        self, device: str, deadline: Deadline, *, may_wait: bool
    ) -> LaneConnection | None:
        async def open_lane() -> LaneConnection:
            if time.monotonic() < self._no_lanes_until:
                raise NoLane
            try:
                return await self._channel.open_lane(device, deadline)
            except NoLane:
                self._no_lanes_until = time.monotonic() + _PAUSE_SECONDS
                raise

        if self._channel.is_local and time.monotonic() >= self._no_lanes_until:
            with suppress(NoLane, *[NoDescriptors] * may_wait):
                return await self._lanes[device].acquire(open_lane, deadline, may_wait=may_wait)
        return None

    async def _finish(
        self,
        lanes: Pool[LaneConnection],
        lane: LaneConnection,
        call: Request | tuple[Plan, bytes],
        payload: Payload,
        outlast_overload: bool,
        deadline: Deadline,
    ) -> Outputs:
        """Read a lane's answer. If it has none to give, make the call again by gRPC."""
        answer = outputs = None
        try:
            answer = await lane.next_answer(deadline)
            if type(answer) is bytes:
                outputs = lane.read_bare(answer)
            elif type(answer) is Reply:
                outputs = decode_all(answer.outputs, lane.payload(answer))
                if answer.is_prepared and type(call) is tuple:
                    plan = call[0]
                    lane.plans[plan.number] = plan, Layout.of(plan.number, answer.outputs)
        except BaseException as failure:
            _discard_or_raise(lanes, lane, failure)
        else:
            lanes.release(lane)
        if outputs is not None:
            return outputs
        if isinstance(answer, Failure) and not (
            outlast_overload and answer.reason == errors.Overloaded.reason
        ):
            raise errors.from_reason(answer.reason, answer.message)
        request = call if isinstance(call, Request) else call[0].expand(call[1])
        request.suspect = answer is None  # The lane broke, and this call may be the cause.
        return (await self.by_grpc(request, payload, deadline, outlast_overload))[0]


def _send(
    lanes: Pool[LaneConnection], lane: LaneConnection, request: Request, payload: Payload
) -> bool:
    """Say whether it went. If not, the lane is gone."""
    try:
        lane.send_now(request, payload)
    except BaseException as failure:
        _discard_or_raise(lanes, lane, failure)
        return False
    return True


def _discard_or_raise(
    lanes: Pool[LaneConnection], lane: LaneConnection, failure: BaseException
) -> None:
    """Close a lane whose call failed, and raise the failure unless gRPC may yet answer."""
    lanes.discard(lane)
    if not isinstance(failure, LaneBroke):
        raise failure
    lanes.discard_idle()  # They led to the same engine.
