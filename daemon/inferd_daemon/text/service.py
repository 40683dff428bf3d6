"""Embedding and reranking. The tokenizers' library and numpy are imported at the first use."""

import asyncio
import os
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from itertools import accumulate, zip_longest
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from inferd.errors import Error, FailedPrecondition, InvalidArgument
from inferd.types import TextModel, TextTask
from inferd.wire.frames import MAX_TEXTS, Request
from inferd_daemon.calls.inference import Inference
from inferd_daemon.devices.cpu import usable_cores
from inferd_daemon.ipc.limits import InputBudget, check_request_size
from inferd_daemon.models.catalog import Catalog
from inferd_daemon.models.registry import Version
from inferd_daemon.models.routes import Routes
from inferd_daemon.models.text import output_of, problem_of
from inferd_daemon.storage.blobs import Blobs

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from inferd_daemon.text.tokenizing import Row, TextTokenizer

_Tokenize: TypeAlias = Callable[["TextTokenizer", slice], list["Row"]]
"""Gives the rows of some of a call's texts."""

_BRIEF = 1000
"""So many characters are tokenized on the event loop, in less time than a hand-off takes."""
_SLICE = 200_000
"""So many are tokenized at a time, so that other calls get a turn, and a cancelled one stops."""
_COST_OF_A_TEXT = 20
_BYTES_PER_CHARACTER = 8
"""About what a text and its tokens take while they wait."""
_DOES = {"embed": "gives vectors", "rerank": "is a reranker"}


class Result(NamedTuple):
    values: "NDArray[np.float32]"
    """A row for each text: its vector, or its one score."""
    version: int
    tokens: int
    truncated: list[int]
    max_tokens: int


