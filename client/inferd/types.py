"""The frozen values that the library returns. The protos document each field."""

import re
from collections import Counter
from datetime import datetime
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import asdict

from inferd.errors import InvalidArgument

Shape: TypeAlias = tuple[int | str | None, ...]
"""Each dimension is a size, a name, or None where it is free and has no name."""

ModelState: TypeAlias = Literal["cold", "loading", "warm"]
CaptureState: TypeAlias = Literal["recording", "complete", "incomplete", "failed"]
Optimization: TypeAlias = Literal["none", "basic", "extended", "all"]
BatchingMode: TypeAlias = Literal["auto", "on", "off"]
Priority: TypeAlias = Literal["high", "normal", "low"]
JobState: TypeAlias = Literal["queued", "running", "succeeded", "failed", "cancelled"]
HistoryBy: TypeAlias = Literal["caller", "shape", "operator"]
Pooling: TypeAlias = Literal["mean", "cls", "last", "max"]
TextTask: TypeAlias = Literal["embed", "rerank"]
Goal: TypeAlias = Literal["latency", "throughput"]

AUTO = "auto"
NO_DRIVER = "the NVIDIA driver is not installed (libcuda.so.1 is missing)"
"""The problem of `cuda` on any machine that has no NVIDIA GPU."""
_INSTRUCTION_SETS = r"amx|asimd|avx|bf16|f16c|fma|i8mm|sme(?!p$)|sse|sve"


def format_shape(shape: Shape) -> str:
    """Write a shape as `[batch,16,?]`."""
    return "[" + ",".join("?" if size is None else str(size) for size in shape) + "]"


class ValueSpec(Struct, frozen=True):
    """What a model declares about one of its inputs or outputs."""

    name: str
    type: str
    """`float32`, or a container: `sequence(float32)`, `map(int64,float32)`, `optional(bool)`."""
    shape: Shape | None = None
    """The shape of the tensor, or of the tensors in the container; None if the rank is unknown."""
    has_default: bool = False
    index_limit: int | None = None
    """The number of rows in the table that this input indexes, as token ids do."""

    @property
    def dtype(self) -> str:
        """The type of the innermost elements: `float32` for `sequence(map(int64,float32))`."""
        return self.type.rstrip(")").replace(",", "(").rpartition("(")[2]

    @property
    def required(self) -> bool:
        """Whether every call must give this input."""
        return not self.has_default and not self.type.startswith("optional(")

    def describe(self) -> str:
        """The type with its shape, such as `int64[batch,sequence]`."""
        if self.shape is None:
            return self.type
        bare = self.type.rstrip(")")
        return bare + format_shape(self.shape) + self.type[len(bare) :]


class ModelOptions(Struct, frozen=True, forbid_unknown_fields=True):
    """How a model is compiled and run."""

    threads: int = 0
    optimization: Optimization = "all"
    config: dict[str, str] = {}
    dimensions: dict[str, int] = {}
    provider: str | None = None
    provider_options: dict[str, str] = {}
    warmup_shapes: dict[str, tuple[int, ...]] = {}
    custom_ops: tuple[str, ...] = ()
    device: str = "auto"
    cuda_graph: bool = False
    batching: BatchingMode = "auto"
    max_batch: int = 0
    parallel_runs: int = 0
    trim_padding: str = ""
    pad_batches: bool = False


class Batching(Struct, frozen=True):
    """Whether calls that wait for a model are run together."""

    enabled: bool = False
    reason: str = ""
    any_shape: bool = False
    """If not, calls are joined only at shapes that have been proved one by one."""


class File(Struct, frozen=True):
    """One file of a model, identified by its content."""

    name: str
    digest: str
    size: int


class TextModel(Struct, frozen=True, kw_only=True):
    """How a model takes text, and what is made of its output."""

    task: TextTask
    tokenizer: File | None = None
    max_tokens: int = 0
    pooling: Pooling | None = None
    normalize: bool = False
    lowercase: bool = False
    prompt: str = ""
    keeps_end: bool = False
    pad_id: int = 0
    problem: str = ""
    """Why it takes only tensors after all."""


