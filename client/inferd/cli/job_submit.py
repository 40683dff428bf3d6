"""`infer-ctl job submit`."""

import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

import typer
from msgspec.structs import replace

from inferd.cli import flags, output
from inferd.cli.input_flags import InputSources, input_sources
from inferd.cli.job_folders import FolderRun, Order
from inferd.cli.outputs import check_destination, print_outputs
from inferd.cli.progress import showing_progress
from inferd.client import connect
from inferd.errors import Error, NotFound
from inferd.inputs.saving import check_format
from inferd.types import Priority, Progress

app = typer.Typer(add_completion=False, rich_markup_mode=None)

_NOTE_SECONDS = 10
_FAILURES_SHOWN = 10
_WORDS = {
    "submitted": "submitted",
    "resumed": "submitted earlier",
    "kept": "saved earlier",
}


@app.command(
    epilog=flags.examples(
        "infer-ctl job submit minilm --inputs sentence.npz --key order-1042",
        "infer-ctl job submit minilm sentences/ -o embeddings/",
    )
)
@flags.bundles(inputs=input_sources)
def submit(
    name: flags.ModelName,
    source: Annotated[
        Path | None,
        typer.Argument(
            metavar="PATH", help="A folder with a file for each job, or the file of one."
        ),
    ] = None,
    *,
    inputs: InputSources,
    wanted: flags.Outputs = None,
    version: flags.Version = None,
    priority: Annotated[
        Priority, typer.Option(help="Its turn among the calls, which are normal unless they say.")
    ] = "low",
    key: Annotated[
        str | None,
        typer.Option("--key", metavar="KEY", help="A second submit with it finds the same job."),
    ] = None,
    group: Annotated[
        str | None, typer.Option(metavar="LABEL", help="A label to list the jobs by.")
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the outcome.")] = False,
    destination: Annotated[
        Path | None,
        typer.Option("-o", metavar="PATH", help="Wait, and save to this file, or to this folder."),
    ] = None,
    format_: Annotated[
        Literal["npz", "npy", "json", "csv", "pb"] | None,
        typer.Option(
            "--format", help="The format of the files in a folder of outputs; by default npz."
        ),
    ] = None,
    timeout: flags.Timeout = None,
    force: flags.Force = False,
    address: flags.Address = None,
    as_json: flags.Json = False,
) -> None:
    """Hand the daemon a call, or a folder of them, to run when it can."""
    if source and inputs.file_of_all:
        raise typer.BadParameter("give a folder or --inputs, and not both")
    if (path := source or inputs.file_of_all) and _is_a_folder_of_jobs(path):
        if key:
            raise typer.BadParameter("each file in a folder gets a key of its own; leave out --key")
        if timeout is not None:
            raise typer.BadParameter(
                "--timeout is for one job; use `job wait --group` for a folder"
            )
        order = Order(
            folder=path,
            shared=replace(inputs, file_of_all=None),
            outputs=wanted or None,
            priority=priority,
            group=group,
            wait=wait or bool(destination),
            destination=destination,
            format=format_ or "npz",
            force=force,
        )
        return _submit_folder(name, version, order, address, as_json)
    if format_:
        raise typer.BadParameter("--format is for a folder; a file's suffix gives its format")
    check_destination(destination, force)
    with connect(address) as client:
        feed = replace(inputs, file_of_all=path).read(model := client.model(name, version=version))
        if destination:
            check_format(destination.suffix, model.outputs, wanted)
        job = client.submit(
            name, feed, outputs=wanted, version=version, priority=priority, key=key, group=group
        )
        if not (wait or destination):
            return output.result(job, job.id, as_json)
        output.note(f"Submitted job {job.id}")
        return print_outputs(job.result(timeout), destination, as_json)


def _is_a_folder_of_jobs(path: Path) -> bool:
    """A folder of ONNX test data holds the inputs of one call."""
    if not path.exists():
        raise NotFound(f"there is no file or folder {path}")
    return path.is_dir() and not (path / "input_0.pb").exists()


def _submit_folder(
    name: str, version: int | None, order: Order, address: str | None, as_json: bool
) -> None:
    with connect(address) as client:
        model = client.model(name, version=version)
        if order.destination:
            check_format(f".{order.format}", model.outputs, order.outputs)
        work = FolderRun(client, model, order)
        if work.ignored:
            output.note(f"Leaving out {output.count(work.ignored, 'file')} of other kinds")
        try:
            with showing_progress() as progress:
                work.run(progress if sys.stderr.isatty() else _now_and_then())
        except (Error, KeyboardInterrupt):
            output.note("Stopped; the same command goes on from here")
            raise
    counts = Counter(_WORDS.get(entry.state, entry.state) for entry in work.entries)
    summary = ", ".join(f"{count:,} {words}" for words, count in counts.items())
    result = {"group": work.group, "files": work.entries}
    output.result(result, f"{output.count(len(work.files), 'file')}: {summary}", as_json)
    if failed := [entry for entry in work.entries if entry.error]:
        for entry in failed[:_FAILURES_SHOWN]:
            output.note(
                entry.error if entry.file in entry.error else f"{entry.file}: {entry.error}"
            )
        raise Error(f"{output.count(len(failed), 'file')} failed; the same command tries again")


def _now_and_then() -> Callable[[Progress], None]:
    """For a log."""
    due = time.monotonic() + _NOTE_SECONDS

    def note(event: Progress) -> None:
        nonlocal due
        if time.monotonic() > due:
            due = time.monotonic() + _NOTE_SECONDS
            output.note(f"{event.stage}: {event.done:,} of {event.total:,} {event.unit}")

    return note
