"""Finding the cells in delimited text: its separator, its header and its rows of data.

A row is skipped only if it cannot be data. One that could be is kept, or else it is an error.
"""

import csv
import re

from msgspec import Struct

from inferd.errors import InvalidArgument
from inferd.inputs.declared import is_number

SUBSCRIPT = re.compile(r"\[(\d+)\]$")

_DELIMITERS = "\t;|,"
_SAMPLE = 1 << 16
_TITLE_ROWS = 10
_LINE = re.compile(r"[^\r\n]*(?:\r?\r?\n|\r)|[^\r\n]+")  # Python on Windows may write \r\r\n.
_QUOTED = re.compile(r'"[^"]*"')
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[ \t]*(?=[\r\n])')
_INDEX_NAME = re.compile(r"|#|index|unnamed: 0(\.\d+)?", re.IGNORECASE)
# `# text` or `#some words`. A spreadsheet's error, such as #REF!, is neither in any language.
_COMMENT = re.compile(r'\s*"?(?:#\s*$|#+ |#+[A-Z]?[a-z]+:? [A-Za-z])')
_SPREADSHEET_ERROR = re.compile(r"#\S+[!?]|#[^a-z ]+(?: .*)?|Err:\d+")
_BAD_NUMBER = re.compile(r"\W*\d[^\[]{0,24}|n/?a|null|none|[-?]", re.IGNORECASE)
_TOTAL = re.compile(r"(?:grand )?total[es]?|sum(?:me)?|gesamt|итого|合[计計]", re.IGNORECASE)


class Row(Struct, frozen=True):
    line: int
    cells: list[str]
    is_comment: bool = False


class Table(Struct, frozen=True):
    """Rows of equal length, and the columns of them that hold data."""

    delimiter: str
    rows: list[Row]
    columns: list[int]
    header: list[str] | None


def read_table(text: str, *, numeric: bool, names: frozenset[str]) -> Table:
    """Split the text. Unless it is all `numeric`, it needs a header with one of `names`."""
    if hint := _EXCEL_HINT.match(text):
        delimiter, text = hint[1], text[hint.end() :]
    else:
        delimiter = _numeric_delimiter(text) if numeric else _text_delimiter(text, names)
    every_row = _rows(text, delimiter, numeric)
    heading, rows = (_split_numeric if numeric else _split_text)(every_row, names)
    if not rows:
        raise InvalidArgument(f"it has no rows of {'numbers' if numeric else 'values'}")
    width = _width(rows)
    header = None if heading is None else _header(heading, rows, width)
    columns = _data_columns(header, rows, width, names)
    if width == 1:
        top = heading if heading and _named(heading.cells, names) else rows[0]
        _refuse_blank_lines(
            text, [row for row in every_row if top.line < row.line <= rows[-1].line]
        )
    _refuse_total(rows)
    return Table(delimiter, rows, columns, header)


def column_name(heading: str) -> str:
    """The input that a heading names: `x` for `X` and for `x[2]`."""
    return SUBSCRIPT.sub("", heading.strip()).casefold()


def _named(cells: list[str], names: frozenset[str]) -> int:
    """How many inputs the cells name."""
    return len(names.intersection(map(column_name, cells)))


def _numeric_delimiter(text: str) -> str:
    """The first that half of the lines have. Titles, which have punctuation too, do not count."""
    lines = [line.strip() for line in _QUOTED.sub("q", text[:_SAMPLE]).splitlines()]
    lines = [line for line in lines if line and not _COMMENT.match(line)]
    lines = [line for line in lines if line[-1].isdecimal()] or lines
    common = (each for each in _DELIMITERS if 2 * sum(each in line for line in lines) >= len(lines))
    return next(common, " ")


def _text_delimiter(text: str, names: frozenset[str]) -> str:
    """The one that splits a line into the most headings, or else a comma."""
    lines = [line for line in text[:_SAMPLE].replace('"', "").splitlines() if line.strip()]

    def headings(delimiter: str) -> tuple[int, int]:
        rows = (line.split(delimiter) for line in lines[:_TITLE_ROWS])
        headers = (row for row in rows if _named(row, names) or all(map(SUBSCRIPT.search, row)))
        return max(((_named(row, names), len(row)) for row in headers), default=(0, 0))

    return max(",\t;|", key=headings)


def _rows(text: str, delimiter: str, numeric: bool) -> list[Row]:
    """The rows that are not blank, each with the line that it starts on."""
    lines = _LINE.findall(text)
    if numeric:  # A quote in a comment opens no cell.
        lines = [line.replace('"', "") if _is_bare_comment(line) else line for line in lines]
    if delimiter == " ":
        lines = [line.strip() for line in lines]
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, start = [], 0
    try:
        for cells in reader:
            if numeric:
                cells = [cell.strip() for cell in cells]
            # Unlike a blank line, "" is an empty string, or a missing number in a lone column.
            if any(cells) or ('"' in lines[start] and (len(cells) == 1 or not numeric)):
                rows.append(Row(start + 1, cells, bool(_COMMENT.match(lines[start]))))
            start = reader.line_num
    except csv.Error as error:
        raise InvalidArgument(
            f"line {start + 1} is not CSV ({error}): put a cell that has quotes in quotes, "
            "and double those inside it"
        ) from error
    return rows


def _is_bare_comment(line: str) -> bool:
    return line.startswith("#") and _COMMENT.match(line) is not None


