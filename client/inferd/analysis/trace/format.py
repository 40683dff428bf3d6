"""The trace file: Trace Event JSON, as the daemon writes it and `inferd.Trace` reads it.

Times are whole microseconds since the capture started, on the machine's monotonic clock.
"""

from datetime import datetime
from typing import Any

from msgspec import Struct, field

from inferd.analysis.graph.structure import Graph
from inferd.types import Tuning

FORMAT_VERSION = 1


class Padding(Struct, frozen=True, gc=False):
    """The positions of a request that a mask rules out, as shares of all that were run."""

    mask: str
    """The input."""
    masked: float
    trimmable: float
    """Those that `trim_padding` would leave out, if the model is not loaded with it."""


class Args(Struct, omit_defaults=True, gc=False):
    """What an event is about. Each category sets the fields that apply to it."""

    name: str = ""
    """The name of a process or a track, in a metadata event."""
    model: str = ""
    version: int = 0
    request_id: str = ""
    batch_id: str = ""
    """Shared by the requests of one run. Its operators have the id of the first to arrive."""
    batch_size: int = 0
    session_id: str = ""
    step: int = 0
    """A request's number among those of its session, from 1."""
    node: str = ""
    op_type: str = ""
    provider: str = ""
    inputs: str = ""
    """An operator's, as `float32[1,16] int64[2]`; a request's, as `x=float32[1,16]`."""
    outputs: str = ""
    caller: str = ""
    """The calling process as `NAME (PID)`, or else the caller's token or host."""
    trace_id: str = ""
    """Of the distributed trace that a request came from."""
    behind: str = ""
    """For a wait in the queue, the model whose run ended it."""
    host: str = ""
    """In a fleet's trace, the address of the daemon that answered a request."""
    error: str = ""
    detail: str = ""
    feed: bytes = b""
    """A request's inputs, for `inferd.wire.codec.unpack`, if the capture kept them."""
    padding: Padding | None = None
    profiled: bool = False
    """Whether a run's operators were timed, which made it slower."""
    usual_us: int = 0
    """How long the model's recent runs on as much input took when they were not profiled."""
    writing_us: int = 0
    """The end of a profiled run that onnxruntime spent writing the profile."""
    peak_bytes: int = 0
    """The most memory that a run's allocator had handed out, weights in it included."""
    gpu_problem: str = ""
    """Why a run on CUDA lacks some or all of its kernel times."""
    stream: int | None = None
    """CUPTI's number for the stream of a kernel or a copy."""
    gpu_ns: int = 0
    """The time of a kernel or a copy, which is often too short for whole microseconds."""
    size: int = 0
    """The bytes of a copy."""
    value: float | None = None
    """A counter's reading."""


class Event(Struct, omit_defaults=True, gc=False):
    """A span (`ph` is X), an instant (i), a counter (C) or a name for a track (M).

    A `request` holds a `queue` span and a `run`, which holds each `op`; an operator such as Loop
    holds those of its body. A `batch` spans a run that answered several requests. Things that
    happen to a model are of category `model`. Each `kernel` and `memcpy` is on the track of its
    stream, and names the request and the node that launched it.
    """

    ph: str
    name: str
    pid: int
    tid: int
    cat: str = ""
    ts: int | None = None
    dur: int | None = None
    args: Args = field(default_factory=Args)


class TracedModel(Struct, frozen=True):
    name: str
    version: int
    digest: str
    provider: str
    graph: Graph
    """The optimised graph, whose nodes the operator events name."""
    device: str = "cpu"
    tuning: Tuning | None = None


class Host(Struct, frozen=True):
    """One daemon's part in a fleet's trace."""

    address: str
    name: str = ""
    device: str = ""
    problem: str = ""
    """Why its part is missing or incomplete."""
    versions: dict[str, str] = {}
    """Its own `NAME:VERSION` for each that has another number in this trace."""


class Header(Struct, frozen=True, kw_only=True):
    format_version: int
    id: str
    start_time: datetime
    host: str
    runs: int
    dropped_runs: int
    complete: bool
    problem: str = ""
    sample: int = 1
    """One request in so many was recorded; with `slower_than`, was profiled."""
    slower_than: float | None = None
    """Only requests that took so many seconds were kept."""
    profiler: str
    versions: dict[str, str]
    device: dict[str, Any]
    """The facts of the CPU."""
    models: tuple[TracedModel, ...]
    accelerators: dict[str, dict[str, Any]] = {}
    """The facts of each other device that had an engine, by its name."""
    hosts: tuple[Host, ...] = ()
    """In a fleet's trace. The facts above are then those of the first that answered."""


class TraceFile(Struct):
    events: list[Event] = field(name="traceEvents")
    header: Header = field(name="metadata")
