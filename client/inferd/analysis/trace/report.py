"""What the report of a trace holds. Times are microseconds, and shares are fractions of one."""

from datetime import datetime
from typing import Any

from msgspec import Struct

from inferd.analysis.trace.timings import Stats


class Timed(Struct, frozen=True, kw_only=True):
    """Self time leaves out the operators inside an operator, so shares add up to one."""

    calls: int
    self_us: float
    share: float
    min_us: float
    p10_us: float
    p50_us: float
    p90_us: float
    p99_us: float
    max_us: float


def timed(stats: Stats, whole_us: float) -> dict[str, Any]:
    """The fields of `Timed`."""
    spread = ("min_us", "p10_us", "p50_us", "p90_us", "p99_us", "max_us")
    return {
        "calls": stats.count,
        "self_us": stats.total_us,
        "share": stats.total_us / (whole_us or 1),
        **{name: getattr(stats, name) for name in spread},
    }


class OperatorTime(Timed, frozen=True):
    """All nodes of one type. The percentiles are of single calls."""

    op_type: str
    gpu_us: float | None = None
    """The time on the GPU of the kernels and copies that they launched; None if not timed."""


class NodeTime(Timed, frozen=True):
    """One node. The percentiles are of single calls, and the costs are those of a mean call."""

    model: str
    version: int
    node: str
    op_type: str
    """For a subgraph that a provider made one node of, such as `fused by QNN`."""
    module: str
    provider: str
    fused: bool
    inputs: str
    """The types and shapes of its most common call."""
    outputs: str
    macs: int
    """Multiply-adds."""
    parameters: int
    bytes_moved: int
    gflops: float | None
    """GFLOP/s of the median call, at two operations a multiply-add; None if it has no figure."""
    gpu_us: float | None = None
    """The time on the GPU of all that it launched; None if its model has no kernel times."""


class ModuleTime(Timed, frozen=True):
    """The nodes that share a name prefix. The percentiles are of their sum in one run."""

    model: str
    version: int
    module: str
    """Empty for the nodes whose names say nothing."""
    nodes: int


class CallerTime(Timed, frozen=True):
    """One caller's requests to a model. Times are latencies, and the share is of all of those."""

    caller: str
    model: str
    queue_us: float
    """The mean wait, and the mean run."""
    run_us: float


class ShapeTime(Timed, frozen=True):
    """As `CallerTime`, for the requests to a model that had the same shapes."""

    inputs: str
    model: str
    queue_us: float
    run_us: float


class StepTime(Timed, frozen=True):
    """The calls that were the same step of their sessions. The share is of the sessions' time."""

    step: int
    model: str
    version: int


class SessionModelTime(Timed, frozen=True):
    """The calls of sessions to one version. The share is of the sessions' time."""

    model: str
    version: int
    first_us: float
    """The median of each session's first call to it, and of each one's last."""
    last_us: float


class Sessions(Struct, frozen=True, kw_only=True):
    """A session's time runs from the arrival of its first traced call to its last one's answer."""

    count: int
    partial: int
    """Those that lack a step before their last traced one. What came after is not known."""
    duration: Stats
    between_us: float
    """The time between their steps, which is their callers' and the transport's."""
    models: list[SessionModelTime]
    steps: list[StepTime]
    """In their order."""


class ModelTime(Struct, frozen=True, kw_only=True):
    """One version of one model."""

    model: str
    version: int
    provider: str
    runs: int
    failed_runs: int
    profiled_runs: int
    latency: Stats
    queue: Stats
    macs: int
    """Multiply-adds in a mean profiled run."""
    macs_per_request: int
    """Fewer, if some of those runs were batches."""
    parameters: int
    peak_bytes: int


class HostTime(Struct, frozen=True, kw_only=True):
    """One daemon of a fleet."""

    address: str
    name: str
    device: str
    problem: str
    runs: int
    failed_runs: int
    latency: Stats
    queue: Stats
    against_others: float | None
    """Its latency as a multiple of the other hosts' on the same work; None with too few calls."""


class Request(Struct, frozen=True, kw_only=True):
    request_id: str
    model: str
    version: int
    caller: str
    host: str
    inputs: str
    start_us: int
    latency_us: int
    queue_us: int
    run_us: int
    batch_size: int
    """1 if it ran alone."""
    profiled: bool
    error: str


class Overhead(Struct, frozen=True, kw_only=True):
    """What timing the operators did to a run. Each figure is a median."""

    profiled_us: float
    writing_us: float
    """The end of a profiled run that went into writing its profile."""
    usual_us: float | None
    """A run on as much input that was not profiled; None if none was seen."""
    added_us: float | None


class GpuTime(Struct, frozen=True, kw_only=True):
    """All that the GPU did for the runs that have kernel times, inside a node or not."""

    runs: int
    kernels: int
    kernel_us: float
    copies: int
    copy_us: float


class Finding(Struct, frozen=True, kw_only=True):
    kind: str
    model: str
    version: int
    nodes: list[str]
    """The slowest first."""
    at_stake_us: float
    """The time in the trace that it concerns, which is the most that a cure can save."""
    share: float
    """Of the model's time in operators; with no nodes, of the requests' latency."""
    message: str
    advice: str
    """What to try."""


class Report(Struct, frozen=True, kw_only=True):
    """Where the time in a trace went. Tables and findings have the most time first."""

    id: str
    start_time: datetime
    host: str
    device: str
    models: list[str]
    runs: int
    """The requests in the trace."""
    dropped_runs: int
    failed_runs: int
    profiled_runs: int
    """The runs whose operators are in the trace. A batch is one."""
    profiled_requests: int
    """The requests in the trace that those runs answered."""
    batches: int
    batched_requests: int
    complete: bool
    problem: str
    notes: list[str]
    """What a reader must know so as not to misread the figures."""
    latency: Stats
    """From a request's arrival in the engine to its answer, of those that succeeded."""
    queue: Stats
    run: Stats
    operators_us: float
    outside_operators_us: float
    """The rest of the profiled runs, less the writing of their profiles."""
    gpu: GpuTime | None = None
    overhead: Overhead | None
    peak_bytes: int
    """The most that an allocator had handed out in a profiled run."""
    counter_peaks: dict[str, float]
    """The highest reading of each counter, such as the engine's resident memory."""
    findings: list[Finding]
    versions: list[ModelTime]
    hosts: list[HostTime]
    """For a fleet's trace."""
    sessions: Sessions | None
    operators: list[OperatorTime]
    modules: list[ModuleTime]
    nodes: list[NodeTime]
    callers: list[CallerTime]
    shapes: list[ShapeTime]
    slowest: list[Request]
    latencies_us: list[int]
    """The values behind `latency`, in order of arrival."""
