"""A trace, read from its file."""

import os
from functools import cached_property
from pathlib import Path
from typing import Self

import msgspec

from inferd.analysis.format import FORMAT_VERSION, Event, Header, TraceFile
from inferd.analysis.report import Report, build_report
from inferd.errors import InvalidArgument, NotFound
from inferd.files import saving


class _Version(msgspec.Struct):
    format_version: int


class _Versioned(msgspec.Struct):
    metadata: _Version


class Trace:
    """What a capture recorded. The JSON is parsed when something first needs it."""

    def __init__(self, data: bytes, path: Path | None = None) -> None:
        self._data = data
        self.path = path
        """The file that it was read from or last saved to, if any."""

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        try:
            return cls(Path(path).read_bytes(), Path(path))
        except FileNotFoundError:
            raise NotFound(f"there is no trace file at {path}") from None
        except OSError as error:
            raise InvalidArgument(f"cannot read {path}: {error.strerror}") from error

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file, which https://ui.perfetto.dev opens."""
        with saving(Path(path)) as partial:
            partial.write_bytes(self._data)
        self.path = Path(path)

    @property
    def header(self) -> Header:
        return self._file.header

    @property
    def events(self) -> list[Event]:
        return self._file.events

    def report(self) -> Report:
        """Where the time went."""
        return build_report(self._file)

    @cached_property
    def _file(self) -> TraceFile:
        name = self.path or "the trace"
        try:
            version = msgspec.json.decode(self._data, type=_Versioned).metadata.format_version
            if version > FORMAT_VERSION:
                raise InvalidArgument(
                    f"{name} has format {version}, and this inferd reads up to {FORMAT_VERSION}; "
                    "upgrade inferd"
                )
            return msgspec.json.decode(self._data, type=TraceFile)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise InvalidArgument(f"{name} is not a trace that inferd wrote: {error}") from None
