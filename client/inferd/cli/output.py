"""Printing results and notes. It takes neither typer nor rich, so that `status` starts fast."""

import os
import sys
from collections.abc import Mapping
from datetime import UTC, datetime

import msgspec

from inferd.units import format_duration

_BOLD, _DIM = "1", "2"


def printable(text: str) -> str:
    """Spell out control characters: a name from a model must not be able to drive the terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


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
    """Print labels with a line or more beside each. Empty ones are left out."""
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


def _styled(text: str, style: str) -> str:
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    return f"\x1b[{style}m{text}\x1b[0m"
