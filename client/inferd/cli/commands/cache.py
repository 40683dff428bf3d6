"""`infer-ctl cache`: the compiled models on the daemon's disk."""

from typing import Annotated

import typer

from inferd.cli import flags, output
from inferd.cli.tables import Cell, table
from inferd.client.blocking import connect
from inferd.errors import FailedPrecondition
from inferd.types import CacheEntry
from inferd.units import format_size

app = flags.group(
    "cache",
    "Inspect and trim the cache of compiled models.",
    flags.examples("infer-ctl cache list", "infer-ctl cache prune --max-size 2GB"),
)


@app.command("list", epilog=flags.examples("infer-ctl cache list"))
def list_(address: flags.Address = None, as_json: flags.Json = False) -> None:
    """List the entries, most recently used first."""
    with connect(address) as client:
        entries = client.cache_entries()
    if as_json:
        output.json(entries)
    elif entries:
        table(["KEY", ">SIZE", "PROVIDER", "RUNTIME", "LAST USE", "~SOURCE"], map(_row, entries))
        output.line(_total(entries))
    else:
        output.note("The cache is empty.")


@app.command(epilog=flags.examples("infer-ctl cache verify"))
def verify(address: flags.Address = None, as_json: flags.Json = False) -> None:
    """Checksum every entry. It deletes the damaged ones, and fails if there were any."""
    with connect(address) as client:
        entries = client.verify_cache()
    damaged = [entry for entry in entries if entry.problem]
    if as_json:
        output.json(entries)
    elif damaged:
        table(["KEY", "~PROBLEM", "~SOURCE"], ([e.key[:12], e.problem, e.source] for e in damaged))
    else:
        output.line(f"No damage in {_total(entries)}")
    if damaged:
        raise FailedPrecondition(
            f"deleted {len(damaged)} of {len(entries)} as damaged; each is rebuilt when needed"
        )


@app.command(epilog=flags.examples("infer-ctl cache prune", "infer-ctl cache prune --max-size 0"))
def prune(
    max_size: Annotated[
        int | None,
        typer.Option(
            metavar="SIZE",
            parser=flags.size,
            help="Delete the least recently used until the rest fit, needed or not.",
        ),
    ] = None,
    address: flags.Address = None,
    as_json: flags.Json = False,
) -> None:
    """Delete the entries that no model can use."""
    with connect(address) as client:
        entries = client.prune_cache(max_size)
    output.result(entries, f"Deleted {_total(entries)}", as_json)


def _row(entry: CacheEntry) -> list[Cell]:
    return [
        entry.key[:12],
        format_size(entry.size),
        entry.provider or "-",
        entry.runtime_version or "-",
        f"{output.since(entry.last_use_time)} ago",
        entry.source or f"damaged: {entry.problem}",
    ]


def _total(entries: list[CacheEntry]) -> str:
    noun = "entry" if len(entries) == 1 else "entries"
    return f"{len(entries):,} {noun}, {format_size(sum(entry.size for entry in entries))}"
