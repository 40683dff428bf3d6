"""Describing and stopping a capture, for `status` and `trace` on one daemon or a fleet."""

from collections.abc import Iterator
from contextlib import contextmanager

from inferd.cli import output
from inferd.client.blocking import Client
from inferd.errors import Error, Internal
from inferd.types import Capture, Status


def scope(capture: Capture) -> str:
    return ", ".join(capture.options.models) or "all models"


def runs(capture: Capture) -> str:
    dropped = f" ({capture.dropped_runs:,} dropped)" if capture.dropped_runs else ""
    return output.count(capture.runs, "run") + dropped


def recordings(daemon: Status) -> list[str]:
    return [
        f"{each.id} of {scope(each)}: {runs(each)} in {output.since(each.start_time)}"
        for each in daemon.captures
    ]


def stop(client: Client, id: str | None) -> Capture:
    if (capture := client.stop_trace(id)).state == "failed":
        raise Internal(f"trace {capture.id} stopped, but was not stored: {capture.problem}")
    return capture


@contextmanager
def saving(id: str) -> Iterator[None]:
    """Add to any error in saving a trace that the daemon still has it."""
    try:
        yield
    except Error as error:
        retry = f"infer-ctl trace pull {id} -o FILE"
        raise type(error)(f"{error}; the trace is stored, so try `{retry}`") from error