class Accuracy(Struct, frozen=True):
    """How near outputs are to the untuned model's at the worst; or, as a tolerance, must be."""

    cosine: float | None = None
    agreement: float | None = None
    error: float | None = None

    def rounded(self) -> "Accuracy":
        """With few digits, and no better than it is, so that it can serve as a tolerance."""

        def to(digits: int, value: float | None, way: str) -> float | None:
            return value and float(Context(digits, way).create_decimal(repr(value)))

        cosine, agreement = to(4, self.cosine, ROUND_FLOOR), to(3, self.agreement, ROUND_FLOOR)
        return Accuracy(cosine, agreement, to(2, self.error, ROUND_CEILING))

    def describe(self) -> str:
        figures = asdict(self.rounded()).items()
        return ", ".join(f"{name} {value:g}" for name, value in figures if value is not None)


class Tuning(Struct, frozen=True):
    """What was found to be faster: options to add to a model's own, and perhaps another form."""

    goal: Goal
    options: ModelOptions
    speed: float
    form: str = ""
    file: File | None = None
    accuracy: Accuracy | None = None
    """None if its outputs move by float rounding at most."""

    def describe(self) -> str:
        """Such as `for latency, 2.10 times as fast, as dynamic INT8, at cosine 0.9843`."""
        text = f"for {self.goal}, {self.speed:.2f} times as fast"
        text += f", as {self.form}" if self.form else ""
        return f"{text}, at {self.accuracy.describe()}" if self.accuracy else text


class TuneOptions(Struct, frozen=True):
    goal: Goal = "latency"
    concurrency: int = 0
    duration: float = 2.0
    dry_run: bool = False
    tolerance: Accuracy = Accuracy()
    budget: float = 600.0
    programs: tuple[str, ...] = ()
    export: bool = False
    random: bool = False

    @property
    def allows_loss(self) -> bool:
        return self.tolerance != Accuracy()


class Trial(Struct, frozen=True):
    """The result of timing a form and some options against the best so far."""

    options: ModelOptions
    verdict: Literal["faster", "dropped", "rejected"]
    speed: float | None = None
    reason: str = ""
    form: str = ""
    speedup: float | None = None
    """Against the untuned model."""
    accuracy: Accuracy | None = None
    memory: int = 0


class TuneReport(Struct, frozen=True, kw_only=True):
    trials: tuple[Trial, ...]
    best: Tuning | None = None
    concurrency: int
    inputs: int = 1
    memory: int = 0
    notes: tuple[str, ...] = ()
    file: File | None = None
    cut_short: bool = False


class ModelVersion(Struct, frozen=True):
    """One of the versions that a name has had."""

    version: int
    digest: str
    source: str
    create_time: datetime
    programs: tuple[str, ...] = ()
    """For a shared model, the programs that get this version in place of the current one."""


class Model(Struct, frozen=True, kw_only=True):
    """A name that the daemon serves, described by its current version."""

    name: str
    version: int
    state: ModelState
    device: str
    inputs: tuple[ValueSpec, ...]
    outputs: tuple[ValueSpec, ...]
    cache_hit: bool
    source: str
    digest: str
    size: int
    memory: int
    calls: int
    errors: int
    last_use_time: datetime | None = None
    pinned: bool
    keep_alive: float | None = None
    options: ModelOptions
    uncompiled_reason: str
    precompiled: bool = False
    versions: tuple[ModelVersion, ...]
    placement: str
    provider: str
    cpu_nodes: tuple[str, ...]
    batching: Batching
    tuning: Tuning | None = None
    set_aside: str = ""
    metadata: dict[str, str] = {}
    producer: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    temporary: bool = False
    shared: bool = False
    graph_description: str = ""
    model_version: int | None = None
    used_by: tuple[str, ...] = ()
    text: TextModel | None = None

    @property
    def programs(self) -> tuple[str, ...]:
        """Those that this version is for, if it is not for all."""
        return next(each.programs for each in self.versions if each.version == self.version)


class Machine(Struct, frozen=True):
    """The facts that must match between where a file is compiled and where it is loaded."""

    runtime_version: str
    provider: str
    provider_version: str
    architecture: str
    instruction_sets: tuple[str, ...]
    custom_ops: dict[str, str]
    device: str = ""


class CompiledModel(Struct, frozen=True):
    """What `compile` wrote. The ONNX file comes first, and the others lie beside it."""

    files: tuple[File, ...]
    built_for: Machine


