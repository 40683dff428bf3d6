from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Device(_message.Message):
    __slots__ = ("device", "name", "problem", "cpu", "gpu", "reading")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    CPU_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    READING_FIELD_NUMBER: _ClassVar[int]
    device: str
    name: str
    problem: str
    cpu: CpuFacts
    gpu: GpuFacts
    reading: GpuReading
    def __init__(self, device: _Optional[str] = ..., name: _Optional[str] = ..., problem: _Optional[str] = ..., cpu: _Optional[_Union[CpuFacts, _Mapping]] = ..., gpu: _Optional[_Union[GpuFacts, _Mapping]] = ..., reading: _Optional[_Union[GpuReading, _Mapping]] = ...) -> None: ...

class CpuFacts(_message.Message):
    __slots__ = ("name", "architecture", "features", "cores", "caches")
    class CachesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    ARCHITECTURE_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    CORES_FIELD_NUMBER: _ClassVar[int]
    CACHES_FIELD_NUMBER: _ClassVar[int]
    name: str
    architecture: str
    features: _containers.RepeatedScalarFieldContainer[str]
    cores: int
    caches: _containers.ScalarMap[str, int]
    def __init__(self, name: _Optional[str] = ..., architecture: _Optional[str] = ..., features: _Optional[_Iterable[str]] = ..., cores: _Optional[int] = ..., caches: _Optional[_Mapping[str, int]] = ...) -> None: ...

class GpuFacts(_message.Message):
    __slots__ = ("name", "uuid", "compute_capability", "multiprocessors", "l2_cache_size", "shared_memory_per_block", "total_memory", "driver_version", "cuda_version")
    NAME_FIELD_NUMBER: _ClassVar[int]
    UUID_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_CAPABILITY_FIELD_NUMBER: _ClassVar[int]
    MULTIPROCESSORS_FIELD_NUMBER: _ClassVar[int]
    L2_CACHE_SIZE_FIELD_NUMBER: _ClassVar[int]
    SHARED_MEMORY_PER_BLOCK_FIELD_NUMBER: _ClassVar[int]
    TOTAL_MEMORY_FIELD_NUMBER: _ClassVar[int]
    DRIVER_VERSION_FIELD_NUMBER: _ClassVar[int]
    CUDA_VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    uuid: str
    compute_capability: str
    multiprocessors: int
    l2_cache_size: int
    shared_memory_per_block: int
    total_memory: int
    driver_version: str
    cuda_version: str
    def __init__(self, name: _Optional[str] = ..., uuid: _Optional[str] = ..., compute_capability: _Optional[str] = ..., multiprocessors: _Optional[int] = ..., l2_cache_size: _Optional[int] = ..., shared_memory_per_block: _Optional[int] = ..., total_memory: _Optional[int] = ..., driver_version: _Optional[str] = ..., cuda_version: _Optional[str] = ...) -> None: ...

class GpuReading(_message.Message):
    __slots__ = ("memory_used", "memory_free", "load_percent", "temperature_celsius", "power_watts", "power_limit_watts", "throttling", "other_processes", "problem")
    MEMORY_USED_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FREE_FIELD_NUMBER: _ClassVar[int]
    LOAD_PERCENT_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_CELSIUS_FIELD_NUMBER: _ClassVar[int]
    POWER_WATTS_FIELD_NUMBER: _ClassVar[int]
    POWER_LIMIT_WATTS_FIELD_NUMBER: _ClassVar[int]
    THROTTLING_FIELD_NUMBER: _ClassVar[int]
    OTHER_PROCESSES_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    memory_used: int
    memory_free: int
    load_percent: int
    temperature_celsius: int
    power_watts: float
    power_limit_watts: float
    throttling: _containers.RepeatedScalarFieldContainer[str]
    other_processes: _containers.RepeatedCompositeFieldContainer[GpuProcess]
    problem: str
    def __init__(self, memory_used: _Optional[int] = ..., memory_free: _Optional[int] = ..., load_percent: _Optional[int] = ..., temperature_celsius: _Optional[int] = ..., power_watts: _Optional[float] = ..., power_limit_watts: _Optional[float] = ..., throttling: _Optional[_Iterable[str]] = ..., other_processes: _Optional[_Iterable[_Union[GpuProcess, _Mapping]]] = ..., problem: _Optional[str] = ...) -> None: ...

class GpuProcess(_message.Message):
    __slots__ = ("pid", "name", "memory")
    PID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    pid: int
    name: str
    memory: int
    def __init__(self, pid: _Optional[int] = ..., name: _Optional[str] = ..., memory: _Optional[int] = ...) -> None: ...

class ListDevicesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListDevicesResponse(_message.Message):
    __slots__ = ("devices",)
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    devices: _containers.RepeatedCompositeFieldContainer[Device]
    def __init__(self, devices: _Optional[_Iterable[_Union[Device, _Mapping]]] = ...) -> None: ...
