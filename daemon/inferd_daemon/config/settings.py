"""The daemon's settings."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
from msgspec import Meta, Struct, field

from inferd.transport import addresses
from inferd.types import ModelOptions, Pooling
from inferd_daemon.ipc.commands import PluginSettings, SinkSettings
from inferd_daemon.logs import Level


class Size(int):
    """Bytes, written as `512MB`."""


class Seconds(float):
    """A duration, written as `90s`."""


class Location(str):
    """A model's file or folder, or its address on the hub."""


def _help(text: str, **limits: Any) -> Meta:
    return Meta(description=text, **limits)


def _folder(systemd: str, xdg: str, usual: str) -> Path:
    if _is_a_service() and (given := os.environ.get(systemd)):
        return Path(given.partition(":")[0])
    return Path(os.environ.get(xdg) or Path.home() / usual, "inferd")


def _socket() -> tuple[str, ...]:
    if _is_a_service() and (given := os.environ.get("RUNTIME_DIRECTORY")):
        return (f"unix:{given.partition(':')[0]}/inferd.sock",)
    return (f"unix:{addresses.user_socket()}",)


def _is_a_service() -> bool:
    """Whether systemd's variables are meant for this process, and not inherited from another."""
    return os.environ.get("SYSTEMD_EXEC_PID", str(os.getpid())) == str(os.getpid())


class Preload(ModelOptions, frozen=True, kw_only=True):
    """A `[models.NAME]` table: a model to load at start-up, with its options."""

    source: Location
    pooling: Pooling | None = None
    pin: bool | None = None
    keep_alive: Seconds | None = None

    def options(self) -> ModelOptions:
        return ModelOptions(*(getattr(self, name) for name in ModelOptions.__struct_fields__))


class Token(Struct, frozen=True, forbid_unknown_fields=True):
    """A `[tokens.NAME]` table."""

    file: Path
    role: Literal["admin", "inference"] = "inference"


