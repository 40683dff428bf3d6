"""Printing tables, fitted to a terminal or at full width in a pipe."""

import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from rich.console import Console
from rich.table import Table
from rich.text import Text

from inferd.names import printable

Cell: TypeAlias = str | Text
"""A string is shown as it is, and never read as markup."""

MODEL_STATE_STYLES = {"warm": "green", "loading": "yellow", "cold": "blue"}

_UNLIMITED = 1_000_000
_NARROWEST_FOLD = 20


def table(columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Print rows under headings.

    A heading that starts with `>` aligns its column to the right. One that starts with `~` marks
    a column of long text, which folds if the terminal is too narrow.
    """
    grid = Table(box=None, pad_edge=False, header_style="dim")
    for column in columns:
        grid.add_column(
            column.lstrip(">~"),
            justify="right" if column.startswith(">") else "left",
            no_wrap=not column.startswith("~"),
            overflow="fold",
        )
    cells = [[_text(cell) for cell in row] for row in rows]
    for row in cells:
        grid.add_row(*row)
    # In less than its least width, rich would cut figures short. Long lines are better than that.
    width = max(room(), _least_width(columns, cells))
    console = Console(force_terminal=sys.stdout.isatty(), width=width)
    with console.capture() as drawn:
        console.print(grid)
    print("\n".join(line.rstrip() for line in drawn.get().splitlines()), flush=True)


def room() -> int:
    """The number of columns that a line may take."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else _UNLIMITED


def _text(cell: Cell) -> Text:
    return Text(printable(cell)) if isinstance(cell, str) else cell


def _least_width(columns: Sequence[str], cells: list[list[Text]]) -> int:
    total = 0
    for index, heading in enumerate(columns):
        widest = max([len(heading.lstrip(">~")), *(row[index].cell_len for row in cells)])
        total += min(widest, _NARROWEST_FOLD) if heading.startswith("~") else widest
    return total + 2 * (len(columns) - 1)
