"""Tables: fitted to a terminal, and whole and plain in a pipe."""

import sys
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from rich.console import Console
from rich.table import Table
from rich.text import Text

from inferd.cli.output import printable

Cell: TypeAlias = str | Text
"""A string is shown as it is, and never read as markup."""

_UNLIMITED = 1_000_000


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
    for row in rows:
        grid.add_row(*(Text(printable(cell)) if isinstance(cell, str) else cell for cell in row))
    terminal = sys.stdout.isatty()
    console = Console(force_terminal=terminal, width=None if terminal else _UNLIMITED)
    with console.capture() as drawn:
        console.print(grid)
    print("\n".join(line.rstrip() for line in drawn.get().splitlines()), flush=True)
