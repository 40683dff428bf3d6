import datetime

from google.protobuf import duration_pb2 as _duration_pb2
from google.protobuf import timestamp_pb2 as _timestamp_pb2
from inferd.v1 import blobs_pb2 as _blobs_pb2
from inferd.v1 import values_pb2 as _values_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Goal(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    GOAL_UNSPECIFIED: _ClassVar[Goal]
    GOAL_LATENCY: _ClassVar[Goal]
    GOAL_THROUGHPUT: _ClassVar[Goal]

class ModelState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    MODEL_STATE_UNSPECIFIED: _ClassVar[ModelState]
    MODEL_STATE_COLD: _ClassVar[ModelState]
    MODEL_STATE_LOADING: _ClassVar[ModelState]
    MODEL_STATE_WARM: _ClassVar[ModelState]

class BatchingMode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    BATCHING_MODE_UNSPECIFIED: _ClassVar[BatchingMode]
    BATCHING_MODE_AUTO: _ClassVar[BatchingMode]
    BATCHING_MODE_ON: _ClassVar[BatchingMode]
    BATCHING_MODE_OFF: _ClassVar[BatchingMode]

class Optimization(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OPTIMIZATION_UNSPECIFIED: _ClassVar[Optimization]
    OPTIMIZATION_NONE: _ClassVar[Optimization]
    OPTIMIZATION_BASIC: _ClassVar[Optimization]
    OPTIMIZATION_EXTENDED: _ClassVar[Optimization]
    OPTIMIZATION_ALL: _ClassVar[Optimization]
GOAL_UNSPECIFIED: Goal
GOAL_LATENCY: Goal
GOAL_THROUGHPUT: Goal
MODEL_STATE_UNSPECIFIED: ModelState
MODEL_STATE_COLD: ModelState
MODEL_STATE_LOADING: ModelState
MODEL_STATE_WARM: ModelState
BATCHING_MODE_UNSPECIFIED: BatchingMode
BATCHING_MODE_AUTO: BatchingMode
BATCHING_MODE_ON: BatchingMode
BATCHING_MODE_OFF: BatchingMode
OPTIMIZATION_UNSPECIFIED: Optimization
OPTIMIZATION_NONE: Optimization
OPTIMIZATION_BASIC: Optimization
OPTIMIZATION_EXTENDED: Optimization
OPTIMIZATION_ALL: Optimization

class Model(_message.Message):
    __slots__ = ("name", "version", "state", "device", "inputs", "outputs", "cache_hit", "source", "digest", "size", "memory", "calls", "errors", "last_use_time", "pinned", "keep_alive", "options", "uncompiled_reason", "versions", "placement", "provider", "cpu_nodes", "batching", "precompiled", "tuning", "set_aside", "metadata", "producer", "graph_name", "domain", "description", "temporary", "shared", "graph_description", "model_version", "used_by", "text")
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    CACHE_HIT_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    LAST_USE_TIME_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    KEEP_ALIVE_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    UNCOMPILED_REASON_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    PROVIDER_FIELD_NUMBER: _ClassVar[int]
    CPU_NODES_FIELD_NUMBER: _ClassVar[int]
    BATCHING_FIELD_NUMBER: _ClassVar[int]
    PRECOMPILED_FIELD_NUMBER: _ClassVar[int]
    TUNING_FIELD_NUMBER: _ClassVar[int]
    SET_ASIDE_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    PRODUCER_FIELD_NUMBER: _ClassVar[int]
    GRAPH_NAME_FIELD_NUMBER: _ClassVar[int]
    DOMAIN_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    TEMPORARY_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    GRAPH_DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    USED_BY_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    state: ModelState
    device: str
    inputs: _containers.RepeatedCompositeFieldContainer[_values_pb2.ValueSpec]
    outputs: _containers.RepeatedCompositeFieldContainer[_values_pb2.ValueSpec]
    cache_hit: bool
    source: str
    digest: str
    size: int
    memory: int
    calls: int
    errors: int
    last_use_time: _timestamp_pb2.Timestamp
    pinned: bool
    keep_alive: _duration_pb2.Duration
    options: ModelOptions
    uncompiled_reason: str
    versions: _containers.RepeatedCompositeFieldContainer[ModelVersion]
    placement: str
    provider: str
    cpu_nodes: _containers.RepeatedScalarFieldContainer[str]
    batching: Batching
    precompiled: bool
    tuning: Tuning
    set_aside: str
    metadata: _containers.ScalarMap[str, str]
    producer: str
    graph_name: str
    domain: str
    description: str
    temporary: bool
    shared: bool
    graph_description: str
    model_version: int
    used_by: _containers.RepeatedScalarFieldContainer[str]
    text: TextModel
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., state: _Optional[_Union[ModelState, str]] = ..., device: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[_values_pb2.ValueSpec, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[_values_pb2.ValueSpec, _Mapping]]] = ..., cache_hit: bool = ..., source: _Optional[str] = ..., digest: _Optional[str] = ..., size: _Optional[int] = ..., memory: _Optional[int] = ..., calls: _Optional[int] = ..., errors: _Optional[int] = ..., last_use_time: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., pinned: bool = ..., keep_alive: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., options: _Optional[_Union[ModelOptions, _Mapping]] = ..., uncompiled_reason: _Optional[str] = ..., versions: _Optional[_Iterable[_Union[ModelVersion, _Mapping]]] = ..., placement: _Optional[str] = ..., provider: _Optional[str] = ..., cpu_nodes: _Optional[_Iterable[str]] = ..., batching: _Optional[_Union[Batching, _Mapping]] = ..., precompiled: bool = ..., tuning: _Optional[_Union[Tuning, _Mapping]] = ..., set_aside: _Optional[str] = ..., metadata: _Optional[_Mapping[str, str]] = ..., producer: _Optional[str] = ..., graph_name: _Optional[str] = ..., domain: _Optional[str] = ..., description: _Optional[str] = ..., temporary: bool = ..., shared: bool = ..., graph_description: _Optional[str] = ..., model_version: _Optional[int] = ..., used_by: _Optional[_Iterable[str]] = ..., text: _Optional[_Union[TextModel, _Mapping]] = ...) -> None: ...

