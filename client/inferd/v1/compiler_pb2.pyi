from inferd.v1 import blobs_pb2 as _blobs_pb2
from inferd.v1 import models_pb2 as _models_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class CompileModelRequest(_message.Message):
    __slots__ = ("files", "options", "output_name", "embed_context", "external_threshold")
    FILES_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_NAME_FIELD_NUMBER: _ClassVar[int]
    EMBED_CONTEXT_FIELD_NUMBER: _ClassVar[int]
    EXTERNAL_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    files: _containers.RepeatedCompositeFieldContainer[_blobs_pb2.File]
    options: _models_pb2.ModelOptions
    output_name: str
    embed_context: bool
    external_threshold: int
    def __init__(self, files: _Optional[_Iterable[_Union[_blobs_pb2.File, _Mapping]]] = ..., options: _Optional[_Union[_models_pb2.ModelOptions, _Mapping]] = ..., output_name: _Optional[str] = ..., embed_context: bool = ..., external_threshold: _Optional[int] = ...) -> None: ...

class CompileModelResponse(_message.Message):
    __slots__ = ("progress", "compiled", "chunk")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    COMPILED_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    progress: _models_pb2.Progress
    compiled: CompiledModel
    chunk: bytes
    def __init__(self, progress: _Optional[_Union[_models_pb2.Progress, _Mapping]] = ..., compiled: _Optional[_Union[CompiledModel, _Mapping]] = ..., chunk: _Optional[bytes] = ...) -> None: ...

class CompiledModel(_message.Message):
    __slots__ = ("files", "built_for")
    FILES_FIELD_NUMBER: _ClassVar[int]
    BUILT_FOR_FIELD_NUMBER: _ClassVar[int]
    files: _containers.RepeatedCompositeFieldContainer[_blobs_pb2.File]
    built_for: Machine
    def __init__(self, files: _Optional[_Iterable[_Union[_blobs_pb2.File, _Mapping]]] = ..., built_for: _Optional[_Union[Machine, _Mapping]] = ...) -> None: ...

class Machine(_message.Message):
    __slots__ = ("runtime_version", "provider", "provider_version", "architecture", "instruction_sets", "custom_ops", "device")
    class CustomOpsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    RUNTIME_VERSION_FIELD_NUMBER: _ClassVar[int]
    PROVIDER_FIELD_NUMBER: _ClassVar[int]
    PROVIDER_VERSION_FIELD_NUMBER: _ClassVar[int]
    ARCHITECTURE_FIELD_NUMBER: _ClassVar[int]
    INSTRUCTION_SETS_FIELD_NUMBER: _ClassVar[int]
    CUSTOM_OPS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    runtime_version: str
    provider: str
    provider_version: str
    architecture: str
    instruction_sets: _containers.RepeatedScalarFieldContainer[str]
    custom_ops: _containers.ScalarMap[str, str]
    device: str
    def __init__(self, runtime_version: _Optional[str] = ..., provider: _Optional[str] = ..., provider_version: _Optional[str] = ..., architecture: _Optional[str] = ..., instruction_sets: _Optional[_Iterable[str]] = ..., custom_ops: _Optional[_Mapping[str, str]] = ..., device: _Optional[str] = ...) -> None: ...
