"""What the daemon tells an engine, and what an engine says unasked."""

from typing import Any, TypeAlias

from msgspec import Struct, field, json
from msgspec.structs import replace

from inferd.analysis.history.record import Detail
from inferd.types import CaptureOptions, CpuFacts, GpuFacts, ModelState
from inferd_daemon.ipc.artifacts import Artifact, Provider, RowShapes
from inferd_daemon.ipc.records import ModelEvent


class _Message(Struct, frozen=True, tag=True):
    pass


class PluginSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """A `[providers.NAME]` table of the config file."""

    package: str = ""
    options: dict[str, str] = {}


class SinkSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """A `[sinks.NAME]` table of the config file."""

    factory: str = field(name="class")
    models: tuple[str, ...] = ()
    options: dict[str, Any] = {}


class EngineSettings(Struct, frozen=True, kw_only=True):
    """The first message to an engine."""

    device: str
    listener_fd: int
    counters_fd: int
    device_row: int
    memory_budget: int | None
    """None leaves it to the engine, which knows its device."""
    keep_alive: float
    idle_timeout: float
    """How long the daemon keeps the engine running with no warm model. Zero is for ever."""
    max_request_size: int
    max_lanes: int
    max_queue: int
    max_run_time: float
    max_run_memory: int
    max_sessions: int
    max_session_size: int
    total_session_size: int
    session_timeout: float
    log_level: str
    profiler: str
    operator_sample: int
    otlp_endpoint: str
    providers: dict[str, PluginSettings]
    sinks: dict[str, SinkSettings]


class Hello(_Message, frozen=True, kw_only=True):
    """The first message from an engine: the facts that hold for its whole life."""

    runtime_version: str
    profiler: str
    name: str
    """The device's name."""
    cpu: CpuFacts
    gpu: GpuFacts | None
    usual_budget: int
    """The memory budget that applies when the settings give none."""
    context_size: int
    provider: Provider
    """The device's own."""

    @property
    def fingerprint(self) -> str:
        """A hash that is equal on all machines where a model should be equally fast."""
        import hashlib  # It loads OpenSSL, which an engine does not need.

        facts = self.runtime_version, self.name, self.cpu, self.gpu and replace(self.gpu, uuid="")
        return hashlib.sha256(json.encode(facts, order="deterministic")).hexdigest()[:16]


class Target(Struct, frozen=True):
    row: int
    """The row of the shared counters in which its calls are counted."""
    artifact: Artifact


CANDIDATE = -1
"""In place of a version's number, which no caller can name: a name's candidate."""


class Candidate(Struct, frozen=True):
    """An artifact that is to serve a version once it has proved that it loads."""

    version: int
    artifact: Artifact


class Route(_Message, frozen=True):
    """Replaces all that the engine knows about a name. An empty one makes it forget the name."""

    name: str
    current: int
    versions: dict[int, Target]
    pinned: bool = False
    keep_alive: float | None = None
    candidate: Candidate | None = None
    """It stays warm if a later route gives its artifact to its version."""


class Ping(_Message, frozen=True):
    """Does nothing. Its answer shows that every earlier `Route` is in force."""


class Warm(_Message, frozen=True):
    """Load a version. The result is false if its artifact is missing or has changed."""

    name: str
    version: int
    warm_up: bool
    """Whether to make a warm-up run."""


class Unload(_Message, frozen=True):
    """Free a name's versions, each once its calls are over."""

    name: str
    keep_current: bool = False


class Reserve(_Message, frozen=True):
    """Reserve this much of the budget for the compiler, in all. Zero gives it back."""

    size: int


class Admit(_Message, frozen=True):
    """Open one lane for the caller that shows this ticket."""

    ticket: bytes
    for_daemon: bool


class FindProvider(_Message, frozen=True):
    """The result is a `Provider`."""

    name: str


class ListSessions(_Message, frozen=True):
    """The result is a list of `SessionInfo`."""


class StartCapture(_Message, frozen=True):
    id: str
    folder: str
    options: CaptureOptions
    profile_loads: bool = False
    private: bool = False
    """Whether the capture records only the requests that carry its id."""


class FlushCapture(_Message, frozen=True):
    """Answered once every request that began before it is in the spool."""

    id: str
    stop: bool


class Note(_Message, frozen=True):
    """Pass something that the daemon did on to the running captures."""

    event: ModelEvent


class Summarize(_Message, frozen=True):
    """Answered after a `Summary`, which is a notice so that it counts even if it comes late."""


class Drain(_Message, frozen=True):
    """Refuse new calls, and wait for the running ones."""

    timeout: float


class Isolate(_Message, frozen=True):
    """For a while, do some work with nothing beside it, so that a crash shows who is to blame."""

    suspects: frozenset[int]
    """Each is a tag plus a kind of `Work`."""
    seconds: float


class Retire(_Message, frozen=True):
    """If the engine holds nothing, take no more calls. The result is whether it may be ended."""


class Reconfigure(_Message, frozen=True):
    """Apply the settings that can change while an engine runs."""

    settings: EngineSettings


Command: TypeAlias = (
    Reconfigure
    | Route
    | Ping
    | Warm
    | Unload
    | Reserve
    | Admit
    | FindProvider
    | ListSessions
    | StartCapture
    | FlushCapture
    | Note
    | Summarize
    | Drain
    | Isolate
    | Retire
)


class Order(Struct):
    """A command, with the id that its `Outcome` will carry."""

    id: int
    command: Command


class StateChanged(_Message, frozen=True):
    name: str
    version: int
    tag: int
    state: ModelState
    reason: str
    serving_state: ModelState
    """That of the artifact which serves the version: not this one, if it is a candidate or old."""
    memory_used: int
    """The memory that all models use, after the change."""


class CaptureFull(_Message, frozen=True):
    """A capture has recorded as many runs as were asked for."""

    id: str


class Stuck(_Message, frozen=True):
    """The engine is about to end itself, since a run does not stop."""

    tag: int
    """Zero for a batch, whose calls are sent again, and count if they get stuck alone."""


class ProofWanted(_Message, frozen=True):
    """Calls of these shapes wait, and run singly until a `Route` says that they may be joined."""

    name: str
    version: int
    shapes: RowShapes


class Summary(_Message, frozen=True):
    """For the history: each model's and version's calls since the last summary."""

    versions: list[tuple[str, int, Detail]]


Notice: TypeAlias = StateChanged | CaptureFull | Stuck | ProofWanted | Summary
