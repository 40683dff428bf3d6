"""Figures beside their targets, and the command line of a benchmark that yields them."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from inferd.units import format_size
from machine import Machine

Outcome = Literal["met", "missed", "unresolved"]

STYLES = {"met": "bold green", "missed": "bold red", "unresolved": "bold yellow"}


@dataclass(frozen=True)
class Figure:
    label: str
    value: float | None
    """In seconds, in bytes, or a plain number. None if it could not be measured."""
    shown: str
    target: str = ""
    outcome: Outcome | None = None
    """None for a figure that has no target."""
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class Section:
    title: str
    figures: list[Figure]


def met_if(condition: bool) -> Outcome:
    return "met" if condition else "missed"


def bounded(label: str, size: int, limit: int) -> Figure:
    """A number of bytes that must not pass a limit."""
    target = f"at most {format_size(limit)}"
    return Figure(label, size, format_size(size), target, met_if(size <= limit))


def at_least(label: str, ratio: float, target: float) -> Figure:
    return Figure(label, ratio, f"{ratio:.2f}x", f"at least {target}x", met_if(ratio >= target))


def at_most(label: str, ratio: float, target: float) -> Figure:
    return Figure(label, ratio, f"{ratio:.2f}x", f"at most {target}x", met_if(ratio <= target))


def score(description: str, measure: Callable[[bool], Iterable[Section]], **peers: str) -> int:
    """Print what `measure(quick)` finds, and return the exit status."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="only show that the benchmark runs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    arguments = parser.parse_args()
    sections, machine = list(measure(arguments.quick)), Machine.current(**peers)

    console = Console(highlight=False, markup=False, width=None if sys.stdout.isatty() else 100)
    console.print(tabulate(sections))
    console.print(str(machine), style="dim", soft_wrap=True)
    if arguments.json:
        report = {"machine": machine, "quick": arguments.quick, "sections": sections}
        arguments.json.write_text(json.dumps(report, default=asdict, indent=2) + "\n")
    if arguments.quick:
        console.print("A quick run measures too little to judge any target by.")
        return 0
    outcomes = {figure.outcome for section in sections for figure in section.figures}
    return 0 if outcomes <= {"met", None} else 1


def announce(step: str) -> None:
    print(f"Measuring {step}", file=sys.stderr)


def tabulate(sections: list[Section]) -> Table:
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.add_column("measured", justify="right", no_wrap=True)
    table.add_column("target", no_wrap=True)
    table.add_column("", no_wrap=True)
    for section in sections:
        table.add_row(Text(section.title, style="bold"))
        for figure in section.figures:
            outcome = Text(figure.outcome, STYLES[figure.outcome]) if figure.outcome else ""
            table.add_row(f"  {figure.label}", figure.shown, figure.target, outcome)
        table.add_section()
    return table
