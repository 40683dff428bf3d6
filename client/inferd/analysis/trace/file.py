"""A trace, read from its file."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec
from msgspec import Raw

from inferd.analysis.trace import tabular
from inferd.analysis.trace.format import FORMAT_VERSION, Event, Header
from inferd.analysis.trace.report import Report
from inferd.errors import InvalidArgument, NotFound
from inferd.files import saving
from inferd.wire import codec

_decode_event = msgspec.json.Decoder(Event).decode

if TYPE_CHECKING:
    import pandas

    from inferd.analysis.trace.diff import Diff


class _Version(msgspec.Struct):
    format_version: int


class _Outline(msgspec.Struct):
    """Each `Raw` is a view of the file's bytes, and not a copy."""

    events: list[Raw] = msgspec.field(name="traceEvents")
    header: Raw = msgspec.field(name="metadata")


class Trace:
    """What a capture recorded. The JSON is parsed when something first needs it."""

    def __init__(self, data: bytes, path: Path | None = None) -> None:
        self._data = data
        self._reports: dict[int | None, Report] = {}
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
        return self._outline[0]

    @cached_property
    def events(self) -> list[Event]:
        """Every event. Each takes about a kilobyte, so prefer `iter_events` for a long trace."""
        return list(self.iter_events())

    def iter_events(self) -> Iterator[Event]:
        with self._reading():
            yield from map(_decode_event, self._outline[1])

    def of_model(self, name: str) -> "Trace":
        """The part of the trace that is about one model."""
        header, raw = self._outline
        pairs = zip(self.iter_events(), raw, strict=True)
        own = [(event.cat, data) for event, data in pairs if event.args.model in ("", name)]
        models = tuple(each for each in header.models if each.name == name)
        runs = sum(cat == "request" for cat, _ in own)
        if not (models or runs):
            known = ", ".join(sorted({each.name for each in header.models})) or "none"
            raise NotFound(f"{self._name} has no model {name!r}; it has {known}")
        narrowed = Raw(
            msgspec.json.encode(msgspec.structs.replace(header, models=models, runs=runs))
        )
        return Trace(msgspec.json.encode(_Outline([data for _, data in own], narrowed)))

    def report(self, depth: int | None = None) -> Report:
        """Where the time went. With `depth`, modules of so many levels take in those below them."""
        from inferd.analysis.trace.reporting import build_report  # Most programs never need it.

        if depth is not None and not (isinstance(depth, int) and depth > 0):
            raise InvalidArgument(f"a depth is a number from 1, not {depth!r}")
        if depth not in self._reports:
            with self._reading():
                self._reports[depth] = build_report(self.header, self.iter_events(), depth)
        return self._reports[depth]

    def to_dataframe(
        self, by: tabular.By = "node", *, depth: int | None = None
    ) -> "pandas.DataFrame":
        """A table of the report, by node, operator, module, step, caller or shape."""
        return tabular.to_dataframe(self.report(depth), by)

    def diff(self, other: "Trace", *, drift: float = 0.05) -> "Diff":
        """What got slower or faster from this trace to the other.

        A change within `drift`, a fraction, is put down to the machine.
        """
        from inferd.analysis.trace.diff import Measured, compare

        before, after = (Measured(each.header, each.iter_events()) for each in (self, other))
        return compare(before, after, drift)

    def to_html(
        self, path: str | os.PathLike[str] | None = None, *, depth: int | None = None
    ) -> str:
        """The report as one page that needs no network, which is also saved if there is a path."""
        from inferd.analysis.page.trace import render

        page = render(self.header, self.report(depth), self.iter_events)
        if path is not None:
            with saving(Path(path)) as partial:
                partial.write_text(page, "utf-8")
        return page

    @cached_property
    def _outline(self) -> tuple[Header, list[Raw]]:
        with self._reading():
            outline = msgspec.json.decode(self._data, type=_Outline)
            version = msgspec.json.decode(outline.header, type=_Version).format_version
            if version > FORMAT_VERSION:
                raise InvalidArgument(
                    f"{self._name} has format {version}, and this inferd reads up to "
                    f"{FORMAT_VERSION}; upgrade inferd"
                )
            return msgspec.json.decode(outline.header, type=Header), outline.events

    @property
    def _name(self) -> str:
        return str(self.path or "the trace")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (msgspec.MsgspecError, UnicodeError, OverflowError, RecursionError) as error:
            raise InvalidArgument(
                f"{self._name} is not a trace that inferd wrote, or is damaged: {error}; "
                "`infer-ctl trace pull ID -o FILE` saves one"
            ) from None


def is_trace_file(path: Path) -> bool:
    try:
        if not path.is_file():  # Looking into a pipe would use it up.
            return False
        with path.open("rb") as file:
            return b'"traceEvents"' in file.read(64)
    except OSError:
        return False


def kept_inputs(
    events: Iterable[Event], model: str | None = None, request_id: str | None = None
) -> dict[str, Any]:
    """The inputs of the request with that id, or else of the slowest request that has them.

    If the trace holds requests to `model`, only those are considered.
    """
    requests = [event for event in events if event.cat == "request"]
    if request_id is not None:
        requests = [event for event in requests if event.args.request_id == request_id]
        if not requests:
            raise NotFound(f"the trace has no request {request_id!r}")
    if not requests:
        raise NotFound("the trace has no calls; none came, or none was slow enough to be kept")
    requests = [event for event in requests if event.args.model == model] or requests
    kept = [event for event in requests if event.args.feed]
    if not kept:
        raise NotFound(
            "the trace does not hold those inputs; record one with `trace start --keep-inputs`"
        )
    return _unpack(max(kept, key=lambda event: event.dur or 0))


def every_kept_input(events: Iterable[Event], model: str) -> list[dict[str, Any]]:
    """The inputs of each request that was answered: to `model`, or to the trace's only model."""
    requests = [event for event in events if event.cat == "request"]
    models = sorted({event.args.model for event in requests})
    if model not in models and len(models) > 1:
        raise NotFound(f"the trace has no calls to {model!r}, but to {', '.join(models)}")
    requests = [event for event in requests if event.args.model == model] or requests
    kept = [event for event in requests if event.args.feed and not event.args.error]
    return [*map(_unpack, kept)] or [kept_inputs(requests)]


def _unpack(request: Event) -> dict[str, Any]:
    try:
        return codec.unpack(request.args.feed)
    except msgspec.DecodeError as error:
        raise InvalidArgument(f"the inputs in the trace are damaged: {error}") from None
