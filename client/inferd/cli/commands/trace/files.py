"""Finding the trace that a command names, and saving its page."""

from pathlib import Path
from typing import Annotated

import typer

from inferd.analysis.trace.file import Trace
from inferd.cli import fleet, output
from inferd.client.blocking import connect
from inferd.transport import addresses

Html = Annotated[
    Path | None,
    typer.Option("--html", metavar="FILE", help="Save the report as a self-contained page too."),
]


def open_trace(id_or_file: str, address: str | None) -> Trace:
    """Open a file, or pull a stored trace. An id never has a dot or a slash."""
    if "/" in id_or_file or "." in id_or_file or Path(id_or_file).is_file():
        return Trace.open(id_or_file)
    if several := addresses.fleet(address):
        return fleet.open_trace(several, id_or_file)
    with connect(address) as client:
        return client.pull_trace(id_or_file)


def save_page(trace: Trace, path: Path | None, depth: int | None) -> None:
    if path:
        trace.to_html(path, depth=depth)
        output.note(f"Saved the page to {path}")