class Settings(Struct, frozen=True, kw_only=True):
    listen: Annotated[
        tuple[str, ...], _help("unix:PATH or HOST:PORT; repeatable", min_length=1)
    ] = field(default_factory=_socket)
    token_file: Annotated[Path | None, _help("a token that TCP callers must show")] = None
    tls_cert: Annotated[Path | None, _help("serve TCP with TLS, and this certificate")] = None
    tls_key: Annotated[Path | None, _help("the certificate's private key")] = None
    tls_client_ca: Annotated[
        Path | None, _help("TCP callers must show a certificate from this authority")
    ] = None
    tls_admins: Annotated[
        tuple[str, ...], _help("the common name of an administrator's certificate; repeatable")
    ] = ()
    insecure: Annotated[bool, _help("listen beyond loopback without TLS or credentials")] = False
    anonymous_admin: Annotated[
        bool, _help("with no tokens or client certificates, make every TCP caller an administrator")
    ] = False
    http: Annotated[
        str | None, _help("serve KServe's, OpenAI's and Cohere's APIs on HOST:PORT")
    ] = None
    http_hosts: Annotated[
        tuple[str, ...], _help("a name that a proxy sends as Host to a loopback --http; repeatable")
    ] = ()
    otlp_endpoint: Annotated[
        str | None, _help("send OpenTelemetry spans here, by OTLP over HTTP")
    ] = None
    metrics: Annotated[str | None, _help("serve Prometheus metrics on HOST:PORT")] = None
    model_repository: Annotated[
        Path | None, _help("serve the models in this folder, laid out as for Triton")
    ] = None
    state_dir: Annotated[Path, _help("where models, jobs and traces are kept")] = field(
        default_factory=lambda: _folder("STATE_DIRECTORY", "XDG_STATE_HOME", ".local/state")
    )
    cache_dir: Annotated[Path, _help("where compiled models are kept")] = field(
        default_factory=lambda: _folder("CACHE_DIRECTORY", "XDG_CACHE_HOME", ".cache")
    )
    cache_size: Annotated[Size, _help("the most disk for compiled models")] = Size(20 * 10**9)
    device: Annotated[
        tuple[str, ...], _help("auto, cpu, cuda:N or webgpu; repeatable", min_length=1)
    ] = ("auto",)
    memory_budget: Annotated[Size | None, _help("the most memory for a device's warm models")] = (
        None
    )
    gpu_memory_budget: Annotated[Size | None, _help("the same, for GPUs alone")] = None
    gpu_idle_timeout: Annotated[
        Seconds, _help("stop a GPU's engine that has had no warm model for so long; 0 is never")
    ] = Seconds(60)
    keep_alive: Annotated[Seconds, _help("evict models idle for so long; 0 is never")] = Seconds(0)
    keep_versions: Annotated[int, _help("versions kept for each model", ge=1)] = 5
    shared_keep_alive: Annotated[
        Seconds, _help("unload a shared model so long after its last program; 0 is never")
    ] = Seconds(600)
    shared_retention: Annotated[
        Seconds, _help("remove a shared model so long after its last program; 0 is never")
    ] = Seconds(7 * 86400)
    shared_store_size: Annotated[
        Size, _help("the most disk for the files of unused shared models")
    ] = Size(5 * 10**9)
    max_request_size: Annotated[Size, _help("the most input for one call")] = Size(4 << 30)
    max_model_size: Annotated[Size, _help("the largest file of a model")] = Size(64 << 30)
    max_lanes: Annotated[int, _help("the most lanes that clients may hold", ge=0)] = 512
    max_queue: Annotated[int, _help("the most waiting calls, per model and priority", ge=1)] = 256
    max_run_time: Annotated[Seconds, _help("stop a run after so long; 0 is never")] = Seconds(600)
    max_run_memory: Annotated[
        Size | None, _help("the most host memory for one run; by default half of the machine's")
    ] = None
    max_sessions: Annotated[int, _help("the most open sessions on a device", ge=0)] = 256
    max_session_size: Annotated[Size, _help("the most that one session keeps")] = Size(10**9)
    total_session_size: Annotated[Size, _help("the most that a device's sessions keep")] = Size(
        4 * 10**9
    )
    session_timeout: Annotated[Seconds, _help("end a session idle for so long; 0 is never")] = (
        Seconds(300)
    )
    max_crashes: Annotated[
        int, _help("set aside a model that kills its engine so often; 0 is never", ge=0)
    ] = 5
    job_retention: Annotated[Seconds, _help("delete jobs so long after they end; 0 is never")] = (
        Seconds(7 * 86400)
    )
    job_store_size: Annotated[Size, _help("the most disk for jobs")] = Size(10 * 10**9)
    profiler: Annotated[
        Literal["auto", "run", "session"], _help("how operators are timed: auto, run or session")
    ] = "auto"
    profile_dir: Annotated[
        Path | None, _help("trace from start-up, and write a file for each model here")
    ] = None
    max_trace_size: Annotated[Size, _help("a capture keeps the newest runs that fit")] = Size(
        256 * 10**6
    )
    trace_retention: Annotated[Seconds, _help("delete traces so old; 0 is never")] = Seconds(
        30 * 86400
    )
    trace_store_size: Annotated[Size, _help("the most disk for stored traces")] = Size(5 * 10**9)
    history_retention: Annotated[Seconds, _help("how far back the history goes")] = Seconds(
        7 * 86400
    )
    history_size: Annotated[Size, _help("the most disk for the history")] = Size(500 * 10**6)
    history_step: Annotated[Seconds, _help("the length of the history's finest steps")] = Seconds(5)
    operator_sample: Annotated[
        int, _help("time the operators of at most one call in so many; 0 is never", ge=0)
    ] = 1000
    drain_timeout: Annotated[Seconds, _help("how long a stop waits for running work")] = Seconds(30)
    idle_timeout: Annotated[Seconds, _help("exit after so long with no work; 0 is never")] = (
        Seconds(0)
    )
    log_level: Annotated[Level, _help("debug, info, warning or error")] = "info"

    models: dict[str, Preload] = {}
    providers: dict[str, PluginSettings] = {}
    custom_ops: dict[str, Path] = {}
    sinks: dict[str, SinkSettings] = {}
    tokens: dict[str, Token] = {}


FIELDS = {info.name: info.type for info in msgspec.structs.fields(Settings)}

DESCRIPTIONS = {
    name: get_args(kind)[1].description
    for name, kind in FIELDS.items()
    if get_origin(kind) is Annotated
}
"""The settings that have a flag and a variable. The others are tables in the file."""


FIXED = (
    *(
        "listen",
        "http",
        "otlp_endpoint",
        "metrics",
        "insecure",
        "tls_cert",
        "tls_key",
        "tls_client_ca",
    ),
    *("state_dir", "cache_dir", "device", "max_request_size", "max_run_memory"),
    *("profiler", "profile_dir", "history_step", "providers", "sinks"),
)
"""The settings that take a restart to change. A reload changes the others."""


def is_repeatable(name: str) -> bool:
    return get_origin(get_args(FIELDS[name])[0]) is tuple


def is_switch(name: str) -> bool:
    return get_args(FIELDS[name])[0] is bool
