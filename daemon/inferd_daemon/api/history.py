"""HistoryService."""

import sqlite3
from typing import Any

from inferd.v1 import history_pb2 as pb
from inferd.v1 import history_pb2_grpc
from inferd.wire.messages import build, read
from inferd_daemon.history import queries
from inferd_daemon.history.journal import Journal
from inferd_daemon.models.catalog import Catalog


class HistoryService(history_pb2_grpc.HistoryServiceServicer):
    def __init__(self, database: sqlite3.Connection, journal: Journal, catalog: Catalog) -> None:
        self._database, self._journal, self._catalog = database, journal, catalog

    async def GetHistory(
        self, request: pb.GetHistoryRequest, context: Any
    ) -> pb.GetHistoryResponse:
        history = await queries.read(self._database, self._journal, read(request, queries.Query))
        if request.model and not history.periods and not any(i.model for i in history.incidents):
            self._catalog.registration(request.model)  # A removed model still has its history.
        return build(pb.GetHistoryResponse, history=history)
