"""Connecting for a command that can fall back on a private daemon."""

from collections.abc import Iterator
from contextlib import contextmanager

from inferd.client.blocking import Client, connect
from inferd.client.embedding import embedded
from inferd.errors import Unavailable
from inferd.transport import addresses


@contextmanager
def running_or_private(address: str | None) -> Iterator[Client]:
    """The running daemon, or a private one if there is none and none was named."""
    try:
        opened = connect(address)
    except Unavailable:
        if addresses.named(address):
            raise
        with embedded() as client:
            yield client
    else:
        with opened as client:
            yield client
