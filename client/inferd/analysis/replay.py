"""The inputs that a capture kept, to run a request again."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from inferd.analysis.format import Event
from inferd.errors import InvalidArgument, NotFound
from inferd.wire import codec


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
    """Those of the request with that id, or else of the slowest that has them.

    If the trace holds requests to `model`, the others are passed over.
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
    try:
        return codec.unpack(max(kept, key=lambda event: event.dur or 0).args.feed)
    except msgspec.DecodeError as error:
        raise InvalidArgument(f"the inputs in the trace are damaged: {error}") from None
