"""Showing and saving the values that a model returns."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from inferd.cli import flags, output
from inferd.cli.tables import table
from inferd.inputs.saving import check_output_path, to_jsonable, write_outputs
from inferd.types import format_shape

_ITEMS = 5
_INNER_ITEMS = 2
_CHARACTERS = 40


def describe(value: Any) -> str:
    """The type and shape, such as `float32[1,16]` or `sequence of 3`."""
    if isinstance(value, np.ndarray):
        return ("string" if value.dtype == object else value.dtype.name) + format_shape(value.shape)
    if value is None:
        return "optional"
    return f"{'map' if isinstance(value, dict) else 'sequence'} of {len(value)}"


def preview(value: Any, limit: int = _ITEMS) -> str:
    """The first few elements."""
    if isinstance(value, np.ndarray):
        first = map(preview, value.flat[:limit].tolist())
        return next(first) if value.ndim == 0 else f"[{_joined(first, value.size, limit)}]"
    if isinstance(value, list):
        items = (preview(item, _INNER_ITEMS) for item in value)
        return f"[{_joined(items, len(value), _INNER_ITEMS)}]"
    if isinstance(value, dict):
        entries = (f"{preview(key)}: {preview(item)}" for key, item in value.items())
        return "{" + _joined(entries, len(value), limit) + "}"
    if isinstance(value, str):
        return repr(value[:_CHARACTERS]) + ("..." if len(value) > _CHARACTERS else "")
    if isinstance(value, float):
        return f"{value:.4g}"
    return "absent" if value is None else str(value)


def _joined(items: Iterable[str], count: int, limit: int) -> str:
    return ", ".join(islice(items, limit)) + (", ..." if count > limit else "")


def check_destination(path: Path | None, force: bool) -> None:
    if path:
        check_output_path(path)
        flags.check_destination(path, force)


def print_outputs(outputs: dict[str, Any], destination: Path | None, as_json: bool) -> None:
    if destination:
        write_outputs(outputs, destination)
        output.note(f"Saved the outputs to {destination}")
    if as_json:
        output.json(as_jsonable(outputs))
    else:
        rows = ([key, describe(value), preview(value)] for key, value in outputs.items())
        table(["~OUTPUT", "TYPE", "~VALUES"], rows)


def as_jsonable(outputs: dict[str, Any]) -> dict[str, Any]:
    return {key: to_jsonable(value) for key, value in outputs.items()}
