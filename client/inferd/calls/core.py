"""The calls that a client offers."""

import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from inferd.analysis.trace import Trace
from inferd.calls import inference
from inferd.calls.comparison import ComparisonCalls
from inferd.calls.compiler import CompilerCalls
from inferd.calls.connection import Connection, deadline_after
from inferd.calls.lanes import LanePool
from inferd.calls.models import ModelCalls
from inferd.calls.traces import TraceCalls
from inferd.devices import Device
from inferd.types import Status
from inferd.v1 import devices_pb2, status_pb2
from inferd.wire.frames import Request
from inferd.wire.messages import read

_CLIENTS: "weakref.WeakSet[Calls]" = weakref.WeakSet()


class Calls(ComparisonCalls, ModelCalls, CompilerCalls, TraceCalls):
    """Every call takes `timeout`, in seconds, and within it waits for a daemon that restarts."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._first = LanePool(connection, "")
        self._pools = {"": self._first}
        self._elsewhere: dict[tuple[str, int], LanePool] = {}
        """For each model and version that the daemon's first engine does not have."""
        _CLIENTS.add(self)

    async def close(self) -> None:
        """Close the connection and its lanes."""
        for pool in list(self._pools.values()):
            pool.close()
        await self._connection.close()

    async def status(self, *, timeout: float | None = None) -> Status:
        """The daemon at a glance."""
        method, request = self._connection.status.GetStatus, status_pb2.GetStatusRequest()
        return read((await self._call(method, request, timeout)).status, Status)

    async def devices(self, *, timeout: float | None = None) -> list[Device]:
        """What the daemon's machine has to run models on, with live figures for its GPUs."""
        method, request = self._connection.devices.ListDevices, devices_pb2.ListDevicesRequest()
        return [read(each, Device) for each in (await self._call(method, request, timeout)).devices]

    async def infer(
        self,
        model: str,
        inputs: Mapping[str, object],
        *,
        outputs: Sequence[str] | None = None,
        version: int | None = None,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """Run a model, and return its outputs by name: all of them, or those in `outputs`.

        A tensor is a numpy array, a sequence a list, a map a dict and an absent optional None.
        Nested lists of numbers are converted to the type that the model takes, if they fit it.
        """
        deadline = None if timeout is None else deadline_after(timeout)
        request, payload = inference.prepare(model, inputs, outputs, version)
        connection, pool = self._connection, self._first
        if self._elsewhere:
            pool = self._elsewhere.get((request.model, request.version), pool)
        if lane := pool.take_idle() or await pool.acquire(deadline):
            result = await inference.by_lane(connection, pool, lane, request, payload, deadline)
            if result is not None:
                return result
        result, reply = await inference.by_grpc(connection, request, payload, deadline)
        self._remember(request, reply.lane_device)
        return result

    async def profile(
        self,
        model: str,
        inputs: Mapping[str, object],
        *,
        outputs: Sequence[str] | None = None,
        version: int | None = None,
        timeout: float | None = None,
    ) -> tuple[dict[str, Any], Trace]:
        """As `infer`, and also return this one call's trace. It needs and disturbs no capture."""
        deadline = deadline_after(timeout)
        request, payload = inference.prepare(model, inputs, outputs, version)
        result, reply = await inference.by_grpc(
            self._connection, request, payload, deadline, profile=True
        )
        return result, Trace(reply.trace)

    def _remember(self, request: Request, device: str) -> None:
        if device:
            pool = self._pools.setdefault(device, LanePool(self._connection, device))
            self._elsewhere[request.model, request.version] = pool
        else:
            self._elsewhere.pop((request.model, request.version), None)


def _disown_after_fork() -> None:
    """A child that used its parent's lanes or channel would read answers meant for the parent."""
    for client in _CLIENTS:
        for pool in client._pools.values():
            pool.close_in_child()
        client._connection.abandon(
            "this client was opened before a fork; connect again in the child, "
            "and start children with multiprocessing's 'spawn' or 'forkserver' method"
        )


os.register_at_fork(after_in_child=_disown_after_fork)
