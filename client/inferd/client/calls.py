"""The calls that a client offers."""

from inferd.client.comparison import ComparisonCalls
from inferd.client.compiler import CompilerCalls
from inferd.client.history import HistoryCalls
from inferd.client.inference import InferenceCalls
from inferd.client.jobs import JobCalls
from inferd.client.sessions import SessionCalls
from inferd.client.traces import TraceCalls
from inferd.client.tuning import TuningCalls
from inferd.types import Device, Status, Usage
from inferd.v1 import devices_pb2, status_pb2, usage_pb2
from inferd.wire.messages import read


class Calls(
    TuningCalls,
    ComparisonCalls,
    HistoryCalls,
    InferenceCalls,
    JobCalls,
    CompilerCalls,
    TraceCalls,
    SessionCalls,
):
    """Every call takes `timeout`, in seconds, and within it waits for a daemon that restarts."""

    async def close(self) -> None:
        """Close the connection, its lanes and its sessions, and end what it made temporary."""
        self._channel.close()

    async def status(self, *, timeout: float | None = None) -> Status:
        """The daemon's state, with that of its engines."""
        request = status_pb2.GetStatusRequest()
        return read((await self._call(request, timeout)).status, Status)

    async def devices(self, *, timeout: float | None = None) -> list[Device]:
        """What the daemon's machine has to run models on, with live figures for its GPUs."""
        request = devices_pb2.ListDevicesRequest()
        return [read(each, Device) for each in (await self._call(request, timeout)).devices]

    async def usage(self, *, timeout: float | None = None) -> Usage:
        """Counts and latencies for each version since the daemon started."""
        request = usage_pb2.GetUsageRequest()
        return read((await self._call(request, timeout)).usage, Usage)