class TextModel(_message.Message):
    __slots__ = ("task", "tokenizer", "max_tokens", "pooling", "normalize", "lowercase", "prompt", "keeps_end", "pad_id", "problem")
    TASK_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    NORMALIZE_FIELD_NUMBER: _ClassVar[int]
    LOWERCASE_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    KEEPS_END_FIELD_NUMBER: _ClassVar[int]
    PAD_ID_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    task: str
    tokenizer: _blobs_pb2.File
    max_tokens: int
    pooling: str
    normalize: bool
    lowercase: bool
    prompt: str
    keeps_end: bool
    pad_id: int
    problem: str
    def __init__(self, task: _Optional[str] = ..., tokenizer: _Optional[_Union[_blobs_pb2.File, _Mapping]] = ..., max_tokens: _Optional[int] = ..., pooling: _Optional[str] = ..., normalize: bool = ..., lowercase: bool = ..., prompt: _Optional[str] = ..., keeps_end: bool = ..., pad_id: _Optional[int] = ..., problem: _Optional[str] = ...) -> None: ...

class Tuning(_message.Message):
    __slots__ = ("goal", "options", "speed", "form", "file", "accuracy")
    GOAL_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    SPEED_FIELD_NUMBER: _ClassVar[int]
    FORM_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    ACCURACY_FIELD_NUMBER: _ClassVar[int]
    goal: Goal
    options: ModelOptions
    speed: float
    form: str
    file: _blobs_pb2.File
    accuracy: Accuracy
    def __init__(self, goal: _Optional[_Union[Goal, str]] = ..., options: _Optional[_Union[ModelOptions, _Mapping]] = ..., speed: _Optional[float] = ..., form: _Optional[str] = ..., file: _Optional[_Union[_blobs_pb2.File, _Mapping]] = ..., accuracy: _Optional[_Union[Accuracy, _Mapping]] = ...) -> None: ...

class Accuracy(_message.Message):
    __slots__ = ("cosine", "agreement", "error")
    COSINE_FIELD_NUMBER: _ClassVar[int]
    AGREEMENT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    cosine: float
    agreement: float
    error: float
    def __init__(self, cosine: _Optional[float] = ..., agreement: _Optional[float] = ..., error: _Optional[float] = ...) -> None: ...

