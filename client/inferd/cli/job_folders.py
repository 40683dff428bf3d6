"""A job for each file in a folder. Run again, it does only what is left."""

import hashlib
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from inferd.cli.input_flags import InputSources
from inferd.client import Client
from inferd.errors import (
    Error,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
)
from inferd.inputs.saving import write_outputs
from inferd.job import Job
from inferd.types import Model, Priority, Progress

SUFFIXES = (".npy", ".npz", ".pb", ".json", ".csv", ".tsv", ".txt")


class Order(Struct, frozen=True, kw_only=True):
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


class FolderRun:
    def __init__(self, client: Client, model: Model, order: Order) -> None:
        self._client, self._model, self._order = client, model, order
        place = _readable(f"{socket.gethostname()}:{order.folder.resolve()}")
        self.group = order.group or place[-256:]
        self.entries: list[Entry] = []
        self.files, self.ignored = _list(order)
        self._pending: list[tuple[Path, Entry, Job]] = []

    def run(self, progress: Callable[[Progress], None]) -> None:
        known = {job.key: job for job in self._client.jobs(group=self.group, limit=None)}
        for number, file in enumerate(self.files):
            progress(Progress("submitting", number, len(self.files), "files"))
            self.entries.append(entry := Entry(_readable(file), "submitted"))
            try:
                self._take_up(file, entry, known, progress)
            except (InvalidArgument, NotFound) as error:
                entry.state, entry.error = "failed", str(error)
        if self._order.wait:
            self._collect(progress)

    def _take_up(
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
            feed = replace(self._order.shared, file_of_all=self._order.folder / file)
            job = self._submit(feed.read(self._model), key, progress)
        entry.job = job.id
        self._pending.append((file, entry, job))

    def _submit(self, feed: dict[str, Any], key: str, progress: Callable[[Progress], None]) -> Job:
        """If the store is full, the jobs whose outputs are saved make room."""
        model, order = self._model, self._order
        while True:
            try:
                return self._client.submit(
                    model.name,
                    feed,
                    outputs=order.outputs,
                    version=model.version,
                    priority=order.priority,
                    key=key,
                    group=self.group,
                )
            except ResourceExhausted as refusal:
                size = sum(getattr(value, "nbytes", 0) for value in feed.values())
                if "max_request_size" in str(refusal) or size > self._client.status().jobs.max_size:
                    raise InvalidArgument(str(refusal)) from None  # The fault of this file alone.
                if not (order.destination and self._pending):
                    raise
                self._collect(progress)

    def _collect(self, progress: Callable[[Progress], None]) -> None:
        """Oldest first, since no newer job starts while older results fill the store."""
        pending, self._pending = sorted(self._pending, key=lambda each: each[2].create_time), []
        for number, (file, entry, job) in enumerate(pending):
            progress(Progress("running", number, len(pending), "jobs"))
            if not self._order.destination:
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
        if (self._order.folder / file).exists() and self._key(file) != job.key:
            entry.state, entry.error = "failed", "it changed while its job ran"
            return
        (path := self._output(file)).parent.mkdir(parents=True, exist_ok=True)
        write_outputs(outputs, path)
        with path.open("rb") as written:
            os.fsync(written)  # It is about to be the only copy.
        entry.state = "saved"

    def _has_output(self, file: Path) -> bool:
        order = self._order
        if not order.destination or order.force or not (path := self._output(file)).exists():
            return False
        if path.stat().st_mtime < (order.folder / file).stat().st_mtime:
            raise InvalidArgument(f"{path} is older than its input; add --force to replace it")
        return True

    def _output(self, file: Path) -> Path:
        assert self._order.destination
        return self._order.destination / file.with_suffix(f".{self._order.format}")

    def _key(self, file: Path) -> str:
        """It changes with whatever would change the job's outputs."""
        model, order = self._model, self._order
        read = [(order.folder / file).stat(), *map(Path.stat, order.shared.files.values())]
        stamps = [(each.st_size, each.st_mtime_ns) for each in read]
        identity = self.group, file, stamps, order.shared, order.outputs
        text = ascii((identity, model.name, model.version, model.digest))
        return f"{ascii(file.name)[1:-1][:200]} {hashlib.sha256(text.encode()).hexdigest()[:24]}"


def _readable(path: Path | str) -> str:
    """A file's name may be any bytes, but JSON and the API take only UTF-8."""
    return str(path).encode(errors="backslashreplace").decode()


def _list(order: Order) -> tuple[list[Path], int]:
    """The input files, relative to the folder, and how many other files there are."""
    folder, destination = order.folder.resolve(), order.destination and order.destination.resolve()
    if destination and destination.exists() and not destination.is_dir():
        raise InvalidArgument(f"{order.destination} is a file; for a folder, -o names a folder")
    if destination and folder.is_relative_to(destination):
        raise InvalidArgument("the folder of inputs lies in that of the outputs; choose another -o")
    found = sorted(
        path.relative_to(folder)
        for path in folder.rglob("*")
        if path.is_file() and not (destination and path.is_relative_to(destination))
    )
    visible = [path for path in found if not any(part.startswith(".") for part in path.parts)]
    if not (files := [path for path in visible if path.suffix.lower() in SUFFIXES]):
        raise NotFound(f"{order.folder} has no file that ends in {', '.join(SUFFIXES)}")
    stems: dict[Path, Path] = {}
    for file in files if destination else ():
        if (twin := stems.setdefault(file.with_suffix(""), file)) != file:
            raise InvalidArgument(f"{twin} and {file} would have the same output file; rename one")
    return files, len(visible) - len(files)
