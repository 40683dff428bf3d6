"""Printing tables, fitted to a terminal or at full width in a pipe."""

import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segments
from rich.table import Table
from rich.text import Text

from inferd.names import printable

Cell: TypeAlias = str | Text
"""A string is shown as it is, and never read as markup."""

MODEL_STATE_STYLES = {"warm": "green", "loading": "yellow", "cold": "blue"}

_UNLIMITED = 1_000_000
_NARROWEST_FOLD = 20
_WIDEST_TEXT = 100
_WIDEST_COLUMN = 200
"""A longer cell lengthens only its own line, or one long name would be paid for in every row."""


def table(columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Print rows under headings.

    A heading that starts with `>` aligns its column to the right. One that starts with `~` marks
    a column of long text, which folds if the terminal is too narrow.
    """
    cells = [[printable(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    headings = [column.lstrip(">~") for column in columns]
    lengths = [[cell_len(str(c)) for c in column] for column in zip(headings, *cells, strict=True)]
    widest, gaps = list(map(max, lengths)), 2 * (len(columns) - 1)
    least = [
        min(width, _NARROWEST_FOLD) if column.startswith("~") else width
        for column, width in zip(columns, widest, strict=True)
    ]
    # In less than its least width, rich would cut figures short. Long lines are better than that.
    width = max(room(), sum(least) + gaps)
    lines: Iterable[str]
    if sum(widest) + gaps > width:
        lines = _folded(columns, cells, width)
    else:
        widths = [max((n for n in each if n <= _WIDEST_COLUMN), default=0) for each in lengths]
        lines = _aligned(columns, cells, widths)
    print("\n".join(line.rstrip() for line in lines), flush=True)


def room() -> int:
    """The number of columns that a line may take."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else _UNLIMITED


def wrapped(text: str, margin: int) -> list[str]:
    """Wrap text for a terminal. In a pipe it stays on one line, so that it can be searched."""
    width = max(min(room(), _WIDEST_TEXT) - margin, 20) if sys.stdout.isatty() else room()
    return textwrap.wrap(printable(text), width, break_on_hyphens=False)


def _aligned(columns: Sequence[str], cells: list[list[Cell]], widths: list[int]) -> Iterator[str]:
    """Give a line for each row. Rich's table gives the same lines, but far more slowly."""
    console = Console(force_terminal=True) if sys.stdout.isatty() else None
    headings: list[Cell] = [Text(column.lstrip(">~"), style="dim") for column in columns]
    for row in [headings, *cells]:
        parts: list[Cell] = []
        for column, cell, width in zip(columns, row, widths, strict=True):
            padding = " " * (width - cell_len(str(cell)))
            parts += (padding, cell, "  ") if column.startswith(">") else (cell, padding + "  ")
        if console:
            with console.capture() as drawn:
                console.print(Segments(Text.assemble(*parts).render(console)), crop=False)
            yield drawn.get()
        else:
            yield "".join(map(str, parts))


def _folded(columns: Sequence[str], cells: list[list[Cell]], width: int) -> list[str]:
    grid = Table(box=None, pad_edge=False, header_style="dim")
    for column in columns:
        grid.add_column(
            column.lstrip(">~"),
            justify="right" if column.startswith(">") else "left",
            no_wrap=not column.startswith("~"),
            overflow="fold",
        )
    for row in cells:
        grid.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    console = Console(force_terminal=sys.stdout.isatty(), width=width)
    with console.capture() as drawn:
        console.print(grid)
    return drawn.get().splitlines()
