from inferd.v1 import values_pb2 as _values_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Priority(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PRIORITY_UNSPECIFIED: _ClassVar[Priority]
    PRIORITY_HIGH: _ClassVar[Priority]
    PRIORITY_NORMAL: _ClassVar[Priority]
    PRIORITY_LOW: _ClassVar[Priority]
PRIORITY_UNSPECIFIED: Priority
PRIORITY_HIGH: Priority
PRIORITY_NORMAL: Priority
PRIORITY_LOW: Priority

class InferRequest(_message.Message):
    __slots__ = ("model", "inputs", "outputs", "version", "payload_size", "suspect", "profile", "priority", "has_deadline", "traceparent")
    class InputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _values_pb2.Value
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_values_pb2.Value, _Mapping]] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_SIZE_FIELD_NUMBER: _ClassVar[int]
    SUSPECT_FIELD_NUMBER: _ClassVar[int]
    PROFILE_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    HAS_DEADLINE_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    model: str
    inputs: _containers.MessageMap[str, _values_pb2.Value]
    outputs: _containers.RepeatedScalarFieldContainer[str]
    version: int
    payload_size: int
    suspect: bool
    profile: bool
    priority: Priority
    has_deadline: bool
    traceparent: str
    def __init__(self, model: _Optional[str] = ..., inputs: _Optional[_Mapping[str, _values_pb2.Value]] = ..., outputs: _Optional[_Iterable[str]] = ..., version: _Optional[int] = ..., payload_size: _Optional[int] = ..., suspect: bool = ..., profile: bool = ..., priority: _Optional[_Union[Priority, str]] = ..., has_deadline: bool = ..., traceparent: _Optional[str] = ...) -> None: ...

class InferResponse(_message.Message):
    __slots__ = ("outputs", "output_names", "version", "payload_size", "trace", "lane_device")
    class OutputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _values_pb2.Value
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_values_pb2.Value, _Mapping]] = ...) -> None: ...
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_NAMES_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_SIZE_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    LANE_DEVICE_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.MessageMap[str, _values_pb2.Value]
    output_names: _containers.RepeatedScalarFieldContainer[str]
    version: int
    payload_size: int
    trace: bytes
    lane_device: str
    def __init__(self, outputs: _Optional[_Mapping[str, _values_pb2.Value]] = ..., output_names: _Optional[_Iterable[str]] = ..., version: _Optional[int] = ..., payload_size: _Optional[int] = ..., trace: _Optional[bytes] = ..., lane_device: _Optional[str] = ...) -> None: ...

class StreamInferRequest(_message.Message):
    __slots__ = ("head", "chunk")
    HEAD_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    head: InferRequest
    chunk: bytes
    def __init__(self, head: _Optional[_Union[InferRequest, _Mapping]] = ..., chunk: _Optional[bytes] = ...) -> None: ...

class StreamInferResponse(_message.Message):
    __slots__ = ("head", "chunk")
    HEAD_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    head: InferResponse
    chunk: bytes
    def __init__(self, head: _Optional[_Union[InferResponse, _Mapping]] = ..., chunk: _Optional[bytes] = ...) -> None: ...

class OpenLaneRequest(_message.Message):
    __slots__ = ("protocol_versions", "device")
    PROTOCOL_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    protocol_versions: _containers.RepeatedScalarFieldContainer[int]
    device: str
    def __init__(self, protocol_versions: _Optional[_Iterable[int]] = ..., device: _Optional[str] = ...) -> None: ...

class OpenLaneResponse(_message.Message):
    __slots__ = ("protocol_version", "socket_path", "ticket")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    SOCKET_PATH_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    socket_path: str
    ticket: bytes
    def __init__(self, protocol_version: _Optional[int] = ..., socket_path: _Optional[str] = ..., ticket: _Optional[bytes] = ...) -> None: ...
