"""Running rows of tokens through an engine, and pooling what comes back.

Rows go in calls of about one length. While other callers are at work, lengths are rounded up to a
few, so that the engine can join their calls in one batch. Each call stays its own caller's, for
fairness, priorities, the history and traces. A model whose rows affect each other, as dynamic
quantization makes them, gets each row alone and unpadded.
"""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from inferd.errors import RunFailed
from inferd.inputs.tokens import feed_of
from inferd.types import Pooling, TextModel
from inferd.wire import codec
from inferd.wire.frames import Request, Tensor
from inferd_daemon.calls.inference import Inference
from inferd_daemon.devices.cpu import usable_cores
from inferd_daemon.ipc import payloads
from inferd_daemon.ipc.artifacts import Description
from inferd_daemon.ipc.limits import USUAL_MAX_BATCH
from inferd_daemon.models.text import output_of
from inferd_daemon.text.tokenizing import Row

_MOST_TOKENS = {True: 512, False: 8192}
"""In one call: on the CPU, where a larger one gains nothing and holds up others, or on a GPU."""
_LEAST_STEP, _STEPS_PER_DOUBLING = 4, 4
_CALLS_AT_ONCE = 2 * usable_cores()
_LARGE = 4 << 20


class Swapped(Exception):
    """Another version has answered, whose tokenizer may differ."""


class Run:
    def __init__(
        self,
        inference: Inference,
        call: Request,
        version: int,
        text: TextModel,
        description: Description,
        on_cpu: bool,
    ) -> None:
        self._inference, self._version, self._text = inference, version, text
        self._specs, self._most_tokens = description.inputs, _MOST_TOKENS[on_cpu]
        output = output_of(text, description)
        assert output
        self._call = replace(call, outputs=[output.name])
        self._may_join = description.batching.enabled
        self._may_pad = self._may_join and any(s.name == "attention_mask" for s in self._specs)

    async def __call__(self, rows: Sequence[Row], *, is_alone: bool) -> NDArray[np.float32]:
        groups, results = list(self._groups(rows, is_alone)), dict[int, NDArray[np.float32]]()
        waiting = iter(groups)

        async def work() -> None:
            for indices, length in waiting:
                values = await self._run([rows[index] for index in indices], length)
                results.update(zip(indices, values, strict=True))

        if len(groups) == 1:
            await work()
        else:
            try:
                async with asyncio.TaskGroup() as workers:
                    for _ in range(min(len(groups), _CALLS_AT_ONCE)):
                        workers.create_task(work())
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
        return np.array([results[index] for index in range(len(rows))], np.float32)

    def _groups(self, rows: Sequence[Row], is_alone: bool) -> Iterator[tuple[list[int], int]]:
        """The indices of each call's rows, and their padded length."""
        by_length: dict[int, list[int]] = {}
        for index, row in enumerate(rows):
            length = len(row.ids)
            if self._may_pad:
                step = max((1 << length.bit_length() - 1) // _STEPS_PER_DOUBLING, _LEAST_STEP)
                length = min(-(-length // step) * step, self._text.max_tokens)
            by_length.setdefault(length, []).append(index)
        for length, indices in sorted(by_length.items(), reverse=True):
            most = (
                max(min(self._most_tokens // length, USUAL_MAX_BATCH), 1) if self._may_join else 1
            )
            for start in range(0, len(indices), most):
                yield indices[start : start + most], 0 if is_alone else length

    async def _run(self, rows: Sequence[Row], length: int) -> NDArray[Any]:
        payload, feed = codec.Payload(), feed_of(self._specs, rows, length, self._text.pad_id)
        inputs = {name: codec.encode(array, payload) for name, array in feed.items()}
        request = replace(self._call, inputs=inputs, payload_size=payload.size)
        chunks = payloads.paced(payload.chunks())
        async with self._inference.run(request, chunks, profile=False) as (reply, data):
            if reply.version != self._version:
                raise Swapped
            (output,) = reply.outputs.values()
            assert isinstance(output, Tensor)
            values, lengths = codec.view(output, data), [len(row.ids) for row in rows]
            if values.nbytes < _LARGE:
                return self._finish(values, lengths)
            return await asyncio.to_thread(self._finish, values, lengths)

    def _finish(self, values: NDArray[Any], lengths: list[int]) -> NDArray[Any]:
        """The result owns its memory, since that of `values` is the lane's."""
        if not (pooling := self._text.pooling):
            if values.size != len(lengths):
                raise RunFailed(
                    f"the model gave the shape {list(values.shape)}, not one score each"
                )
            return np.exp(-np.logaddexp(0, -values.reshape(-1, 1).astype(np.float64)))
        if values.ndim != 3 or len(values) != len(lengths) or values.shape[1] < max(lengths):
            raise RunFailed(f"the model gave the shape {list(values.shape)}, not a vector a token")
        vectors = np.array(
            [_pool(own[:n], pooling) for own, n in zip(values, lengths, strict=True)]
        )
        if not np.isfinite(vectors).all():
            raise RunFailed("the model gave a vector that is not finite")
        if self._text.normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors


def _pool(tokens: NDArray[Any], pooling: Pooling) -> NDArray[Any]:
    tokens = tokens.astype(np.float32, copy=False)
    if pooling in ("cls", "last"):
        return np.asarray(tokens[0 if pooling == "cls" else -1])
    return np.asarray(tokens.mean(axis=0) if pooling == "mean" else tokens.max(axis=0))
