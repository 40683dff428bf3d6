"""UsageService."""

from collections.abc import Callable
from typing import Any

from inferd.usage import Usage
from inferd.v1 import usage_pb2 as pb
from inferd.v1 import usage_pb2_grpc
from inferd.wire.messages import build


class UsageService(usage_pb2_grpc.UsageServiceServicer):
    def __init__(self, usage: Callable[[], Usage]) -> None:
        self._usage = usage

    async def GetUsage(self, request: pb.GetUsageRequest, context: Any) -> pb.GetUsageResponse:
        return build(pb.GetUsageResponse, usage=self._usage())
