"""The tracer's interface. A capture is a sink, and the config file can add more."""

from msgspec import Struct

from inferd_daemon.ipc.records import (
    CounterEvent,
    ModelEvent,
    ModelInfo,
    ProfileEvent,
    Record,
    RequestEvent,
)

__all__ = [
    "CounterEvent",
    "Interest",
    "ModelEvent",
    "ModelInfo",
    "ProfileEvent",
    "Record",
    "RequestEvent",
    "Sink",
]


class Interest(Struct, frozen=True):
    """What a sink wants to know about one request."""

    operators: bool = False
    """Profile the run, which slows it."""
    inputs: bool = False
    slower_than_ns: int = 0
    """Report it only if it takes at least so long."""


class Sink:
    """Receives what happens in an engine.

    Its methods run on the threads that serve calls, so they should be quick. `record` is called by
    one thread at a time, and `sample` by any. A sink that raises is switched off, and no request
    fails for it.
    """

    def sample(self, model: str) -> Interest | None:
        """Called before each request outside a session. None leaves that request alone."""
        return Interest()

    def sample_session(self, model: str) -> Interest | None:
        """Called before the first request of a session that it sees, for all of them."""
        return self.sample(model)

    def record(self, record: Record) -> None:
        """Called for a request once its answer is on its way."""

    def close(self) -> None:
        """Called once, last."""
