"""DeviceService."""

from typing import Any

from inferd.v1 import devices_pb2 as pb
from inferd.v1 import devices_pb2_grpc
from inferd.wire.messages import build
from inferd_daemon.supervisor.engines import Engines


class DeviceService(devices_pb2_grpc.DeviceServiceServicer):
    def __init__(self, engines: Engines) -> None:
        self._engines = engines

    async def ListDevices(
        self, request: pb.ListDevicesRequest, context: Any
    ) -> pb.ListDevicesResponse:
        return build(pb.ListDevicesResponse, devices=await self._engines.describe())
