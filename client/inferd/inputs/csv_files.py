"""Tensors from the cells of a table, and tables from tensors."""

import csv
import io
import math
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.errors import InvalidArgument
from inferd.inputs.declared import fits, is_number, is_tensor, shaped, to_vector
from inferd.inputs.dimensions import SEQUENCE_NAME
from inferd.inputs.numpy_files import widened
from inferd.inputs.tables import SUBSCRIPT, Table, column_name, read_table
from inferd.types import Shape, ValueSpec, format_shape

_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?")
_CONTROL = re.compile(r"[\x00-\x08\x1a]")


def parse(text: str, specs: Sequence[ValueSpec]) -> Table:
    numeric = all(spec.dtype != "string" for spec in specs)
    names = frozenset(spec.name.casefold() for spec in specs)
    return read_table(text, numeric=numeric, names=names)


def named_columns(table: Table, spec: ValueSpec) -> list[int]:
    """The columns headed `x`, or `x[0]`, `x[1]` and so on. Case counts only where it has to."""
    header = table.header or [""] * len(table.rows[0].cells)
    loose = [c for c in table.columns if column_name(header[c]) == spec.name.casefold()]
    columns = [c for c in loose if header[c].startswith(spec.name)] or loose
    exact = [c for c in table.columns if header[c] == spec.name]
    if exact:
        return exact
    columns.sort(key=lambda c: _subscript(header[c]))
    for left, right in pairwise(header[c] for c in columns):
        if SUBSCRIPT.search(right) and _subscript(right) != _subscript(left) + 1:
            raise InvalidArgument(f"{right!r} follows {left!r}, so a column is missing or repeated")
    return columns


def _subscript(heading: str) -> int:
    match = SUBSCRIPT.search(heading)
    return int(match[1]) if match else 0


def own_columns(table: Table, spec: ValueSpec) -> list[int]:
    """The columns for an input that has the file to itself."""
    named = named_columns(table, spec)
    # Under `x,y,z`, an input called `x` that is three wide takes all three.
    wide = spec.shape is not None and spec.shape[1:] == (len(table.columns),)
    return named if named and not (wide and len(named) == 1) else table.columns


def to_tensor(table: Table, columns: list[int], spec: ValueSpec) -> NDArray[Any]:
    if not is_tensor(spec):
        raise InvalidArgument("a table holds only tensors, so use .json or .pb")

    def place(index: int) -> str:
        row, column = divmod(index, len(columns))
        return f"line {table.rows[row].line}, column {columns[column] + 1}"

    cells = [row.cells[column] for row in table.rows for column in columns]
    if spec.dtype != "string":
        cells = _with_decimal_points(cells, table, place)
    matrix = to_vector(cells, spec.dtype, place).reshape(len(table.rows), len(columns))
    subscripted = table.header is not None and SUBSCRIPT.search(table.header[columns[0]])
    if subscripted and fits(matrix.shape, spec.shape):  # Under `x[0]`, a column is not a vector.
        return matrix
    return _arranged(matrix, spec.shape)


def _with_decimal_points(cells: list[str], table: Table, place: Callable[[int], str]) -> list[str]:
    """Replace decimal commas. Refuse a comma, or a point among them, that may mark thousands."""
    commas = [
        cell
        for row in table.rows
        for cell in row.cells
        if "," in cell and is_number(re.sub("[.,]", "", cell))
    ]
    if not commas:
        return cells
    grouped = table.delimiter != ";" and all(map(_THOUSANDS.fullmatch, commas))
    mark = "," if grouped else "."
    for index, cell in enumerate(cells):
        if mark in cell:
            raise InvalidArgument(
                f"{place(index)}: the {mark!r} in {cell!r:.40} may mark decimals or thousands, "
                "so write all numbers like 1234.5"
            )
    return [cell.replace(",", ".") for cell in cells]


def lines_to_tensor(text: str, spec: ValueSpec) -> NDArray[Any]:
    """Plain text, in which each line that is not blank is one string, commas and all."""
    lines = {n: line for n, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()}
    if not lines:
        raise InvalidArgument("it has no lines of text")
    vector = to_vector(list(lines.values()), "string", lambda i: f"line {list(lines)[i]}")
    for number, line in lines.items():
        if control := _CONTROL.search(line):
            raise InvalidArgument(
                f"line {number} has the control character {control[0]!r}: "
                "save the file as UTF-8, or use .json if it is meant"
            )
    first = min(lines)
    if spec.name.casefold() in map(column_name, re.split(r"\t|[,;](?! )", lines[first])):
        raise InvalidArgument(
            f"line {first} names the input, so it may be a header or data: "
            "name the file .csv or .tsv if it is a header, or use .json"
        )
    return _arranged(vector.reshape(-1, 1), spec.shape)


def _arranged(matrix: NDArray[Any], declared: Shape | None) -> NDArray[Any]:
    """A table always has two dimensions, whatever the tensor that was saved in it had."""
    rows, columns = matrix.shape
    if declared is None:
        return matrix.ravel() if 1 in matrix.shape else matrix
    if columns == 1 < rows and fits((rows, 1), declared) and fits((1, rows), declared):
        if not re.search(SEQUENCE_NAME, str(declared[1]).lower()):
            raise InvalidArgument(
                f"one column may be [{rows},1] or [1,{rows}], so write one row or use .json"
            )
        return matrix.T
    item = tuple(size for size in declared[1:] if isinstance(size, int))
    if math.prod(item) == columns and fits((rows, *item), declared):
        return matrix.reshape(rows, *item)  # Each row is an item, flattened.
    if fits(matrix.shape, declared):
        return matrix
    try:
        return shaped(matrix.ravel() if 1 in matrix.shape else matrix, declared)
    except InvalidArgument:
        raise InvalidArgument(f"its rows and columns are {format_shape(matrix.shape)}") from None


def dumps(arrays: Mapping[str, NDArray[Any]]) -> str:
    """A header, then a row for each item of the batch."""
    header: list[str] = []
    blocks: list[NDArray[Any]] = []
    for name, array in arrays.items():
        if array.ndim > 2 and sum(size != 1 for size in array.shape[1:]) <= 1:
            array = array.reshape(len(array), -1) if array.size else array
        if array.ndim > 2 or not array.size:
            raise InvalidArgument(
                f"a table cannot show the {format_shape(array.shape)} of {name!r}"
            )
        block = array.reshape(len(array) if array.ndim else 1, -1)
        if blocks and len(block) != len(blocks[0]):
            raise InvalidArgument(f"{name!r} and {header[0]!r} have different numbers of rows")
        # A subscript marks a heading that could be taken for a value.
        like_a_value = not name.isidentifier() or is_number(name)
        lone_text = len(arrays) == 1 and array.dtype == object
        bare = array.ndim < 2 and not like_a_value and not lone_text
        header += [name] if bare else [f"{name}[{i}]" for i in range(block.shape[1])]
        blocks.append(block)
    text = io.StringIO()
    # Quotes keep the spaces at the ends of strings, and tell an empty string from a blank line.
    has_text = any(block.dtype == object for block in blocks)
    writer = csv.writer(
        text, lineterminator="\n", quoting=csv.QUOTE_ALL if has_text else csv.QUOTE_MINIMAL
    )
    writer.writerow(header)
    writer.writerows(np.hstack([_spelled(block) for block in blocks]).tolist())
    return text.getvalue()


def _spelled(array: NDArray[Any]) -> NDArray[Any]:
    return array if array.dtype == object else widened(array).astype(str).astype(object)