class Batching(_message.Message):
    __slots__ = ("enabled", "reason", "any_shape")
    ENABLED_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    ANY_SHAPE_FIELD_NUMBER: _ClassVar[int]
    enabled: bool
    reason: str
    any_shape: bool
    def __init__(self, enabled: bool = ..., reason: _Optional[str] = ..., any_shape: bool = ...) -> None: ...

class ModelVersion(_message.Message):
    __slots__ = ("version", "digest", "source", "create_time", "programs")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    CREATE_TIME_FIELD_NUMBER: _ClassVar[int]
    PROGRAMS_FIELD_NUMBER: _ClassVar[int]
    version: int
    digest: str
    source: str
    create_time: _timestamp_pb2.Timestamp
    programs: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, version: _Optional[int] = ..., digest: _Optional[str] = ..., source: _Optional[str] = ..., create_time: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., programs: _Optional[_Iterable[str]] = ...) -> None: ...

class ModelOptions(_message.Message):
    __slots__ = ("threads", "optimization", "config", "dimensions", "provider", "provider_options", "warmup_shapes", "custom_ops", "device", "cuda_graph", "batching", "max_batch", "parallel_runs", "trim_padding", "pad_batches")
    class ConfigEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class DimensionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class ProviderOptionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class WarmupShapesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _values_pb2.Shape
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_values_pb2.Shape, _Mapping]] = ...) -> None: ...
    THREADS_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZATION_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    PROVIDER_FIELD_NUMBER: _ClassVar[int]
    PROVIDER_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    WARMUP_SHAPES_FIELD_NUMBER: _ClassVar[int]
    CUSTOM_OPS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    CUDA_GRAPH_FIELD_NUMBER: _ClassVar[int]
    BATCHING_FIELD_NUMBER: _ClassVar[int]
    MAX_BATCH_FIELD_NUMBER: _ClassVar[int]
    PARALLEL_RUNS_FIELD_NUMBER: _ClassVar[int]
    TRIM_PADDING_FIELD_NUMBER: _ClassVar[int]
    PAD_BATCHES_FIELD_NUMBER: _ClassVar[int]
    threads: int
    optimization: Optimization
    config: _containers.ScalarMap[str, str]
    dimensions: _containers.ScalarMap[str, int]
    provider: str
    provider_options: _containers.ScalarMap[str, str]
    warmup_shapes: _containers.MessageMap[str, _values_pb2.Shape]
    custom_ops: _containers.RepeatedScalarFieldContainer[str]
    device: str
    cuda_graph: bool
    batching: BatchingMode
    max_batch: int
    parallel_runs: int
    trim_padding: str
    pad_batches: bool
    def __init__(self, threads: _Optional[int] = ..., optimization: _Optional[_Union[Optimization, str]] = ..., config: _Optional[_Mapping[str, str]] = ..., dimensions: _Optional[_Mapping[str, int]] = ..., provider: _Optional[str] = ..., provider_options: _Optional[_Mapping[str, str]] = ..., warmup_shapes: _Optional[_Mapping[str, _values_pb2.Shape]] = ..., custom_ops: _Optional[_Iterable[str]] = ..., device: _Optional[str] = ..., cuda_graph: bool = ..., batching: _Optional[_Union[BatchingMode, str]] = ..., max_batch: _Optional[int] = ..., parallel_runs: _Optional[int] = ..., trim_padding: _Optional[str] = ..., pad_batches: bool = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("stage", "done", "total", "unit")
    STAGE_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    UNIT_FIELD_NUMBER: _ClassVar[int]
    stage: str
    done: int
    total: int
    unit: str
    def __init__(self, stage: _Optional[str] = ..., done: _Optional[int] = ..., total: _Optional[int] = ..., unit: _Optional[str] = ...) -> None: ...

class LoadModelRequest(_message.Message):
    __slots__ = ("name", "files", "source", "options", "pinned", "keep_alive", "if_absent", "text")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    KEEP_ALIVE_FIELD_NUMBER: _ClassVar[int]
    IF_ABSENT_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    name: str
    files: _containers.RepeatedCompositeFieldContainer[_blobs_pb2.File]
    source: str
    options: ModelOptions
    pinned: bool
    keep_alive: _duration_pb2.Duration
    if_absent: bool
    text: TextModel
    def __init__(self, name: _Optional[str] = ..., files: _Optional[_Iterable[_Union[_blobs_pb2.File, _Mapping]]] = ..., source: _Optional[str] = ..., options: _Optional[_Union[ModelOptions, _Mapping]] = ..., pinned: bool = ..., keep_alive: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., if_absent: bool = ..., text: _Optional[_Union[TextModel, _Mapping]] = ...) -> None: ...

class LoadModelResponse(_message.Message):
    __slots__ = ("progress", "model")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    progress: Progress
    model: Model
    def __init__(self, progress: _Optional[_Union[Progress, _Mapping]] = ..., model: _Optional[_Union[Model, _Mapping]] = ...) -> None: ...

class LeaseModelRequest(_message.Message):
    __slots__ = ("load",)
    LOAD_FIELD_NUMBER: _ClassVar[int]
    load: LoadModelRequest
    def __init__(self, load: _Optional[_Union[LoadModelRequest, _Mapping]] = ...) -> None: ...

class LeaseModelResponse(_message.Message):
    __slots__ = ("progress", "model")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    progress: Progress
    model: Model
    def __init__(self, progress: _Optional[_Union[Progress, _Mapping]] = ..., model: _Optional[_Union[Model, _Mapping]] = ...) -> None: ...

class ShareModelRequest(_message.Message):
    __slots__ = ("stem", "files", "source", "options", "temporary", "has_seed", "program")
    STEM_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    TEMPORARY_FIELD_NUMBER: _ClassVar[int]
    HAS_SEED_FIELD_NUMBER: _ClassVar[int]
    PROGRAM_FIELD_NUMBER: _ClassVar[int]
    stem: str
    files: _containers.RepeatedCompositeFieldContainer[_blobs_pb2.File]
    source: str
    options: ModelOptions
    temporary: bool
    has_seed: bool
    program: str
    def __init__(self, stem: _Optional[str] = ..., files: _Optional[_Iterable[_Union[_blobs_pb2.File, _Mapping]]] = ..., source: _Optional[str] = ..., options: _Optional[_Union[ModelOptions, _Mapping]] = ..., temporary: bool = ..., has_seed: bool = ..., program: _Optional[str] = ...) -> None: ...

class ShareModelResponse(_message.Message):
    __slots__ = ("progress", "model")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    progress: Progress
    model: Model
    def __init__(self, progress: _Optional[_Union[Progress, _Mapping]] = ..., model: _Optional[_Union[Model, _Mapping]] = ...) -> None: ...

class GetModelRequest(_message.Message):
    __slots__ = ("name", "version")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ...) -> None: ...

