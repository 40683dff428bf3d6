"""What `trace stop` does alike for one daemon and for a fleet."""

from collections.abc import Iterator
from contextlib import contextmanager

from inferd.client import Client
from inferd.errors import Error, Internal
from inferd.types import Capture


def stop(client: Client) -> Capture:
    if (capture := client.stop_trace()).state == "failed":
        raise Internal(f"trace {capture.id} stopped, but was not stored: {capture.problem}")
    return capture


@contextmanager
def saving(id: str) -> Iterator[None]:
    """A trace that could not be saved is not lost, and the error says so."""
    try:
        yield
    except Error as error:
        retry = f"infer-ctl trace pull {id} -o FILE"
        raise type(error)(f"{error}; the trace is stored, so try `{retry}`") from error