class Texts:
    def __init__(
        self, catalog: Catalog, routes: Routes, blobs: Blobs, inference: Inference, max_size: int
    ) -> None:
        self._catalog, self._routes, self._blobs = catalog, routes, blobs
        self._inference, self._max_size = inference, max_size
        self._tokenizers: dict[TextModel, asyncio.Future[TextTokenizer]] = {}
        self._threads = ThreadPoolExecutor(max(usable_cores(), 2), "tokenizer")
        """Its own, so that long texts hold up no other work that needs a thread."""
        self._room = InputBudget(max_size)
        self._under_way = Counter[str]()
        catalog.check_text = self._tokenizer
        catalog.on_commit.append(self._forget_unused)
        catalog.on_remove.append(self._forget_unused)

    async def embed(self, call: Request, texts: Sequence[str], *, truncate: bool = True) -> Result:
        """`call` names the model and the caller. It needs no inputs."""
        sizes = self._sizes(texts)
        return await self._run(call, "embed", lambda t, some: t.texts(texts[some]), sizes, truncate)

    async def rerank(
        self,
        call: Request,
        query: str,
        documents: Sequence[str],
        *,
        truncate: bool = True,
        max_tokens: int | None = None,
    ) -> Result:
        def tokenize(tokenizer: "TextTokenizer", some: slice) -> list["Row"]:
            return tokenizer.pairs(query, documents[some], max_tokens)

        sizes = self._sizes(documents)
        sizes[:1] = [size + len(query) for size in sizes[:1]]
        return await self._run(call, "rerank", tokenize, sizes, truncate)

    async def tokenize(
        self, name: str, texts: Sequence[str], queries: Sequence[str]
    ) -> list["Row"]:
        if queries and len(queries) != len(texts):
            raise InvalidArgument("give a query for every text, or for none")

        def tokenize(tokenizer: "TextTokenizer", some: slice) -> list["Row"]:
            if not queries:
                return tokenizer.texts(texts[some])
            pairs = zip(queries[some], texts[some], strict=True)
            return [tokenizer.pairs(query, [text])[0] for query, text in pairs]

        _, text = self._current(name, "rerank" if queries else "embed")
        sizes = zip_longest(self._sizes(texts), self._sizes(queries), fillvalue=0)
        return await self._tokenize(text, tokenize, [sum(both) for both in sizes])

    async def _run(
        self, call: Request, task: TextTask, tokenize: _Tokenize, sizes: list[int], truncate: bool
    ) -> Result:
        """All the values come from one version: after a swap, it begins again."""
        name = call.model
        self._current(name, task)
        self._under_way[name] += 1
        try:
            with self._room.hold(sum(sizes) * _BYTES_PER_CHARACTER):
                while True:
                    version, text = self._current(name, task)
                    try:
                        rows = await self._tokenize(text, tokenize, sizes)
                        if result := await self._run_rows(call, version, text, rows, truncate):
                            return result
                    except Error:
                        if self._current(name, task)[0].number == version.number:
                            raise
        finally:
            self._under_way -= Counter([name])

    async def _run_rows(
        self, call: Request, version: Version, text: TextModel, rows: list["Row"], truncate: bool
    ) -> Result | None:
        from inferd_daemon.text.running import Run, Swapped

        cut = [index for index, row in enumerate(rows) if row.is_truncated]
        if cut and not truncate:
            raise InvalidArgument(
                f"text {cut[0]} has more than the {text.max_tokens:,} tokens that model "
                f"{call.model!r} takes; split it, or allow it to be truncated"
            )
        name, number = call.model, version.number
        if not (artifact := self._routes.artifact(name, number)):  # Its tuned form may not batch.
            await self._inference.place(name, number)
            if not (artifact := self._routes.artifact(name, number)):
                return None
        description, on_cpu = artifact.description, artifact.recipe.provider.device == "cpu"
        run = Run(self._inference, call, number, text, description, on_cpu)
        try:
            values = await run(rows, is_alone=self._under_way[name] == 1)
        except Swapped:
            return None
        if not rows:
            output = output_of(text, description)
            width = output.shape[-1] if output and output.shape and text.pooling else 1
            values = values.reshape(0, width if isinstance(width, int) else 0)
        return Result(values, number, sum(len(row.ids) for row in rows), cut, text.max_tokens)

    def _current(self, name: str, task: TextTask) -> tuple[Version, TextModel]:
        version = self._catalog.registration(name).version()
        if not (text := version.text):
            raise FailedPrecondition(
                f"model {name!r} takes tensors, not text; load the folder or the repository that "
                "has its tokenizer.json, or give --pooling"
            )
        if problem := problem_of(text, version.description):
            raise FailedPrecondition(f"model {name!r} cannot take text: {problem}")
        if text.task != task:
            raise InvalidArgument(f"model {name!r} {_DOES[text.task]}, so it cannot {task}")
        return version, text

    def _sizes(self, texts: Sequence[str]) -> list[int]:
        if len(texts) > MAX_TEXTS:
            raise InvalidArgument(f"a call takes at most {MAX_TEXTS:,} texts, not {len(texts):,}")
        check_request_size(sum(map(len, texts)), self._max_size)
        return [len(text) + _COST_OF_A_TEXT for text in texts]

    async def _tokenize(
        self, text: TextModel, tokenize: _Tokenize, sizes: list[int]
    ) -> list["Row"]:
        tokenizer, loop = await self._tokenizer(text), asyncio.get_running_loop()
        if sum(sizes) <= _BRIEF:
            return tokenize(tokenizer, slice(None)) if sizes else []
        rows: list[Row] = []
        while (start := len(rows)) < len(sizes):
            count = max(bisect(list(accumulate(sizes[start:])), _SLICE), 1)
            some = slice(start, start + count)
            rows += await loop.run_in_executor(self._threads, tokenize, tokenizer, some)
        return rows

    async def _tokenizer(self, text: TextModel) -> "TextTokenizer":
        opening = self._tokenizers.get(text)
        if not opening or (opening.done() and opening.exception()):
            opening = asyncio.get_running_loop().run_in_executor(self._threads, self._open, text)
            self._tokenizers[text] = opening
        return opening.result() if opening.done() else await asyncio.shield(opening)

    def _open(self, text: TextModel) -> "TextTokenizer":
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # The engine needs the cores.
        import_module("inferd_daemon.text.running")  # Here, where it does not stall the loop.
        from inferd_daemon.text.tokenizing import TextTokenizer

        if not text.tokenizer or (text.task == "embed") != bool(text.pooling):
            raise InvalidArgument(
                "a text model needs a tokenizer and, unless it reranks, a pooling"
            )
        self._blobs.require([text.tokenizer])
        return TextTokenizer(self._blobs.stage([text.tokenizer]), text)

    def _forget_unused(self, _: str) -> None:
        if self._tokenizers:
            used = self._catalog.current_texts()
            self._tokenizers = {text: own for text, own in self._tokenizers.items() if text in used}
