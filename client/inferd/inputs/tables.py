"""Finding the cells in delimited text, however it was saved: its separator, header and index."""

import csv
import io
import re
from collections.abc import Iterator

from msgspec import Struct

from inferd.errors import InvalidArgument
from inferd.inputs.literals import is_number

SUBSCRIPT = re.compile(r"\[(\d+)\]$")

_DELIMITERS = "\t;|,"
_SAMPLE = 1 << 16
_TITLE_ROWS = 10
_QUOTED = re.compile(r'"[^"]*"')
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[ \t]*(?=[\r\n])')
_INDEX_NAME = re.compile(r"|index|unnamed: 0(\.\d+)?", re.IGNORECASE)
_VALUE_LIKE = re.compile(r"[-+(\[$]*[.,]?\d[^\[]{0,24}|n/?a|#n/a|null|none|[-?]", re.IGNORECASE)


class Row(Struct, frozen=True):
    line: int
    cells: list[str]


class Table(Struct, frozen=True):
    """Rows of equal length, and the columns of them that hold data."""

    delimiter: str
    rows: list[Row]
    columns: list[int]
    header: list[str] | None


def read_table(text: str, *, numeric: bool, names: frozenset[str]) -> Table:
    """Split the text. Unless it is all `numeric`, only one of `names` marks a row as the header."""
    skipped = 0
    if hint := _EXCEL_HINT.match(text):
        delimiter, text, skipped = hint[1], text[hint.end() :].lstrip("\r\n"), 1
    else:
        delimiter = _delimiter(text, numeric)
    rows = list(_rows(text, delimiter, skipped, numeric))
    above, rows = _split_numeric(rows) if numeric else _split_text(rows, names)
    if not rows:
        raise InvalidArgument(f"it has no rows of {'numbers' if numeric else 'values'}")
    heading = _heading(above, rows, names) if numeric else next(reversed(above), None)
    width = _width(rows)
    header = None if heading is None else _header(heading, rows, width)
    return Table(delimiter, rows, _data_columns(header, rows, width, names), header)


def column_name(heading: str) -> str:
    """The input that a heading names: `x` for `X` and for `x[2]`."""
    return SUBSCRIPT.sub("", heading.strip()).casefold()


def _delimiter(text: str, numeric: bool) -> str:
    lines = [line.strip() for line in _QUOTED.sub("q", text[:_SAMPLE]).splitlines()]
    lines = [line for line in lines if line and not line.startswith("#")]
    if numeric:  # A title has punctuation of its own.
        lines = [line for line in lines if line[-1].isdecimal()] or lines
    for delimiter in _DELIMITERS:
        found = [delimiter in line for line in lines]
        if any(found) and (2 * sum(found) >= len(found) if numeric else found[0]):
            return delimiter
    return " " if numeric else ","


def _rows(text: str, delimiter: str, skipped: int, numeric: bool) -> Iterator[Row]:
    lines = io.StringIO(text, newline="").readlines()
    source = (line.strip() for line in lines) if delimiter == " " else lines
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=not numeric)
    try:
        for cells in reader:
            if numeric:
                cells = [cell.strip() for cell in cells]
            # Unlike a blank line, "" is an empty string, or a missing number in a lone column.
            quoted = '"' in lines[reader.line_num - 1]
            if any(cells) or (quoted and (len(cells) == 1 or not numeric)):
                yield Row(reader.line_num + skipped, cells)
    except csv.Error as error:
        raise InvalidArgument(f"line {reader.line_num + skipped}: {error}") from error


def _split_numeric(rows: list[Row]) -> tuple[list[Row], list[Row]]:
    """The titles, comments and header above the numbers, and the rows of numbers."""
    start = next((i for i, row in enumerate(rows) if not _is_words(row)), len(rows))
    above, below = rows[:start], [row for row in rows[start:] if not _is_comment(row)]
    if len(below) > 1 and all(map(_is_comment, above)) and _numbers_the_columns(below):
        return below[:1], below[1:]
    return above, below


