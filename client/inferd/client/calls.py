"""The calls that a client offers."""

from inferd.client.comparison import ComparisonCalls
from inferd.client.compiler import CompilerCalls
from inferd.client.jobs import JobCalls
from inferd.client.models import TuningCalls
from inferd.client.sessions import SessionCalls
from inferd.client.traces import TraceCalls
from inferd.errors import FailedPrecondition
from inferd.transport import forks
from inferd.transport.connection import Connection
from inferd.transport.transport import BlockingTransport
from inferd.types import Device, Status, Usage
from inferd.v1 import devices_pb2, status_pb2, usage_pb2
from inferd.wire.messages import read


class Calls(ComparisonCalls, TuningCalls, JobCalls, CompilerCalls, TraceCalls, SessionCalls):
    """Every call takes `timeout`, in seconds, and within it waits for a daemon that restarts."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        forks.clients.add(self)

    async def close(self) -> None:
        """Close the connection, its lanes and its sessions."""
        for steps in list(self._sessions):
            steps.abandon(FailedPrecondition("this client is closed"))
        await self._connection.close()
        for paths in self._paths:
            paths.close()
        self._job_streams.close()

    async def status(self, *, timeout: float | None = None) -> Status:
        """The daemon at a glance."""
        method, request = self._connection.status.GetStatus, status_pb2.GetStatusRequest()
        return read((await self._call(method, request, timeout)).status, Status)

    async def devices(self, *, timeout: float | None = None) -> list[Device]:
        """What the daemon's machine has to run models on, with live figures for its GPUs."""
        method, request = self._connection.devices.ListDevices, devices_pb2.ListDevicesRequest()
        return [read(each, Device) for each in (await self._call(method, request, timeout)).devices]

    async def usage(self, *, timeout: float | None = None) -> Usage:
        """Counts and latencies for each version since the daemon started."""
        method, request = self._connection.usage.GetUsage, usage_pb2.GetUsageRequest()
        return read((await self._call(method, request, timeout)).usage, Usage)

    def _rest(self) -> None:
        if isinstance(self._connection.transport, BlockingTransport):
            for streams in (self._job_streams, *(paths.streams for paths in self._paths)):
                streams.discard_idle()

    def _disown(self, reason: str) -> None:
        for paths in self._paths:
            paths.close_in_child()
        self._job_streams.close_in_child()
        self._connection.abandon(reason)
