"""The calls that run a text model."""

import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd import hook
from inferd.client import arguments
from inferd.client.models import ModelCalls
from inferd.errors import InvalidArgument
from inferd.forks import no_fork
from inferd.transport.waiting import deadline_after
from inferd.types import Priority
from inferd.v1 import text_pb2
from inferd.wire.frames import MAX_TEXTS
from inferd.wire.messages import build


class TextCalls(ModelCalls):
    async def embed(
        self,
        model: str,
        texts: Iterable[str],
        *,
        truncate: bool = True,
        priority: Priority = "normal",
        timeout: float | None = None,
    ) -> NDArray[np.float32]:
        """A row for each text, as sentence-transformers would give.

        A text that is too long is cut, with a warning; or, without `truncate`, is an error.
        """
        options = _options(truncate, priority, timeout)

        def request(part: list[str]) -> Any:
            return _with_options(build(text_pb2.EmbedRequest, model=model, texts=part), options)

        return await self._run_texts(request, _listed(texts, "texts"), timeout)

    async def rerank(
        self,
        model: str,
        query: str,
        documents: Iterable[str],
        *,
        truncate: bool = True,
        priority: Priority = "normal",
        timeout: float | None = None,
    ) -> NDArray[np.float32]:
        """A score from 0 to 1 for each document, in their order. Texts are cut as by `embed`."""
        options, (query,) = _options(truncate, priority, timeout), _listed([query], "the query")

        def request(part: list[str]) -> Any:
            fields = {"model": model, "query": query, "documents": part}
            return _with_options(build(text_pb2.RerankRequest, **fields), options)

        return (await self._run_texts(request, _listed(documents, "documents"), timeout))[:, 0]

    async def _feeds_of_texts(
        self, name: str, items: Sequence[Any], timeout: float | None
    ) -> list[dict[str, Any]]:
        """The inputs for each text, or for each pair of a query and a document."""
        with no_fork:
            from inferd.inputs.tokens import feed_of

        specs, feeds = (await self.model(name, timeout=timeout)).inputs, []
        for start in range(0, len(items), MAX_TEXTS):
            part = items[start : start + MAX_TEXTS]
            texts = _listed([e if isinstance(e, str) else e[-1] for e in part], "texts")
            queries = _listed([each[0] for each in part if not isinstance(each, str)], "queries")
            request = build(text_pb2.TokenizeRequest, model=name, texts=texts, queries=queries)
            feeds += [feed_of(specs, [row]) for row in (await self._call(request, timeout)).rows]
        return feeds

    async def _run_texts(
        self, request: Callable[[list[str]], Any], texts: list[str], timeout: float | None
    ) -> NDArray[np.float32]:
        deadline, results = deadline_after(timeout), list[text_pb2.TextResult]()
        while (start := len(results) * MAX_TEXTS) < len(texts) or not results:
            response = await self._channel.call(request(texts[start : start + MAX_TEXTS]), deadline)
            results.append(response.result)
            if response.result.version != results[0].version:  # Two models' vectors must not mix.
                results.clear()
        if cut := [n * MAX_TEXTS + at for n, each in enumerate(results) for at in each.truncated]:
            warnings.warn(
                f"{len(cut):,} of {len(texts):,} texts were cut to {results[0].max_tokens:,} "
                f"tokens; the first has the index {cut[0]}",
                stacklevel=_callers_level(),
            )
        values = np.concatenate([np.frombuffer(each.values, np.float32) for each in results])
        return values.reshape(len(texts), results[0].width)


def _options(truncate: bool, priority: Priority, timeout: float | None) -> text_pb2.TextOptions:
    return build(
        text_pb2.TextOptions,
        priority=arguments.checked_priority(priority),
        refuse_long=not truncate,
        has_deadline=timeout is not None,
        traceparent=arguments.traceparent(),
        program=hook.program_name().encode(errors="replace").decode(),
    )


def _with_options(request: Any, options: text_pb2.TextOptions) -> Any:
    request.options.CopyFrom(options)
    return request


def _listed(texts: Iterable[str], what: str) -> list[str]:
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise InvalidArgument(f"{what} are a list of strings, not {type(texts).__name__}")
    found = list(texts)
    for number, text in enumerate(found):
        if not isinstance(text, str):
            raise InvalidArgument(f"{what} must be text, but item {number} is {text!r:.40}")
    return found


def _callers_level() -> int:
    """The `stacklevel` of the first frame outside the library."""
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1))
    )
    return next((n for n, name in enumerate(modules, 1) if not name.startswith("inferd.")), 1)
