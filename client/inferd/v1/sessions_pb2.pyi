import datetime

from google.protobuf import duration_pb2 as _duration_pb2
from inferd.v1 import inference_pb2 as _inference_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ACTION_UNSPECIFIED: _ClassVar[Action]
    ACTION_INFER: _ClassVar[Action]
    ACTION_PIN: _ClassVar[Action]
    ACTION_UPLOAD: _ClassVar[Action]
    ACTION_READ: _ClassVar[Action]
    ACTION_RELEASE: _ClassVar[Action]
    ACTION_CLOSE: _ClassVar[Action]
ACTION_UNSPECIFIED: Action
ACTION_INFER: Action
ACTION_PIN: Action
ACTION_UPLOAD: Action
ACTION_READ: Action
ACTION_RELEASE: Action
ACTION_CLOSE: Action

class Step(_message.Message):
    __slots__ = ("action", "call", "keep", "release", "session_id", "carry")
    class CarryEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ACTION_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    CARRY_FIELD_NUMBER: _ClassVar[int]
    action: Action
    call: _inference_pb2.InferRequest
    keep: _containers.RepeatedScalarFieldContainer[str]
    release: _containers.RepeatedScalarFieldContainer[int]
    session_id: str
    carry: _containers.ScalarMap[str, str]
    def __init__(self, action: _Optional[_Union[Action, str]] = ..., call: _Optional[_Union[_inference_pb2.InferRequest, _Mapping]] = ..., keep: _Optional[_Iterable[str]] = ..., release: _Optional[_Iterable[int]] = ..., session_id: _Optional[str] = ..., carry: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("reason", "message")
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    reason: str
    message: str
    def __init__(self, reason: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class RunSessionRequest(_message.Message):
    __slots__ = ("head", "chunk")
    HEAD_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    head: Step
    chunk: bytes
    def __init__(self, head: _Optional[_Union[Step, _Mapping]] = ..., chunk: _Optional[bytes] = ...) -> None: ...

class RunSessionResponse(_message.Message):
    __slots__ = ("head", "chunk", "failure")
    HEAD_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    head: _inference_pb2.InferResponse
    chunk: bytes
    failure: Failure
    def __init__(self, head: _Optional[_Union[_inference_pb2.InferResponse, _Mapping]] = ..., chunk: _Optional[bytes] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class PlaceSessionRequest(_message.Message):
    __slots__ = ("model", "version", "device")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: int
    device: str
    def __init__(self, model: _Optional[str] = ..., version: _Optional[int] = ..., device: _Optional[str] = ...) -> None: ...

class PlaceSessionResponse(_message.Message):
    __slots__ = ("device",)
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    device: str
    def __init__(self, device: _Optional[str] = ...) -> None: ...

class Session(_message.Message):
    __slots__ = ("id", "caller", "device", "models", "steps", "tensors", "size", "age", "idle")
    ID_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    AGE_FIELD_NUMBER: _ClassVar[int]
    IDLE_FIELD_NUMBER: _ClassVar[int]
    id: str
    caller: str
    device: str
    models: _containers.RepeatedScalarFieldContainer[str]
    steps: int
    tensors: int
    size: int
    age: _duration_pb2.Duration
    idle: _duration_pb2.Duration
    def __init__(self, id: _Optional[str] = ..., caller: _Optional[str] = ..., device: _Optional[str] = ..., models: _Optional[_Iterable[str]] = ..., steps: _Optional[int] = ..., tensors: _Optional[int] = ..., size: _Optional[int] = ..., age: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., idle: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class ListSessionsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListSessionsResponse(_message.Message):
    __slots__ = ("sessions",)
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    sessions: _containers.RepeatedCompositeFieldContainer[Session]
    def __init__(self, sessions: _Optional[_Iterable[_Union[Session, _Mapping]]] = ...) -> None: ...
