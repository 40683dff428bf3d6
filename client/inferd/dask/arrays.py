"""A model over the rows of Dask arrays."""

import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import distributed
import numpy as np
from numpy.typing import NDArray

from inferd.client.base import OnProgress, ignore
from inferd.client.blocking import Client
from inferd.dask import machine
from inferd.dask.payload import ModelPayload
from inferd.errors import InvalidArgument
from inferd.types import Model, Priority, Progress, format_shape

Rows = dict[str, NDArray[Any]]

_USUAL_BATCH = 32
_CHUNKS_A_THREAD = 4


class Plan(NamedTuple):
    payload: ModelPayload
    inputs: tuple[str, ...]
    outputs: Sequence[str] | None
    batch_size: int
    priority: Priority


def fixed_batch(model: Model, inputs: Iterable[str]) -> int:
    """Zero if the first dimension is free."""
    firsts = (spec.shape[0] for spec in model.inputs if spec.shape and spec.name in inputs)
    return next((size for size in firsts if isinstance(size, int)), 0)


def usual_batch(model: Model) -> int:
    """Rows go together only where that is shown not to change their answers."""
    return _USUAL_BATCH if model.batching.any_shape else 1


def as_arrays(inputs: Mapping[str, Any], multiple: int, threads: int) -> list[da.Array]:
    """Each with all of a row in one chunk, and in the same chunks of a `multiple` of rows."""
    arrays = {name: da.asarray(value) for name, value in inputs.items()}
    lengths = {array.shape[0] if array.ndim else 0 for array in arrays.values()}
    if any(math.isnan(size) for array in arrays.values() for size in array.shape):
        raise InvalidArgument("an array's shape is unknown; call its compute_chunk_sizes() first")
    if len(lengths) != 1 or 0 in lengths:
        shapes = ", ".join(f"{name} is {format_shape(a.shape)}" for name, a in arrays.items())
        raise InvalidArgument(f"the inputs need as many rows each, and at least one: {shapes}")
    if (length := lengths.pop()) % multiple:
        raise InvalidArgument(
            f"the model takes {multiple} rows a call, which {length} are not a multiple of"
        )
    chunks = max((array.chunks[0] for array in arrays.values()), key=len)
    ends: Iterable[int] = itertools.accumulate(chunks)
    if not any(isinstance(value, da.Array) for value in inputs.values()):
        ends = range(0, length, min(max(length // (_CHUNKS_A_THREAD * threads), 1), max(chunks)))
    edges = sorted({0, length, *(end - end % multiple for end in ends)})
    rows = tuple(end - start for start, end in itertools.pairwise(edges))
    return [array.rechunk((rows, *array.shape[1:])) for array in arrays.values()]


def map_rows(
    cluster: distributed.Client, plan: Plan, arrays: Sequence[da.Array]
) -> dict[str, da.Array]:
    """One batch is run at once, since nothing else tells the outputs' shapes."""
    first = [array[: plan.batch_size] for array in arrays]
    sample = cluster.compute(_run_blocks(plan, first, None).to_delayed()[0]).result()
    blocks, results = _run_blocks(plan, arrays, {n: a.shape[1:] for n, a in sample.items()}), {}
    for name, like in sample.items():
        axes = {axis: size for axis, size in enumerate(like.shape) if axis}
        results[name] = da.blockwise(
            operator.itemgetter(name),
            range(like.ndim),
            *(blocks, (0,)),
            new_axes=axes,
            meta=like[:0],
            token=f"{plan.payload.name}-output",
        )
    return results


def gather(
    outputs: Mapping[str, da.Array], *, progress: OnProgress | None = None
) -> dict[str, NDArray[Any]]:
    """Compute the arrays of `map_array` in one pass, and bring them here."""
    if not isinstance(outputs, Mapping):
        raise InvalidArgument("give a dict of Dask arrays, such as the one from map_array")
    cluster = distributed.get_client()
    started = cluster.persist(list(outputs.values()))
    futures = distributed.futures_of(started)
    for done, future in enumerate(distributed.as_completed(futures, raise_errors=False), 1):
        if future.status == "error":
            future.result()
        (progress or ignore)(Progress("running", done, len(futures), "chunks"))
    return dict(zip(outputs, da.compute(*started, scheduler=cluster), strict=True))


def _run_blocks(plan: Plan, arrays: Sequence[da.Array], shapes: Any) -> da.Array:
    """Each of its blocks is a dict of outputs."""
    axes = itertools.count(1)
    indexed = [(array, (0, *itertools.islice(axes, array.ndim - 1))) for array in arrays]
    blocks: da.Array = da.blockwise(
        partial(_run, plan, shapes),
        (0,),
        *itertools.chain(*indexed),
        concatenate=True,
        meta=np.empty(0, object),
        token=plan.payload.name,
    )
    return blocks


def _run(plan: Plan, shapes: Mapping[str, tuple[int, ...]] | None, *blocks: NDArray[Any]) -> Rows:
    starts = range(0, len(blocks[0]), plan.batch_size)
    batches = [[block[start : start + plan.batch_size] for block in blocks] for start in starts]

    def infer(client: Client, model: Model) -> list[dict[str, Any]]:
        feeds = (dict(zip(plan.inputs, batch, strict=True)) for batch in batches)
        return [*client.infer_many(model.name, feeds, outputs=plan.outputs, priority=plan.priority)]

    answers = machine.using(plan.payload, infer)
    return {
        name: np.concatenate(
            [
                _rows(name, answer[name], len(batch[0]), shapes)
                for answer, batch in zip(answers, batches, strict=True)
            ]
        )
        for name in answers[0]
    }


def _rows(
    name: str, value: Any, count: int, shapes: Mapping[str, tuple[int, ...]] | None
) -> NDArray[Any]:
    """A sequence with an item for each row, such as a classifier's maps, holds objects."""
    array = np.fromiter(value, object) if isinstance(value, list) else np.asarray(value)
    wanted = (count, *(array.shape[1:] if shapes is None else shapes[name]))
    if array.shape != wanted:
        raise InvalidArgument(
            f"output {name!r} is {format_shape(array.shape)} for {count} rows, but an array of "
            f"results needs {format_shape(wanted)}; leave it out with outputs=, or use map_files"
        )
    return array