class CacheEntry(Struct, frozen=True, kw_only=True):
    """A compiled model in the daemon's disk cache."""

    key: str
    size: int
    last_use_time: datetime
    create_time: datetime | None = None
    source: str = ""
    digest: str = ""
    provider: str = ""
    runtime_version: str = ""
    problem: str = ""


class Progress(Struct, frozen=True):
    """What a long call is doing. Some stages count their work in `done` and `total`."""

    stage: str
    done: int = 0
    total: int = 0
    unit: str = "bytes"


class CaptureOptions(Struct, frozen=True):
    """What a capture records. Times are in seconds."""

    models: tuple[str, ...] = ()
    max_size: int | None = None
    duration: float | None = None
    runs: int | None = None
    sample: int | None = None
    slower_than: float | None = None
    keep_inputs: bool = False
    cuda_gpu_trace: bool = False


class Capture(Struct, frozen=True, kw_only=True):
    """A trace that is being recorded, or is stored."""

    id: str
    state: CaptureState
    options: CaptureOptions
    start_time: datetime
    end_time: datetime | None = None
    runs: int = 0
    dropped_runs: int = 0
    size: int = 0
    problem: str = ""


class Period(Struct, frozen=True):
    """The calls to one version in one step of a history."""

    start_time: datetime
    model: str
    version: int
    calls: int
    errors: int
    p50_us: float | None = None
    p90_us: float | None = None
    p99_us: float | None = None
    max_us: float | None = None
    load_us: float | None = None
    queue_us: float | None = None
    run_us: float | None = None
    batch_size: float | None = None


class Incident(Struct, frozen=True):
    """Something that happened to a model, an engine or the daemon."""

    time: datetime
    kind: str
    model: str
    version: int
    detail: str
    count: int


class Total(Struct, frozen=True, kw_only=True):
    """What one caller, one shape or one type of operator came to in a history. Times are means."""

    start_time: datetime
    model: str
    name: str
    calls: int
    """For an operator, the runs that were sampled."""
    share: float
    """Of the model's time in that step."""
    mean_us: float
    """The latency of a call, or an operator's time in a run."""
    errors: int = 0
    queue_us: float | None = None
    run_us: float | None = None
    input_size: int | None = None


class History(Struct, frozen=True):
    periods: tuple[Period, ...]
    incidents: tuple[Incident, ...]
    totals: tuple[Total, ...] = ()
    """Only if it was asked for by caller, shape or operator."""


class JobInfo(Struct, frozen=True, kw_only=True):
    """A job, as it stood when it was asked about."""

    id: str
    state: JobState
    model: str
    version: int
    priority: Priority
    key: str
    group: str
    owner: str
    create_time: datetime
    start_time: datetime | None = None
    end_time: datetime | None = None
    error_reason: str
    error: str
    size: int

    @property
    def done(self) -> bool:
        """Whether it has its outcome."""
        return self.state not in ("queued", "running")


class JobFilter(Struct, frozen=True):
    id: str | None = None
    model: str | None = None
    state: JobState | None = None
    group: str | None = None


class JobTotals(Struct, frozen=True):
    queued: int = 0
    running: int = 0
    ended: int = 0
    size: int = 0
    max_size: int = 0


class SessionInfo(Struct, frozen=True, kw_only=True):
    """An open session, as an operator sees it. Times are in seconds."""

    id: str
    caller: str
    device: str
    models: tuple[str, ...]
    steps: int
    tensors: int
    size: int
    age: float
    idle: float


class Engine(Struct, frozen=True, kw_only=True):
    """The process that runs the models on one device."""

    device: str
    pid: int | None = None
    idle: bool = False
    """Whether it has exited for want of a warm model. The next call or load starts it."""
    restarts: int
    runtime_version: str
    profiler: str
    memory_used: int
    memory_budget: int
    sessions: int = 0
    session_size: int = 0
    total_session_size: int = 0
    problem: str = ""


class Disk(Struct, frozen=True, kw_only=True):
    """The disk that the daemon's `state` or `cache` folder is on."""

    name: str
    free: int
    warning: str = ""
    """If it is full, what is refused and what to do."""


