"""Getting a request to its model: by lane if that works, and otherwise by gRPC.

The lane is only the fast path. Whatever is unusual (a model that the engine has never seen, an
engine that died) goes by gRPC, where the daemon knows what to do. So errors are the same both ways.
"""

from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from inferd.errors import Overloaded, timed_out
from inferd.transport.connection import Connection, time_left
from inferd.transport.duplex import Duplex
from inferd.transport.lanes import Lanes
from inferd.transport.streams import Streams, call_parts, receive_reply
from inferd.wire.codec import Payload
from inferd.wire.frames import Request
from inferd.wire.lane import Lane

_OVERLOAD_SECONDS = 0.01


class Flight(NamedTuple):
    """A request on its way. Exactly one of these must be called; `land` takes a deadline."""

    land: Callable[[float | None], Coroutine[Any, Any, dict[str, Any]]]
    abandon: Callable[[], None] = lambda: None

    @classmethod
    def failed(cls, failure: Exception) -> "Flight":
        async def land(_: float | None) -> dict[str, Any]:
            raise failure

        return cls(land)


class Paths:
    """For one priority, so that no call waits in the client behind those of a lower one."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.streams = Streams(connection, connection.inference.StreamInfer)
        self._first = Lanes(connection, "")
        self._by_device = {"": self._first}
        self._elsewhere: dict[tuple[str, int], Lanes] = {}
        """For each model and version that the daemon's first engine does not have."""

    async def call(
        self, request: Request, payload: Payload, deadline: float | None
    ) -> dict[str, Any]:
        lanes = self._lanes_for(request) if self._elsewhere else self._first
        lane = lanes.take_idle() or (await lanes.acquire(deadline) if lanes.may_open() else None)
        if lane and lanes.send(lane, request, payload):
            outputs = await lanes.receive(lane, request, deadline)
            if outputs is not None:
                return outputs
        return await self._by_grpc(request, payload, deadline)

    def has_room(self) -> bool:
        """For another flight."""
        return self.streams.has_plenty() and all(map(Lanes.has_plenty, self._by_device.values()))

    async def launch(self, request: Request, payload: Payload, deadline: float | None) -> Flight:
        """Send a request without waiting for its answer. If a full queue refuses it, it waits."""
        flight = await self._launch(request, payload, deadline)

        async def land(deadline: float | None) -> dict[str, Any]:
            attempt = flight.land
            while True:
                with suppress(Overloaded):
                    return await attempt(deadline)
                if time_left(deadline) == 0:
                    raise timed_out()
                await self._connection.transport.sleep(_OVERLOAD_SECONDS)
                attempt = partial(self.call, request, payload)

        return flight._replace(land=land)

    async def _launch(self, request: Request, payload: Payload, deadline: float | None) -> Flight:
        """With no room, it goes as it is landed."""
        if not self.has_room():
            return Flight(partial(self.call, request, payload))
        lanes, streams = self._lanes_for(request), self.streams
        lane = lanes.take_idle() or (await lanes.acquire(deadline) if lanes.may_open() else None)
        if lane and lanes.send(lane, request, payload):
            land = partial(self._land, lanes, lane, request, payload)
            return Flight(land, partial(lanes.discard, lane))
        with self._connection.while_open():
            stream = await streams.send(call_parts(request, payload), deadline)
        land = partial(self._by_grpc, request, payload, sent_on=stream)
        return Flight(land, partial(streams.discard, stream))

    def close(self) -> None:
        for lanes in list(self._by_device.values()):
            lanes.close()
        self.streams.close()

    def close_in_child(self) -> None:
        for lanes in self._by_device.values():
            lanes.close_in_child()
        self.streams.close_in_child()

    def _lanes_for(self, request: Request) -> Lanes:
        return self._elsewhere.get((request.model, request.version), self._first)

    async def _land(
        self, lanes: Lanes, lane: Lane, request: Request, payload: Payload, deadline: float | None
    ) -> dict[str, Any]:
        outputs = await lanes.receive(lane, request, deadline)
        return await self._by_grpc(request, payload, deadline) if outputs is None else outputs

    async def _by_grpc(
        self,
        request: Request,
        payload: Payload,
        deadline: float | None,
        sent_on: Duplex | None = None,
    ) -> dict[str, Any]:
        parts = call_parts(request, payload)
        outputs, reply = await self.streams.exchange(parts, receive_reply, deadline, sent_on)
        if device := reply.lane_device:
            lanes = self._by_device.get(device) or Lanes(self._connection, device)
            self._elsewhere[request.model, request.version] = self._by_device.setdefault(
                device, lanes
            )
        else:
            self._elsewhere.pop((request.model, request.version), None)
        return outputs
