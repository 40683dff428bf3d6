"""The messages of a lane, in MessagePack.

A frame is an array of its fields, so a field added at the end with a default needs no new protocol
version.
"""

from typing import Annotated, Final, Literal, TypeAlias

from msgspec import Meta, Struct

PROTOCOL_VERSION = 1

PRIORITIES: Final = ("high", "normal", "low")
HIGH, NORMAL, LOW = range(len(PRIORITIES))

MAX_FRAME = 1 << 16
"""The most bytes that go through the socket at once."""
BARE = 0xC1
"""The first byte of a prepared call's frame, which no MessagePack has. See `prepared`."""
MAX_TEXTS = 2048
"""In one call to embed or rerank."""
MAX_PLANS = 16
"""On one lane."""

Count: TypeAlias = Annotated[int, Meta(ge=0)]


class _Frame(Struct, array_like=True, gc=False):
    pass


class Span(_Frame):
    """A range of bytes in a payload."""

    offset: Count
    size: Count


class Tensor(_Frame, tag=1):
    """A tensor, laid out as in values.proto. A small one holds its own bytes."""

    dtype: int
    shape: tuple[Count, ...]
    data: bytes | Span
    untyped: bool = False


class Sequence(_Frame, tag=2):
    items: list["Value"]


class Map(_Frame, tag=3):
    keys: Tensor
    values: Tensor


class TensorRef(_Frame, tag=4):
    """A tensor that the lane's session keeps. As an input it needs only its id."""

    id: Count
    dtype: int = 0
    shape: tuple[Count, ...] = ()


Value: TypeAlias = Tensor | Sequence | Map | TensorRef | None


class Request(_Frame, tag=10):
    """A call. Its payload is the first `payload_size` bytes of the lane's shared memory."""

    model: str
    inputs: dict[str, Value]
    payload_size: Count = 0
    outputs: list[str] | None = None
    version: Count = 0
    suspect: bool = False
    request_id: str = ""
    capture: str = ""
    """A capture that records no request but this one."""
    priority: Annotated[int, Meta(ge=0, lt=len(PRIORITIES))] = NORMAL
    peer: str = ""
    """The connection of a call that came by gRPC."""
    plan: Annotated[int, Meta(ge=0, lt=MAX_PLANS)] | None = None
    """Offers the call as a plan, under this number."""
    has_deadline: bool = False
    caller: str = ""
    """Who made a call that came through the daemon, as the history and traces name it."""
    held_ns: Count = 0
    """How long the daemon kept it, until an engine was up and had the model's files."""
    traceparent: str = ""
    """The caller's W3C trace context."""


class Reply(_Frame, tag=11):
    """The outputs. Their payload lies after the request's, which thus stays fit to send again."""

    outputs: dict[str, Value]
    payload_offset: Count
    payload_size: Count
    version: int
    trace: bytes = b""
    """The call's own. The daemon adds this and the next, for a call that came by gRPC."""
    lane_device: str = ""
    is_prepared: bool = False
    """Whether the engine has accepted the call as a plan."""


class Failure(_Frame, tag=12):
    reason: str
    message: str


class NotHere(_Frame, tag=13):
    """The engine has no usable artifact by that name. The daemon can make one, or say why not."""


class RunningAlone(_Frame, tag=14):
    """Precedes the answer to a suspect: if the engine dies now, this request is the cause."""


class Welcome(_Frame, tag=15):
    """The engine accepted the ticket and the shared memory."""


class Spilled(_Frame, tag=16):
    """Stands for a frame too long for the socket, which lies in shared memory instead."""

    offset: Count
    size: Count


Action: TypeAlias = Literal["infer", "pin", "upload", "read", "release", "close"]


class Step(_Frame, tag=17):
    """A call in the lane's session, which the first one opens. sessions.proto has the fields."""

    action: Action
    request: Request
    keep: list[str] = []
    release: list[Count] = []
    session_id: str = ""
    carry: dict[str, str] = {}


Answer: TypeAlias = Reply | Failure | NotHere | RunningAlone | Welcome
