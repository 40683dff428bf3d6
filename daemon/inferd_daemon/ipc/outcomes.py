"""The result of work that a child did for the daemon."""

from collections.abc import Callable
from typing import Any

import structlog
from msgspec import Struct, msgpack

from inferd import errors

log = structlog.get_logger()


class Outcome(Struct, tag=True):
    id: int
    result: bytes = b""
    error: tuple[str, str] | None = None

    def unwrap(self, kind: Any) -> Any:
        """The result, as a `kind`; or the child's error, raised again."""
        if self.error:
            raise errors.from_reason(*self.error)
        return msgpack.decode(self.result, type=kind)


def attempt(work: Callable[[], object], id: int = 0) -> Outcome:
    try:
        return Outcome(id, msgpack.encode(work()))
    except Exception as exception:
        error = explain(exception)
        return Outcome(id, error=(error.reason, str(error)))


def explain(exception: Exception) -> errors.Error:
    """The error to give a caller. An expected failure passes quietly, and a bug is logged."""
    if isinstance(exception, errors.Error):
        return exception
    if isinstance(exception, MemoryError):
        return errors.ResourceExhausted("the daemon's machine is out of memory")
    if isinstance(exception, OSError) and "space" in (exception.strerror or ""):
        return errors.ResourceExhausted(f"the daemon's disk is full: {exception.strerror}")
    log.error("unexpected error", exc_info=exception)
    return errors.Internal(f"{type(exception).__name__}: {exception}")
