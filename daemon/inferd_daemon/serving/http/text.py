"""OpenAI's embeddings and models, and Cohere's rerank, each with its own form of error."""

import base64
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from inferd import errors
from inferd.errors import Error, InvalidArgument
from inferd.types import Model
from inferd.wire.frames import MAX_TEXTS, Request
from inferd_daemon.services import Services
from inferd_daemon.serving.guard import TEXT, caller, check_offered, request_id, sign
from inferd_daemon.serving.http.front import Answer, Call, Endpoint, as_json, decode, offloaded
from inferd_daemon.text.service import Result

_MODELS = "/inferd.v1.ModelService/"
_TOKEN_IDS = (
    "the input is token ids, which come from another tokenizer and would give wrong vectors; send "
    "the text. In LangChain, write OpenAIEmbeddings(..., check_embedding_ctx_length=False)"
)
_KINDS = {
    errors.NotFound: ("invalid_request_error", "model_not_found"),
    errors.Unauthenticated: ("authentication_error", "invalid_api_key"),
    errors.PermissionDenied: ("permission_error", None),
    errors.Overloaded: ("rate_limit_error", "rate_limit_exceeded"),
    InvalidArgument: ("invalid_request_error", None),
    errors.FailedPrecondition: ("invalid_request_error", None),
    errors.ResourceExhausted: ("invalid_request_error", None),
}

Positive = Annotated[int, Meta(ge=1)]


class _Embed(Struct):
    model: str
    input: Raw
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    truncate: bool = True


class _Rerank(Struct):
    model: str
    query: str
    documents: list[str | dict[str, Any]]
    top_n: Positive | None = None
    max_tokens_per_doc: Positive | None = None
    return_documents: bool | None = None
    rank_fields: Annotated[list[str], Meta(max_length=32)] | None = None
    max_chunks_per_doc: Literal[1] | None = None
    relevant_spans: None = None
    truncate: bool = True


class TextRoutes:
    def __init__(self, services: Services) -> None:
        self._texts, self._catalog = services.texts, services.catalog
        self.routes = [
            Endpoint("POST", "/v1/embeddings", TEXT + "Embed", self._embed, _openai_error),
            Endpoint("GET", "/v1/models", _MODELS + "ListModels", self._models, _openai_error),
            Endpoint("GET", "/v1/models/{name}", _MODELS + "GetModel", self._model, _openai_error),
            Endpoint("POST", "/v1/rerank", TEXT + "Rerank", self._rerank, _cohere_error),
            Endpoint("POST", "/v2/rerank", TEXT + "Rerank", self._rerank, _cohere_error),
        ]

    async def _models(self, call: Call) -> Answer:
        models = self._catalog.list(with_shared=caller.get().is_admin)
        usable = (each for each in models if each.text and not each.text.problem)
        return as_json({"object": "list", "data": [*map(_described, usable)]})

    async def _model(self, call: Call) -> Answer:
        check_offered(self._catalog, name := call.path["name"])
        return as_json(_described(self._catalog.get(name)))

    async def _embed(self, call: Call) -> Answer:
        asked, texts = await offloaded(len(call.body), partial(_read_texts, call.body))
        result = await self._texts.embed(self._call(asked.model), texts, truncate=asked.truncate)
        if asked.dimensions not in (None, width := result.values.shape[1]):
            raise InvalidArgument(
                f"model {asked.model!r} gives {width} dimensions, and a shortened vector would be "
                "wrong for most models; leave out `dimensions`"
            )
        parts = _embeddings(asked, result)
        return Answer(await offloaded(5 * result.values.nbytes, lambda: list(parts)))

    async def _rerank(self, call: Call) -> Answer:
        asked = await offloaded(len(call.body), partial(decode, call.body, _Rerank))
        if not asked.documents:
            raise InvalidArgument("documents is empty; give at least one")
        result = await self._texts.rerank(
            self._call(asked.model),
            asked.query,
            [_text_of(each, asked.rank_fields) for each in asked.documents[: MAX_TEXTS + 1]],
            truncate=asked.truncate,
            max_tokens=asked.max_tokens_per_doc,
        )
        return await offloaded(len(call.body), partial(_ranking, asked, result, request_id.get()))

    def _call(self, model: str) -> Request:
        if model not in self._catalog:  # Such as `owner/name`, which is no name of a model here.
            raise self._catalog.not_found(model[:200])
        check_offered(self._catalog, model)
        sign(call := Request(model, {}))
        return call


def _openai_error(error: Error) -> object:
    known = (words for kind, words in _KINDS.items() if isinstance(error, kind))
    kind, code = next(known, ("server_error", None))
    return {"error": {"message": str(error), "type": kind, "param": None, "code": code}}


def _cohere_error(error: Error) -> object:
    return {"id": request_id.get(), "message": str(error)}


def _described(model: Model) -> object:
    (made,) = (each.create_time for each in model.versions if each.version == model.version)
    return {
        "id": model.name,
        "object": "model",
        "created": int(made.timestamp()),
        "owned_by": "inferd",
    }


def _read_texts(body: bytes | bytearray) -> tuple[_Embed, list[str]]:
    asked = decode(body, _Embed)
    start = bytes(memoryview(asked.input)[:256]).translate(None, b" \t\r\n")
    if start.startswith(b"[") and start.lstrip(b"[")[:1].isdigit():
        raise InvalidArgument(_TOKEN_IDS)
    try:
        texts = msgspec.json.decode(asked.input, type=str | list[str])
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise InvalidArgument(f"input is a string or a list of strings: {error}") from None
    if texts == []:
        raise InvalidArgument("input is an empty list; give at least one text")
    return asked, [texts] if isinstance(texts, str) else texts


def _embeddings(asked: _Embed, result: Result) -> Iterator[bytes]:
    usage = {"prompt_tokens": result.tokens, "total_tokens": result.tokens}
    yield msgspec.json.encode({"object": "list", "model": asked.model, "usage": usage})[:-1]
    cut, is_packed = set(result.truncated), asked.encoding_format == "base64"
    for index, row in enumerate(result.values):
        vector = base64.b64encode(row.tobytes()).decode() if is_packed else row.tolist()
        item = {
            "object": "embedding",
            "index": index,
            "embedding": vector,
            "truncated": index in cut,
        }
        yield (b"," if index else b',"data":[') + msgspec.json.encode(item)
    yield b"]}"


def _text_of(document: str | dict[str, Any], fields: list[str] | None) -> str:
    if isinstance(document, str):
        return document
    values = [document.get(field) for field in dict.fromkeys(fields or ["text"])]
    if not all(isinstance(value, str) for value in values):
        raise InvalidArgument(
            f"a document is a string, or has text in {', '.join(fields or ['text'])}"
        )
    return "\n".join(map(str, values))


def _ranking(asked: _Rerank, result: Result, id: str) -> Answer:
    scores, cut, results = result.values[:, 0].tolist(), set(result.truncated), []
    for index in sorted(range(len(scores)), key=lambda index: -scores[index])[: asked.top_n]:
        results.append(
            {"index": index, "relevance_score": scores[index], "truncated": index in cut}
        )
        if asked.return_documents:
            document = asked.documents[index]
            results[-1]["document"] = {"text": document} if isinstance(document, str) else document
    warning = f"{len(cut):,} of the documents were cut, with the query, to fit the limit on tokens"
    meta = {"tokens": {"input_tokens": result.tokens}} | ({"warnings": [warning]} if cut else {})
    return as_json({"id": id, "results": results, "meta": meta})
