"""The folder where an engine keeps a capture's records: a ring of files, oldest deleted first.

    NUMBER-RUNS.records   records, each after its length; RUNS is how many runs came before it
    NUMBER.model          one `ModelInfo`, which is never pushed out
    counts                the runs written, and those that could not be

Every record is written as it comes, so a crash loses none.
"""

import os
import struct
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct, msgpack

from inferd.analysis.trace.format import Header
from inferd_daemon.ipc.records import ModelInfo, Record, RequestEvent

_LENGTH = struct.Struct("<Q")
_COUNTS = struct.Struct("<QQ")
_SEGMENTS = 16
_SURCHARGE = 1024
"""Added to a record's size, since even a tiny one becomes several events in the trace."""
SIZE_OF_GPU_WORK = 400
"""The same for each kernel or copy in a record."""

_decode = msgpack.Decoder(Record).decode


class Tally(NamedTuple):
    runs: int
    dropped_runs: int
    size: int


class WriteTrace(Struct, frozen=True):
    """The trace writer's task. It is here so that the daemon need not import the writer."""

    folder: str
    """The folder with each engine's spool, under the name of its device."""
    origin_ns: int
    header: Header
    """Its counts and models are filled in from the spools."""
    path: str


class Written(Struct, frozen=True):
    tally: Tally
    problem: str
    """Why the trace is incomplete, if it is."""


class SpoolWriter:
    """Appends records, from one thread. After a crash, a new one carries on in the folder."""

    def __init__(self, folder: Path, max_size: int) -> None:
        self._folder, self._max_size = folder, max_size
        self.written, self._lost = _read_counts(folder)
        self._counts = os.open(folder / "counts", os.O_WRONLY | os.O_CREAT, 0o600)
        self._save_counts()  # Now, so that there is room for them when the disk is full.
        self._sizes = {path: path.stat().st_size for path in _segments(folder)}
        self._ring = deque(self._sizes)
        self._number = max((int(path.name[:10]) for path in folder.glob("[0-9]*")), default=0)
        self._fd: int | None = None

    def append(self, record: Record) -> None:
        """Write a record. On an OSError, a run is counted as lost and the error is raised."""
        data, is_run = msgpack.encode(record), isinstance(record, RequestEvent)
        try:
            if isinstance(record, ModelInfo):
                self._new_path(".model").write_bytes(data)
            elif len(data) > self._max_size:
                self._lost += is_run
            else:
                self._write(_LENGTH.pack(len(data)) + data, _surcharge(record))
                self.written += is_run
        except OSError:
            self._lost += is_run
            self._end_segment()  # What follows a torn record could not be read.
            raise
        finally:
            if is_run:
                self._save_counts()

    def close(self) -> None:
        self._end_segment()
        os.close(self._counts)

    def _write(self, data: bytes, surcharge: int) -> None:
        size = len(data) + surcharge
        if self._fd is None or self._sizes[self._ring[-1]] + size > self._max_size / _SEGMENTS:
            self._end_segment()
            path = self._new_path(f"-{self.written}.records")
            self._fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
            self._ring.append(path)
            self._sizes[path] = 0
        self._sizes[self._ring[-1]] += size
        while len(self._ring) > 1 and sum(self._sizes.values()) > self._max_size:
            del self._sizes[oldest := self._ring.popleft()]
            oldest.unlink(missing_ok=True)
        while data:
            data = data[os.write(self._fd, data) :]

    def _new_path(self, suffix: str) -> Path:
        self._number += 1
        return self._folder / f"{self._number:010}{suffix}"

    def _end_segment(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _save_counts(self) -> None:
        os.pwrite(self._counts, _COUNTS.pack(self.written, self._lost), 0)


def tally(folder: Path) -> Tally:
    """What a spool holds, without reading its records."""
    segments, size = _segments(folder), 0
    written, lost = _read_counts(folder)
    pushed_out = int(segments[0].stem.partition("-")[2]) if segments else 0
    for path in segments:
        with suppress(FileNotFoundError):
            size += path.stat().st_size
    return Tally(max(written - pushed_out, 0), pushed_out + lost, size)


class SpoolReader:
    """Reads a spool as it was when opened, though its engine goes on writing and deleting."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files = []
        for path in _segments(folder):
            with suppress(FileNotFoundError):
                self._files.append((path, file := path.open("rb"), os.fstat(file.fileno()).st_size))
        before = int(self._files[0][0].stem.partition("-")[2]) if self._files else 0
        self.dropped_runs = before + _read_counts(folder)[1]

    def close(self) -> None:
        for _, file, _ in self._files:
            file.close()

    def models(self) -> Iterator[ModelInfo]:
        for path in sorted(self._folder.glob("*.model")):
            with suppress(msgspec.DecodeError):
                yield msgpack.decode(path.read_bytes(), type=ModelInfo)

    def records(self) -> Iterator[Record]:
        """Oldest first. A segment ends at a record that a crash or a full disk tore."""
        for _, file, size in self._files:
            file.seek(0)
            with suppress(struct.error, msgspec.DecodeError):
                while file.tell() < size:
                    (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
                    yield _decode(file.read(min(length, size)))


def _surcharge(record: Record) -> int:
    gpu = record.gpu if isinstance(record, RequestEvent) else None
    return _SURCHARGE + (len(gpu.work) * SIZE_OF_GPU_WORK if gpu else 0)


def _segments(folder: Path) -> list[Path]:
    try:
        return sorted(folder.glob("*.records"))
    except OSError:
        return []


def _read_counts(folder: Path) -> tuple[int, int]:
    try:
        written, lost = _COUNTS.unpack((folder / "counts").read_bytes())
    except (OSError, struct.error):
        return 0, 0
    return written, lost
