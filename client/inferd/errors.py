"""The one error hierarchy, shared by the lane, gRPC, the library and the command."""

from typing import ClassVar

_MAX_MESSAGE = 1800
_BY_REASON: dict[str, type["Error"]] = {}


class Error(Exception):
    """Any failure of inferd. The message says what was wrong and, where it can, what to do."""

    code: ClassVar[str] = "UNKNOWN"
    """The name of the gRPC status code."""
    reason: ClassVar[str] = "ERROR"
    """The name of the class on the wire."""

    def __init__(self, message: str = "") -> None:
        # gRPC carries a message in a header, twice and escaped, and allows a header 8 KB.
        data = message.encode(errors="backslashreplace")
        if len(data) > _MAX_MESSAGE:
            data = data[: _MAX_MESSAGE * 2 // 3] + b" ... " + data[-_MAX_MESSAGE // 4 :]
        super().__init__(data.decode(errors="ignore"))

    def __init_subclass__(cls) -> None:
        first, rest = cls.__name__[0], cls.__name__[1:]
        cls.reason = (first + "".join(f"_{c}" if c.isupper() else c for c in rest)).upper()
        _BY_REASON.setdefault(cls.reason, cls)


class InvalidArgument(Error):
    """A name, a value, an option or a file is wrong."""

    code = "INVALID_ARGUMENT"


class LoadFailed(InvalidArgument):
    """The model could not be read, compiled or loaded."""


class RunFailed(InvalidArgument):
    """The inputs were of the declared types and shapes, but an operator refused them."""


class NotFound(Error):
    """There is no such model, version, job, trace or file."""

    code = "NOT_FOUND"


class Unauthenticated(Error):
    """The daemon wants a token or a certificate, and was shown none that it knows."""

    code = "UNAUTHENTICATED"


class PermissionDenied(Error):
    """The call is for administrators, and the caller may only run models."""

    code = "PERMISSION_DENIED"


class FailedPrecondition(Error):
    """The call makes no sense in the present state, such as a second `start_trace`."""

    code = "FAILED_PRECONDITION"


class ResourceExhausted(Error):
    """A limit was reached. The message names the limit and its setting."""

    code = "RESOURCE_EXHAUSTED"


class Overloaded(ResourceExhausted):
    """Too many calls are waiting. The same call may succeed a little later."""


class EngineCrashed(Error):
    """The request killed the engine, and did so again when it ran alone."""

    code = "ABORTED"


class StateLost(Error):
    """A session has ended without being closed, and its tensors are gone. Begin a new one."""

    code = "DATA_LOSS"


class Unavailable(Error):
    """The daemon, or the model hub, cannot be reached."""

    code = "UNAVAILABLE"


class DeadlineExceeded(Error):
    """The timeout passed before the answer came."""

    code = "DEADLINE_EXCEEDED"


class Cancelled(Error):
    """The call was given up before it ended."""

    code = "CANCELLED"


class Internal(Error):
    """A fault in inferd or its machine. The daemon's log has more."""

    code = "INTERNAL"


def from_reason(reason: str, message: str) -> Error:
    """Rebuild an error that crossed a process boundary."""
    return _BY_REASON.get(reason, Error)(message)


def timed_out() -> DeadlineExceeded:
    return DeadlineExceeded("the timeout passed before the daemon answered")


def state_lost(why: str = "its engine has stopped") -> StateLost:
    return StateLost(f"the session's state is lost, because {why}; begin again in a new session")
