"""StatusService."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from inferd.types import Status
from inferd.v1 import status_pb2 as pb
from inferd.v1 import status_pb2_grpc
from inferd.wire.messages import build
from inferd_daemon.api.guard import caller


class StatusService(status_pb2_grpc.StatusServiceServicer):
    def __init__(self, status: Callable[[], Status]) -> None:
        self._status = status

    async def GetStatus(self, request: pb.GetStatusRequest, context: Any) -> pb.GetStatusResponse:
        status = replace(self._status(), balanced=caller.get().is_balanced)
        return build(pb.GetStatusResponse, status=status)
