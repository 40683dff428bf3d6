"""What an engine reports to a trace's sinks, and keeps in a spool.

Times are nanoseconds on the machine's monotonic clock, which all processes share. A spool can
outlive an upgrade, so a new field needs a default.
"""

import re
from typing import TypeAlias

from msgspec import Struct

from inferd.analysis.trace.format import Padding
from inferd.types import Tuning

TRACEPARENT = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})(?P<id>[0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-(?P<flags>[0-9a-f]{2})"
)
"""A W3C trace context. One that does not match is ignored, as that standard asks."""


class _Record(Struct, frozen=True, kw_only=True, tag=True, omit_defaults=True):
    pass


class Profile(Struct, frozen=True):
    """A file of onnxruntime's profiler, unparsed. Its times count from `origin_ns`."""

    origin_ns: int
    data: bytes


class Batch(Struct, frozen=True):
    """Calls that were answered by one run."""

    id: str
    size: int
    thread: int
    """The thread that made the run."""


class GpuWork(Struct, frozen=True, array_like=True, gc=False):
    """One kernel or copy, as CUPTI timed it on the GPU."""

    name: int
    """An index into its activity's `names`."""
    stream: int
    start_ns: int
    end_ns: int
    launch: tuple[int, int, int] | None
    """The thread, start and end of the call that launched it, if CUPTI recorded that."""
    size: int | None = None
    """The bytes of a copy. It is None for a kernel."""


class GpuActivity(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a CUDA GPU did for one run, or why that is not known."""

    run_ns: tuple[int, int] | None = None
    """The run itself, without its wait for the device and the reading of CUPTI's records."""
    names: list[str] = []
    work: list[GpuWork] = []
    lost: int = 0
    """The records that CUPTI dropped, or left without times."""
    problem: str = ""


class ModelInfo(_Record, frozen=True, kw_only=True):
    """Comes once, before anything else about a version."""

    model: str
    version: int
    digest: str
    provider: str
    graph: bytes
    """An `inferd.analysis.graph.Graph`, as gzipped JSON."""
    tuning: Tuning | None = None


class RequestEvent(_Record, frozen=True, kw_only=True):
    """One call, from its arrival in the engine to its answer."""

    model: str
    version: int
    request_id: str
    caller: str
    """The calling process as `NAME (PID)`; for a call through the daemon, its token or its host."""
    thread: int
    arrival_ns: int
    queue_ns: tuple[int, int] | None
    """When its wait in the queue began and ended. None, like `run_ns`, if it failed before."""
    run_ns: tuple[int, int] | None
    answer_ns: int
    inputs: str
    outputs: str
    error: str = ""
    profile: Profile | None = None
    """With the `session` profiler, its data comes in the `ProfileEvent` of the same origin."""
    usual_ns: int = 0
    """For a profiled run: how long the model's last unprofiled runs took on as much input."""
    feed: bytes = b""
    """The inputs themselves, for `inferd.wire.codec.unpack`, if the sink asked for them."""
    batch: Batch | None = None
    """Its batch, if any. Of a batch's requests, only the first that a sink gets has the profile."""
    session_id: str = ""
    step: int = 0
    """Its number among the calls of its session, from 1."""
    gpu: GpuActivity | None = None
    """Only captures get it. Like the profile, it comes with one request of a batch."""
    padding: Padding | None = None
    traceparent: str = ""
    behind: str = ""
    """If it had to wait, the model whose run ended to give it its slot."""


class ModelEvent(_Record, frozen=True, kw_only=True):
    """Something that happened to a model: `compile`, `load`, `unload` or `swap`."""

    kind: str
    model: str
    version: int
    start_ns: int
    end_ns: int
    detail: str = ""
    profile: Profile | None = None


class ProfileEvent(_Record, frozen=True, kw_only=True):
    """The operators of several earlier runs of one model."""

    model: str
    version: int
    profile: Profile


class CounterEvent(_Record, frozen=True, kw_only=True):
    """Readings by name, such as `engine memory`."""

    time_ns: int
    values: dict[str, float]


Record: TypeAlias = ModelInfo | RequestEvent | ModelEvent | ProfileEvent | CounterEvent
