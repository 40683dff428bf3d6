"""Joining calls along their first dimension, and splitting the outputs. Nothing is padded."""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from inferd_daemon.runtime.calls import Call


def batch_key(call: Call) -> tuple[object, int]:
    """Return the key that calls must share to be batched, or None, and the number of rows."""
    runner, arrays = call.runner, call.feed.values()
    if not runner.policy.batches or call.request.capture or call.session or not _are_rows(arrays):
        return None, 0
    if call.feed.keys() != runner.signature.required:  # An input with a default has no rows.
        return None, 0
    rows = {len(array) for array in arrays}
    if len(rows) != 1 or 0 in rows:
        return None, 0
    shapes = tuple([array.shape[1:] for array in arrays])
    return ((shapes, call.names), rows.pop()) if runner.shapes.allow(shapes) else (None, 0)


def join(calls: list[Call]) -> dict[str, Any]:
    rows, empty = sum(call.rows for call in calls), calls[0].runner.empty
    return {
        name: np.concatenate(
            [call.feed[name] for call in calls], out=empty((rows, *first.shape[1:]), first.dtype)
        )
        for name, first in calls[0].feed.items()
    }


def split(calls: list[Call], outputs: list[Any]) -> None:
    """Give each call its rows, unless an output does not have one for each row that went in."""
    edges = [0, *accumulate(call.rows for call in calls)]
    if _are_rows(outputs) and all(len(output) == edges[-1] for output in outputs):
        for call, (start, end) in zip(calls, pairwise(edges), strict=True):
            call.results = [output[start:end] for output in outputs]


def _are_rows(values: Any) -> bool:
    return all(type(value) is np.ndarray and value.ndim for value in values)