def _split_numeric(rows: list[Row], names: frozenset[str]) -> tuple[Row | None, list[Row]]:
    """The header above the numbers, if there is one, and the rows of numbers."""
    start = next((i for i, row in enumerate(rows) if _is_data(row, names)), len(rows))
    words = [row for row in rows[:start] if not row.is_comment]
    data = [row for row in rows[start:] if not row.is_comment]
    if not data:
        return None, []
    width = len(data[0].cells)
    if not words:
        if len(data) > 1 and _numbers_the_columns(data):
            return data[0], data[1:]
        # numpy.savetxt writes its header as a comment.
        comments = (Row(row.line, _without_hash(row.cells)) for row in reversed(rows[:start]))
        headers = (row for row in comments if len(row.cells) == width and _named(row.cells, names))
        return next(headers, None), data
    heading = words[-1]
    if not _named(heading.cells, names):
        _refuse_two_headers(words, names)
    if width == 1:  # Spaces in its name are not separators.
        return Row(heading.line, [" ".join(heading.cells)]), data
    if width > 2 and _reach(heading) == 1:  # A title.
        return None, data
    if not any(is_number(row.cells[0]) for row in data):  # Among labels, "# 1" is one too.
        below = (row for row in rows if row.line > heading.line)
        data = [row for row in below if not row.is_comment or len(row.cells) == width]
    return heading, data


def _is_data(row: Row, names: frozenset[str]) -> bool:
    """A row with a mistyped or missing number is data too, and gets its error later."""
    if row.is_comment:
        return False
    alike = len(set(row.cells)) == 1 and (len(row.cells) > 1 or not row.cells[0])
    values = (
        is_number(cell) or _BAD_NUMBER.fullmatch(cell) or _SPREADSHEET_ERROR.fullmatch(cell)
        for cell in row.cells
    )
    return any(values) or (alike and not _named(row.cells, names))


def _without_hash(cells: list[str]) -> list[str]:
    return [cell for cell in (cells[0].lstrip("# "), *cells[1:]) if cell]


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


def _split_text(rows: list[Row], names: frozenset[str]) -> tuple[Row | None, list[Row]]:
    """The header and the rows below it. Among words, only an input's name marks a header."""
    if not rows:
        return None, []
    at = 0
    if not all(map(SUBSCRIPT.search, rows[0].cells)):
        counts = [_named(row.cells, names) for row in rows[:_TITLE_ROWS]]
        if not any(counts):
            raise InvalidArgument(
                f"line {rows[0].line} ({rows[0].cells[0]!r:.40}) names no input, so it may be a "
                "header or data: head each column with the name of its input, or put a string "
                "on each line of a .txt file"
            )
        at = counts.index(max(counts))
        if counts[at] == 1:
            above = [row for row in rows[:at] if not row.is_comment]
            _refuse_two_headers([*above, rows[at]], names)
    if again := next((row for row in rows[at + 1 :] if row.cells == rows[at].cells), None):
        raise InvalidArgument(
            f"line {again.line} repeats the header: delete it, or if it is data, "
            "add [0] to a name in the header"
        )
    return rows[at], rows[at + 1 :]


def _refuse_two_headers(rows: list[Row], names: frozenset[str]) -> None:
    """Above the last row may stand only titles, which are narrower or have a blank line below."""
    *titles, last = rows
    for row in titles:
        if _named(row.cells, names) or (row.line + 1 == last.line and _reach(row) >= _reach(last)):
            raise InvalidArgument(
                f"line {row.line} or line {last.line} ({last.cells[0]!r:.40}) may be the header: "
                "delete the other, or correct it if it is data"
            )


def _reach(row: Row) -> int:
    """The number of cells up to the last that is not empty."""
    return max((number for number, cell in enumerate(row.cells, 1) if cell), default=0)


def _refuse_blank_lines(text: str, rows: list[Row]) -> None:
    """In a lone column, a spreadsheet saves an empty cell as a blank line."""
    lines = _LINE.findall(text)
    for row in rows:
        if not lines[row.line - 2].strip():
            raise InvalidArgument(
                f"line {row.line - 1} is blank, and may be a missing value: "
                'delete it, or fill it in (an empty string is "")'
            )


def _refuse_total(rows: list[Row]) -> None:
    cells = [cell.strip(" :") for cell in rows[-1].cells]
    if len(rows) > 2 and any(map(_TOTAL.fullmatch, cells)) and any(map(is_number, cells)):
        raise InvalidArgument(
            f"line {rows[-1].line} looks like totals: delete it, or use .json if it is data"
        )


def _width(rows: list[Row]) -> int:
    """The number of cells in each row, not counting empty ones that only some rows end with."""
    width = min(len(row.cells) for row in rows)
    if any(any(row.cells[width:]) for row in rows):
        first = rows[0]
        other = next(row for row in rows if len(row.cells) != len(first.cells))
        raise InvalidArgument(
            f"line {other.line} has {len(other.cells)} values, "
            f"but line {first.line} has {len(first.cells)} (text with a separator needs quotes)"
        )
    return width


def _header(heading: Row, rows: list[Row], width: int) -> list[str]:
    header = [cell.strip() for cell in heading.cells]
    numbered = (row.cells[0] == str(number) for number, row in enumerate(rows, 1))
    if 1 < len(header) == width - 1 and all(numbered):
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
    filled = {column for column in range(width) if any(row.cells[column] for row in rows)}
    if header is None:
        return list(range(min(filled), max(filled) + 1)) if filled else [0]
    columns = [column for column in range(width) if header[column] or column in filled] or [0]
    while len(columns) > 1 and _INDEX_NAME.fullmatch(heading := header[columns[0]]):
        if column_name(heading) in names:
            break
        index = columns.pop(0)
        if not _named(header, names) and any(_is_fraction(row.cells[index]) for row in rows):
            raise InvalidArgument(
                f"column {index + 1} is headed like an index, but holds fractions: "
                "delete it, or give it a name if it is data"
            )
    return columns


def _is_fraction(cell: str) -> bool:
    return re.fullmatch(r"[-+]?\d*[.,]0*[1-9]\d*", cell) is not None