class GetModelResponse(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: Model
    def __init__(self, model: _Optional[_Union[Model, _Mapping]] = ...) -> None: ...

class ListModelsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListModelsResponse(_message.Message):
    __slots__ = ("models",)
    MODELS_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[Model]
    def __init__(self, models: _Optional[_Iterable[_Union[Model, _Mapping]]] = ...) -> None: ...

class UpdateModelRequest(_message.Message):
    __slots__ = ("name", "pinned", "keep_alive", "reinstate", "trim_padding", "programs")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    KEEP_ALIVE_FIELD_NUMBER: _ClassVar[int]
    REINSTATE_FIELD_NUMBER: _ClassVar[int]
    TRIM_PADDING_FIELD_NUMBER: _ClassVar[int]
    PROGRAMS_FIELD_NUMBER: _ClassVar[int]
    name: str
    pinned: bool
    keep_alive: _duration_pb2.Duration
    reinstate: bool
    trim_padding: str
    programs: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., pinned: bool = ..., keep_alive: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., reinstate: bool = ..., trim_padding: _Optional[str] = ..., programs: _Optional[_Iterable[str]] = ...) -> None: ...

class UpdateModelResponse(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: Model
    def __init__(self, model: _Optional[_Union[Model, _Mapping]] = ...) -> None: ...

class RollbackModelRequest(_message.Message):
    __slots__ = ("name", "version")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ...) -> None: ...

class RollbackModelResponse(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: Model
    def __init__(self, model: _Optional[_Union[Model, _Mapping]] = ...) -> None: ...

class UnloadModelRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class UnloadModelResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RemoveModelRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class RemoveModelResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
