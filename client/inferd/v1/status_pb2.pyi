import datetime

from google.protobuf import timestamp_pb2 as _timestamp_pb2
from inferd.v1 import jobs_pb2 as _jobs_pb2
from inferd.v1 import traces_pb2 as _traces_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Status(_message.Message):
    __slots__ = ("version", "pid", "start_time", "addresses", "ready", "engines", "models", "warm_models", "capture", "state_dir", "cache_dir", "jobs", "metrics_address", "host", "boot_id", "balanced", "failed_models", "problems", "disks", "captures", "http_url")
    class FailedModelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    START_TIME_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    ENGINES_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    WARM_MODELS_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_FIELD_NUMBER: _ClassVar[int]
    STATE_DIR_FIELD_NUMBER: _ClassVar[int]
    CACHE_DIR_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    METRICS_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    BOOT_ID_FIELD_NUMBER: _ClassVar[int]
    BALANCED_FIELD_NUMBER: _ClassVar[int]
    FAILED_MODELS_FIELD_NUMBER: _ClassVar[int]
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    DISKS_FIELD_NUMBER: _ClassVar[int]
    CAPTURES_FIELD_NUMBER: _ClassVar[int]
    HTTP_URL_FIELD_NUMBER: _ClassVar[int]
    version: str
    pid: int
    start_time: _timestamp_pb2.Timestamp
    addresses: _containers.RepeatedScalarFieldContainer[str]
    ready: bool
    engines: _containers.RepeatedCompositeFieldContainer[Engine]
    models: int
    warm_models: int
    capture: _traces_pb2.Capture
    state_dir: str
    cache_dir: str
    jobs: _jobs_pb2.JobTotals
    metrics_address: str
    host: str
    boot_id: str
    balanced: bool
    failed_models: _containers.ScalarMap[str, str]
    problems: _containers.RepeatedScalarFieldContainer[str]
    disks: _containers.RepeatedCompositeFieldContainer[Disk]
    captures: _containers.RepeatedCompositeFieldContainer[_traces_pb2.Capture]
    http_url: str
    def __init__(self, version: _Optional[str] = ..., pid: _Optional[int] = ..., start_time: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., addresses: _Optional[_Iterable[str]] = ..., ready: bool = ..., engines: _Optional[_Iterable[_Union[Engine, _Mapping]]] = ..., models: _Optional[int] = ..., warm_models: _Optional[int] = ..., capture: _Optional[_Union[_traces_pb2.Capture, _Mapping]] = ..., state_dir: _Optional[str] = ..., cache_dir: _Optional[str] = ..., jobs: _Optional[_Union[_jobs_pb2.JobTotals, _Mapping]] = ..., metrics_address: _Optional[str] = ..., host: _Optional[str] = ..., boot_id: _Optional[str] = ..., balanced: bool = ..., failed_models: _Optional[_Mapping[str, str]] = ..., problems: _Optional[_Iterable[str]] = ..., disks: _Optional[_Iterable[_Union[Disk, _Mapping]]] = ..., captures: _Optional[_Iterable[_Union[_traces_pb2.Capture, _Mapping]]] = ..., http_url: _Optional[str] = ...) -> None: ...

class Disk(_message.Message):
    __slots__ = ("name", "free", "warning")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FREE_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    name: str
    free: int
    warning: str
    def __init__(self, name: _Optional[str] = ..., free: _Optional[int] = ..., warning: _Optional[str] = ...) -> None: ...

class Engine(_message.Message):
    __slots__ = ("device", "pid", "restarts", "runtime_version", "profiler", "memory_used", "memory_budget", "sessions", "session_size", "total_session_size", "problem", "idle")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    RESTARTS_FIELD_NUMBER: _ClassVar[int]
    RUNTIME_VERSION_FIELD_NUMBER: _ClassVar[int]
    PROFILER_FIELD_NUMBER: _ClassVar[int]
    MEMORY_USED_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BUDGET_FIELD_NUMBER: _ClassVar[int]
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    SESSION_SIZE_FIELD_NUMBER: _ClassVar[int]
    TOTAL_SESSION_SIZE_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    IDLE_FIELD_NUMBER: _ClassVar[int]
    device: str
    pid: int
    restarts: int
    runtime_version: str
    profiler: str
    memory_used: int
    memory_budget: int
    sessions: int
    session_size: int
    total_session_size: int
    problem: str
    idle: bool
    def __init__(self, device: _Optional[str] = ..., pid: _Optional[int] = ..., restarts: _Optional[int] = ..., runtime_version: _Optional[str] = ..., profiler: _Optional[str] = ..., memory_used: _Optional[int] = ..., memory_budget: _Optional[int] = ..., sessions: _Optional[int] = ..., session_size: _Optional[int] = ..., total_session_size: _Optional[int] = ..., problem: _Optional[str] = ..., idle: bool = ...) -> None: ...

class GetStatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetStatusResponse(_message.Message):
    __slots__ = ("status",)
    STATUS_FIELD_NUMBER: _ClassVar[int]
    status: Status
    def __init__(self, status: _Optional[_Union[Status, _Mapping]] = ...) -> None: ...
