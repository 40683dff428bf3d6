"""CacheService."""

import asyncio
from typing import Any

from inferd.v1 import cache_pb2 as pb
from inferd.v1 import cache_pb2_grpc
from inferd.wire.messages import build
from inferd_daemon.models.cache import DiskCache
from inferd_daemon.models.leftovers import Leftovers


class CacheService(cache_pb2_grpc.CacheServiceServicer):
    def __init__(self, cache: DiskCache, leftovers: Leftovers) -> None:
        self._cache, self._leftovers = cache, leftovers

    async def ListCacheEntries(
        self, request: pb.ListCacheEntriesRequest, context: Any
    ) -> pb.ListCacheEntriesResponse:
        return build(
            pb.ListCacheEntriesResponse, entries=await asyncio.to_thread(self._cache.entries)
        )

    async def VerifyCache(
        self, request: pb.VerifyCacheRequest, context: Any
    ) -> pb.VerifyCacheResponse:
        return build(pb.VerifyCacheResponse, entries=await asyncio.to_thread(self._cache.verify))

    async def PruneCache(
        self, request: pb.PruneCacheRequest, context: Any
    ) -> pb.PruneCacheResponse:
        max_size = request.max_size if request.HasField("max_size") else None
        return build(pb.PruneCacheResponse, entries=await self._leftovers.prune(max_size))
