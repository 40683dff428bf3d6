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
from inferd.types import Status
from inferd.v1 import status_pb2
from inferd.wire.messages import read

_CLIENTS: "weakref.WeakSet[Calls]" = weakref.WeakSet()


class Calls(ComparisonCalls, ModelCalls, CompilerCalls, TraceCalls):
    """Every call takes `timeout`, in seconds, and within it waits for a daemon that restarts."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._lanes = LanePool(connection)
        _CLIENTS.add(self)

    async def close(self) -> None:
        """Close the connection and its lanes."""
        self._lanes.close()
        await self._connection.close()

    async def status(self, *, timeout: float | None = None) -> Status:
        """The daemon at a glance."""
        method, request = self._connection.status.GetStatus, status_pb2.GetStatusRequest()
        return read((await self._call(method, request, timeout)).status, Status)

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
        connection, pool = self._connection, self._lanes
        if lane := pool.take_idle() or await pool.acquire(deadline):
            result = await inference.by_lane(connection, pool, lane, request, payload, deadline)
            if result is not None:
                return result
        return (await inference.by_grpc(connection, request, payload, deadline))[0]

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
        result, trace = await inference.by_grpc(
            self._connection, request, payload, deadline, profile=True
        )
        return result, Trace(trace)


def _disown_after_fork() -> None:
    """A child that used its parent's lanes or channel would read answers meant for the parent."""
    for client in _CLIENTS:
        client._lanes.close_in_child()
        client._connection.abandon(
            "this client was opened before a fork; connect again in the child, "
            "and start children with multiprocessing's 'spawn' or 'forkserver' method"
        )


os.register_at_fork(after_in_child=_disown_after_fork)