class Status(Struct, frozen=True, kw_only=True):
    """A summary of the daemon's state."""

    version: str
    pid: int
    start_time: datetime
    addresses: tuple[str, ...]
    ready: bool
    engines: tuple[Engine, ...]
    models: int
    warm_models: int
    capture: Capture | None = None
    captures: tuple[Capture, ...] = ()
    jobs: JobTotals = JobTotals()
    metrics_address: str = ""
    http_url: str = ""
    state_dir: str = ""
    cache_dir: str = ""
    host: str = ""
    boot_id: str = ""
    balanced: bool = False
    failed_models: dict[str, str] = {}
    problems: tuple[str, ...] = ()
    """What the daemon has lost of its state folder and its sockets, which makes it not ready."""
    disks: tuple[Disk, ...] = ()


class Histogram(Struct, frozen=True):
    """`counts[i]` values were at most `bounds[i]`, and above any earlier bound."""

    bounds: tuple[float, ...] = ()
    counts: tuple[int, ...] = ()
    total: float = 0.0

    @property
    def count(self) -> int:
        return sum(self.counts)

    @property
    def mean(self) -> float | None:
        return self.total / self.count if self.counts else None

    def percentile(self, percent: float) -> float | None:
        """The lowest bound that at least `percent` percent of the values are within."""
        wanted, seen = self.count * percent / 100, 0
        for bound, count in zip(self.bounds, self.counts, strict=True):
            if (seen := seen + count) >= wanted:
                return bound
        return None

    def since(self, earlier: "Histogram") -> "Histogram":
        now, then = (Counter(dict(zip(h.bounds, h.counts, strict=True))) for h in (self, earlier))
        added = now - then
        return Histogram(tuple(added), tuple(added.values()), self.total - earlier.total)


class VersionUsage(Struct, frozen=True, kw_only=True):
    model: str
    version: int
    current: bool
    state: ModelState
    device: str
    memory: int
    calls: int
    errors: int
    latency: Histogram
    queue: Histogram
    run: Histogram
    batch_size: Histogram


class EventCount(Struct, frozen=True):
    kind: str
    subject: str
    count: int


class Usage(Struct, frozen=True):
    versions: tuple[VersionUsage, ...]
    events: tuple[EventCount, ...]


def device_name(text: str) -> str:
    """The usual spelling of `auto`, `cpu`, `cuda:N` or `webgpu`. A bare `cuda` is the first."""
    name = text.strip().lower() if isinstance(text, str) else ""
    if not re.fullmatch(r"auto|cpu|webgpu|cuda(:(0|[1-9][0-9]{0,2}))?", name):
        raise InvalidArgument(f"{text!r:.40} is not a device; write auto, cpu, cuda:N or webgpu")
    return "cuda:0" if name == "cuda" else name


def kind_of(device: str) -> str:
    return device.partition(":")[0]


class CpuFacts(Struct, frozen=True):
    """Read once by each engine. Selection, cache keys and trace headers all use that value."""

    name: str
    architecture: str
    features: tuple[str, ...]
    """Everything in /proc/cpuinfo. A kernel laid out for AVX-512 is silently wrong on AVX2."""
    cores: int
    caches: dict[str, int]

    @property
    def instruction_sets(self) -> tuple[str, ...]:
        """The features that onnxruntime chooses its kernels by."""
        return tuple(name for name in self.features if re.match(_INSTRUCTION_SETS, name))


class GpuFacts(Struct, frozen=True, kw_only=True):
    """Read once by the engine of a CUDA device, with its own context current."""

    name: str
    uuid: str
    compute_capability: str
    multiprocessors: int
    l2_cache_size: int
    shared_memory_per_block: int
    total_memory: int
    driver_version: str
    cuda_version: str


class GpuProcess(Struct, frozen=True):
    pid: int
    name: str
    memory: int | None = None


class GpuReading(Struct, frozen=True, kw_only=True):
    """A GPU's figures at one moment. Any of them may be absent."""

    memory_used: int | None = None
    memory_free: int | None = None
    load_percent: int | None = None
    temperature_celsius: int | None = None
    power_watts: float | None = None
    power_limit_watts: float | None = None
    throttling: tuple[str, ...] = ()
    other_processes: tuple[GpuProcess, ...] = ()
    problem: str = ""


class Device(Struct, frozen=True, kw_only=True):
    device: str
    name: str = ""
    problem: str = ""
    """Why no engine serves it. Empty if one does."""
    cpu: CpuFacts | None = None
    gpu: GpuFacts | None = None
    reading: GpuReading | None = None