def _split_text(rows: list[Row], names: frozenset[str]) -> tuple[list[Row], list[Row]]:
    """The rows down to the header, if there is one, and the rest.

    A row is a header if it names an input and is the first, or names several, as data would not.
    """
    for index, row in enumerate(rows[:_TITLE_ROWS]):
        named = len(names.intersection(map(column_name, row.cells)))
        first = index == 0 and (named or all(map(SUBSCRIPT.search, row.cells)))
        if first or named > 1:
            return rows[: index + 1], rows[index + 1 :]
    return [], rows


def _is_comment(row: Row) -> bool:
    return row.cells[0].startswith("#") and not row.cells[0].startswith(("#N/A", "#DIV", "#VAL"))


def _is_words(row: Row) -> bool:
    """A row with a mistyped or missing number is still data, and gets its error later."""
    values = (is_number(cell) or _VALUE_LIKE.fullmatch(cell) for cell in row.cells)
    return _is_comment(row) or (any(row.cells) and not any(values))


def _numbers_the_columns(rows: list[Row]) -> bool:
    """Whether the first row is the `0,1,2` that pandas writes for columns with no names."""
    first, second = rows[0].cells, rows[1].cells
    indexed = len(first) > 1 and not first[0]
    if first[indexed:] != [str(i) for i in range(len(first) - indexed)]:
        return False
    floats = not any(cell.lstrip("-").isdecimal() for row in rows[1:] for cell in row.cells)
    if indexed or (floats and len(first) > 1):
        return True
    if not floats and (len(first) == 1 or second[0] == str(len(first))):  # The count goes on.
        return False
    raise InvalidArgument(
        f"line {rows[0].line} may be data or pandas' numbers for the columns: "
        "delete it, or put a header of names above it"
    )


def _heading(above: list[Row], rows: list[Row], names: frozenset[str]) -> Row | None:
    """The row above the data that names its columns, as a title does not."""
    width = len(rows[0].cells)
    for row in reversed(above):
        cells = row.cells
        if _is_comment(row) and any(column_name(cell.lstrip("#")) in names for cell in cells):
            cells = [cell for cell in (cells[0].lstrip("# "), *cells[1:]) if cell]
            if len(cells) == width:  # numpy.savetxt writes its header as a comment.
                return Row(row.line, cells)
        elif not _is_comment(row) and width == 1:  # Spaces in its name are not separators.
            return Row(row.line, [" ".join(cells)])
        elif not _is_comment(row) and (sum(map(bool, cells)) > 1 or width == 2):
            return row
    return None


def _width(rows: list[Row]) -> int:
    """The number of cells in each row, not counting empty ones that only some rows end with."""
    width = min(len(row.cells) for row in rows)
    if any(any(row.cells[width:]) for row in rows):
        first = rows[0]
        other = next(row for row in rows if len(row.cells) != len(first.cells))
        raise InvalidArgument(
            f"line {other.line} has {len(other.cells)} values, "
            f"but line {first.line} has {len(first.cells)}"
        )
    return width


def _header(heading: Row, rows: list[Row], width: int) -> list[str]:
    header = [cell.strip() for cell in heading.cells]
    if 1 < len(header) == width - 1 and _is_numbered(rows):
        return ["", *header]  # R gives its row names no heading.
    unnamed = (cell for row in rows for cell in row.cells[len(header) :])
    if any(header[width:]) or any(unnamed):
        raise InvalidArgument(
            f"line {heading.line} names {len(header)} columns, "
            f"but line {rows[0].line} has {len(rows[0].cells)} values"
        )
    return header + [""] * (width - len(header))


def _data_columns(
    header: list[str] | None, rows: list[Row], width: int, names: frozenset[str]
) -> list[int]:
    """All but empty margins and an index."""
    columns = [
        column
        for column in range(width)
        if width == 1 or (header and header[column]) or any(row.cells[column] for row in rows)
    ]
    while header and len(columns) > 1 and _INDEX_NAME.fullmatch(header[columns[0]]):
        if column_name(header[columns[0]]) in names:
            break
        columns.pop(0)
    return columns


def _is_numbered(rows: list[Row]) -> bool:
    return all(row.cells[0] == str(number) for number, row in enumerate(rows, 1))
