"""Printing results, notes and progress.

It imports neither typer nor rich at first, so that `status` starts quickly.
"""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime

import msgspec

from inferd.names import printable
from inferd.types import Progress
from inferd.units import format_duration, format_size

_BOLD, _DIM = "1", "2"


def line(text: str = "") -> None:
    """Print part of a result."""
    print(printable(text), flush=True)


def heading(text: str) -> None:
    print(_styled(printable(text), _BOLD), flush=True)


def note(text: str) -> None:
    """Print something that is not the result, on standard error."""
    print(*map(printable, text.split("\n")), sep="\n", file=sys.stderr)


def json(value: object) -> None:
    """Print a result as JSON, which is UTF-8 whatever the locale says."""
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")
    sys.stdout.flush()


def result(value: object, summary: str, as_json: bool) -> None:
    """Print a result that one line sums up."""
    if as_json:
        json(value)
    else:
        line(summary)


def fields(values: Mapping[str, str | list[str]]) -> None:
    """Print a column of labels with their values. Labels with empty values are left out."""
    shown = {label: value for label, value in values.items() if value}
    width = max(map(len, shown))
    for label, value in shown.items():
        for index, text in enumerate([value] if isinstance(value, str) else value):
            margin = ("" if index else label).ljust(width)
            print(f"{_styled(margin, _DIM)}  {printable(text)}", flush=True)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def since(moment: datetime) -> str:
    """The time that has passed since a moment."""
    seconds = max((datetime.now(UTC) - moment).total_seconds(), 0)
    return f"{seconds:.0f} s" if seconds < 120 else format_duration(seconds)


def local_time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def has_unicode() -> bool:
    return sys.stdout.encoding.lower().startswith("utf")


def _styled(text: str, style: str) -> str:
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    return f"\x1b[{style}m{text}\x1b[0m"


@contextmanager
def showing_progress() -> Iterator[Callable[[Progress], None]]:
    """Yield a progress callback that draws on standard error, if that is a terminal."""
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
