"""`infer-ctl job submit`: one job, or a job for each file in a folder.

Submitting a folder again does only the work that is left.
"""

import hashlib
import os
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from msgspec import Struct
from msgspec.structs import replace

from inferd.cli import flags, output
from inferd.cli.input_flags import InputSources, input_sources
from inferd.cli.output import showing_progress
from inferd.cli.values import check_destination, print_outputs
from inferd.client.blocking import Client, connect
from inferd.client.job import Job
from inferd.errors import (
    Error,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
)
from inferd.inputs.files import files_in
from inferd.inputs.saving import check_format, write_outputs
from inferd.types import Model, Priority, Progress

app = typer.Typer(add_completion=False, rich_markup_mode=None)

_NOTE_SECONDS = 10
_FAILURES_SHOWN = 10
_WORDS = {
    "submitted": "submitted",
    "resumed": "submitted earlier",
    "kept": "saved earlier",
}


class FolderOptions(Struct, frozen=True, kw_only=True):
    folder: Path
    shared: InputSources
    """The inputs that are the same for every file."""
    outputs: list[str] | None
    priority: Priority
    group: str | None
    wait: bool
    destination: Path | None
    format: str
    force: bool


class Entry(Struct):
    file: str
    state: Literal["submitted", "resumed", "succeeded", "saved", "kept", "failed"]
    """`resumed` has a job from an earlier run, and `kept` has its output from one."""
    job: str = ""
    error: str = ""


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
        options = FolderOptions(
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
        return _submit_folder(name, version, options, address, as_json)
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
    name: str, version: int | None, options: FolderOptions, address: str | None, as_json: bool
) -> None:
    with connect(address) as client:
        model = client.model(name, version=version)
        if options.destination:
            check_format(f".{options.format}", model.outputs, options.outputs)
        work = FolderRun(client, model, options)
        if work.ignored:
            output.note(f"Leaving out {output.count(work.ignored, 'file')} of other kinds")
        try:
            with showing_progress() as progress:
                work.run(progress if sys.stderr.isatty() else _log_progress())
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


