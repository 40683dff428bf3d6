"""What a slow command is doing, drawn on standard error if that is a terminal."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from inferd.cli.output import printable
from inferd.types import Progress
from inferd.units import format_size


@contextmanager
def showing_progress() -> Iterator[Callable[[Progress], None]]:
    """Yield a callback for the library. The line that it draws is gone when the block ends."""
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        yield lambda _: None
        return

    from rich import progress
    from rich.console import Console

    display = progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TextColumn("{task.fields[amount]}"),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    stage = ""

    def show(event: Progress) -> None:
        nonlocal stage
        if event.stage != stage:
            stage = event.stage
            for task in display.task_ids:
                display.remove_task(task)
            display.add_task(printable(stage), total=event.total or None, amount="")
            display.start()  # No sooner, since the hub draws its own bar for a download.
        if event.total:
            amount = f"{event.done:,} of {event.total:,} {event.unit}"
            if event.unit == "bytes":
                amount = f"{format_size(event.done)} of {format_size(event.total)}"
            display.update(display.task_ids[0], completed=event.done, amount=amount)

    try:
        yield show
    finally:
        if stage:
            display.stop()
