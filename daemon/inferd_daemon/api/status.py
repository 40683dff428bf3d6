"""StatusService."""

from collections.abc import Callable
from typing import Any

from inferd.types import Status
from inferd.v1 import status_pb2 as pb
from inferd.v1 import status_pb2_grpc
from inferd.wire.messages import build


class StatusService(status_pb2_grpc.StatusServiceServicer):
    def __init__(self, status: Callable[[], Status]) -> None:
        self._status = status

    async def GetStatus(self, request: pb.GetStatusRequest, context: Any) -> pb.GetStatusResponse:
        return build(pb.GetStatusResponse, status=self._status())
