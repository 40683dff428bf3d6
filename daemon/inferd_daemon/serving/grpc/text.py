"""TextService: vectors and scores for text."""

from typing import Any

from inferd.names import printable
from inferd.v1 import text_pb2, text_pb2_grpc
from inferd.wire import protos
from inferd.wire.frames import Request
from inferd_daemon.ipc.limits import MAX_ID
from inferd_daemon.models.catalog import Catalog
from inferd_daemon.serving.guard import check_offered, origin, sign
from inferd_daemon.text.service import Result, Texts


class TextService(text_pb2_grpc.TextServiceServicer):
    def __init__(self, texts: Texts, catalog: Catalog) -> None:
        self._texts, self._catalog = texts, catalog

    async def Embed(self, request: text_pb2.EmbedRequest, context: Any) -> text_pb2.EmbedResponse:
        truncate = not request.options.refuse_long
        result = await self._texts.embed(self._call(request), [*request.texts], truncate=truncate)
        return text_pb2.EmbedResponse(result=_fields(result))

    async def Rerank(
        self, request: text_pb2.RerankRequest, context: Any
    ) -> text_pb2.RerankResponse:
        call, truncate = self._call(request), not request.options.refuse_long
        result = await self._texts.rerank(
            call, request.query, [*request.documents], truncate=truncate
        )
        return text_pb2.RerankResponse(result=_fields(result))

    async def Tokenize(
        self, request: text_pb2.TokenizeRequest, context: Any
    ) -> text_pb2.TokenizeResponse:
        rows = await self._texts.tokenize(request.model, [*request.texts], [*request.queries])
        return text_pb2.TokenizeResponse(
            rows=[{"ids": r.ids, "type_ids": r.type_ids} for r in rows]
        )

    def _call(self, message: text_pb2.EmbedRequest | text_pb2.RerankRequest) -> Request:
        check_offered(self._catalog, message.model)
        options = message.options
        call = Request(message.model, {}, priority=protos.priority_of(options.priority))
        call.has_deadline, call.traceparent = options.has_deadline, options.traceparent
        sign(call)
        if options.program and origin.get().is_local:
            call.peer = call.caller = printable(options.program)[:MAX_ID]
        return call


def _fields(result: Result) -> dict[str, Any]:
    return result._asdict() | {"values": result.values.tobytes(), "width": result.values.shape[1]}
