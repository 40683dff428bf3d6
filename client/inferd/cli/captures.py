"""The words for a capture, which `status` and `trace` share."""

from inferd.cli import output
from inferd.types import Capture


def scope(capture: Capture) -> str:
    return ", ".join(capture.options.models) or "all models"


def runs(capture: Capture) -> str:
    dropped = f" ({capture.dropped_runs:,} dropped)" if capture.dropped_runs else ""
    return output.count(capture.runs, "run") + dropped


def recording(capture: Capture) -> str:
    age = output.since(capture.start_time)
    return f"{capture.id} of {scope(capture)}: {runs(capture)} in {age}"