class FolderRun:
    def __init__(self, client: Client, model: Model, options: FolderOptions) -> None:
        self._client, self._model, self._options = client, model, options
        place = _readable(f"{socket.gethostname()}:{options.folder.resolve()}")
        self.group = options.group or place[-256:]
        self.entries: list[Entry] = []
        self.files, self.ignored = _list(options)
        self._pending: list[tuple[Path, Entry, Job]] = []

    def run(self, progress: Callable[[Progress], None]) -> None:
        known = {job.key: job for job in self._client.jobs(group=self.group, limit=None)}
        for number, file in enumerate(self.files):
            progress(Progress("submitting", number, len(self.files), "files"))
            self.entries.append(entry := Entry(_readable(file), "submitted"))
            try:
                self._submit_or_resume(file, entry, known, progress)
            except (InvalidArgument, NotFound) as error:
                entry.state, entry.error = "failed", str(error)
        if self._options.wait:
            self._collect(progress)

    def _submit_or_resume(
        self, file: Path, entry: Entry, known: dict[str, Job], progress: Callable[[Progress], None]
    ) -> None:
        if self._has_output(file):
            entry.state = "kept"
            return
        if (job := known.get(key := self._key(file))) and not job.error:
            entry.state = "resumed"
        else:
            if job:  # It failed or was cancelled, and gets another chance.
                self._client.remove_jobs(job.id)
            feed = replace(self._options.shared, file_of_all=self._options.folder / file)
            job = self._submit(feed.read(self._model), key, progress)
        entry.job = job.id
        self._pending.append((file, entry, job))

    def _submit(self, feed: dict[str, Any], key: str, progress: Callable[[Progress], None]) -> Job:
        """If the store is full, the jobs whose outputs are saved make room."""
        model, options = self._model, self._options
        while True:
            try:
                return self._client.submit(
                    model.name,
                    feed,
                    outputs=options.outputs,
                    version=model.version,
                    priority=options.priority,
                    key=key,
                    group=self.group,
                )
            except ResourceExhausted as refusal:
                size = sum(getattr(value, "nbytes", 0) for value in feed.values())
                if "max_request_size" in str(refusal) or size > self._client.status().jobs.max_size:
                    raise InvalidArgument(str(refusal)) from None  # The fault of this file alone.
                if not (options.destination and self._pending):
                    raise
                self._collect(progress)

    def _collect(self, progress: Callable[[Progress], None]) -> None:
        """Collect the oldest jobs first, since none starts while older results fill the store."""
        pending, self._pending = sorted(self._pending, key=lambda each: each[2].create_time), []
        for number, (file, entry, job) in enumerate(pending):
            progress(Progress("running", number, len(pending), "jobs"))
            if not self._options.destination:
                entry.error = job.wait().error
                entry.state = "failed" if entry.error else "succeeded"
                continue
            try:
                outputs = job.result()
            except Error:
                entry.state, entry.error = "failed", job.wait().error
                if not entry.error:
                    raise
            else:
                self._save(file, entry, job, outputs)
                self._client.remove_jobs(job.id)

    def _save(self, file: Path, entry: Entry, job: Job, outputs: dict[str, Any]) -> None:
        if (self._options.folder / file).exists() and self._key(file) != job.key:
            entry.state, entry.error = "failed", "it changed while its job ran"
            return
        (path := self._output(file)).parent.mkdir(parents=True, exist_ok=True)
        write_outputs(outputs, path)
        with path.open("rb") as written:
            os.fsync(written)  # It is about to be the only copy.
        entry.state = "saved"

    def _has_output(self, file: Path) -> bool:
        options = self._options
        if not options.destination or options.force or not (path := self._output(file)).exists():
            return False
        if path.stat().st_mtime < (options.folder / file).stat().st_mtime:
            raise InvalidArgument(f"{path} is older than its input; add --force to replace it")
        return True

    def _output(self, file: Path) -> Path:
        assert self._options.destination
        return self._options.destination / file.with_suffix(f".{self._options.format}")

    def _key(self, file: Path) -> str:
        """Make a job's key from everything that affects its outputs."""
        model, options = self._model, self._options
        read = [(options.folder / file).stat(), *map(Path.stat, options.shared.files.values())]
        stamps = [(each.st_size, each.st_mtime_ns) for each in read]
        identity = self.group, file, stamps, options.shared, options.outputs
        text = ascii((identity, model.name, model.version, model.digest))
        return f"{ascii(file.name)[1:-1][:200]} {hashlib.sha256(text.encode()).hexdigest()[:24]}"


def _readable(path: Path | str) -> str:
    """A file's name may be any bytes, but JSON and the API take only UTF-8."""
    return str(path).encode(errors="backslashreplace").decode()


def _list(options: FolderOptions) -> tuple[list[Path], int]:
    """The input files, relative to the folder, and how many other files there are."""
    folder, destination = (
        options.folder.resolve(),
        options.destination and options.destination.resolve(),
    )
    if destination and destination.exists() and not destination.is_dir():
        raise InvalidArgument(f"{options.destination} is a file; for a folder, -o names a folder")
    if destination and folder.is_relative_to(destination):
        raise InvalidArgument("the folder of inputs lies in that of the outputs; choose another -o")
    found, others = files_in(folder, but=destination)
    files = [path.relative_to(folder) for path in found]
    stems: dict[Path, Path] = {}
    for file in files if destination else ():
        if (twin := stems.setdefault(file.with_suffix(""), file)) != file:
            raise InvalidArgument(f"{twin} and {file} would have the same output file; rename one")
    return files, others


def _log_progress() -> Callable[[Progress], None]:
    """Make a progress callback that prints a line every few seconds, for a log."""
    due = time.monotonic() + _NOTE_SECONDS

    def note(event: Progress) -> None:
        nonlocal due
        if time.monotonic() > due:
            due = time.monotonic() + _NOTE_SECONDS
            output.note(f"{event.stage}: {event.done:,} of {event.total:,} {event.unit}")

    return note
