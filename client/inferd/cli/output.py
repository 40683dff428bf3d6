"""Printing results and notes. Nothing here imports rich, so that simple commands start fast."""

import os
import sys
from collections.abc import Mapping
from datetime import UTC, datetime

import msgspec
import typer

from inferd.units import format_duration


def printable(text: str) -> str:
    """Spell out control characters: a name from a model must not be able to drive the terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def line(text: str = "") -> None:
    """Print part of a result."""
    typer.echo(printable(text))


def heading(text: str) -> None:
    typer.echo(_styled(printable(text), bold=True))


def note(text: str) -> None:
    """Print something that is not the result, on standard error."""
    typer.echo("\n".join(map(printable, text.split("\n"))), err=True)


def json(value: object) -> None:
    typer.echo(msgspec.json.format(msgspec.json.encode(value)))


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
            typer.echo(f"{_styled(margin, dim=True)}  {printable(text)}")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def since(moment: datetime) -> str:
    """The time that has passed since a moment."""
    seconds = max((datetime.now(UTC) - moment).total_seconds(), 0)
    return f"{seconds:.0f} s" if seconds < 120 else format_duration(seconds)


def local_time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def _styled(text: str, *, bold: bool | None = None, dim: bool | None = None) -> str:
    plain = (
        not sys.stdout.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    )
    return text if plain else typer.style(text, bold=bold, dim=dim)
