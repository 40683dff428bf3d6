from inferd.v1 import blobs_pb2 as _blobs_pb2
from inferd.v1 import inference_pb2 as _inference_pb2
from inferd.v1 import models_pb2 as _models_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Fate(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FATE_UNSPECIFIED: _ClassVar[Fate]
    FATE_SAVED: _ClassVar[Fate]
    FATE_NOT_CHOSEN: _ClassVar[Fate]
    FATE_OVER_LIMIT: _ClassVar[Fate]
    FATE_NOT_A_TENSOR: _ClassVar[Fate]
FATE_UNSPECIFIED: Fate
FATE_SAVED: Fate
FATE_NOT_CHOSEN: Fate
FATE_OVER_LIMIT: Fate
FATE_NOT_A_TENSOR: Fate

class GetIntermediatesRequest(_message.Message):
    __slots__ = ("head", "chunk")
    HEAD_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    head: IntermediatesHead
    chunk: bytes
    def __init__(self, head: _Optional[_Union[IntermediatesHead, _Mapping]] = ..., chunk: _Optional[bytes] = ...) -> None: ...

class IntermediatesHead(_message.Message):
    __slots__ = ("call", "files", "options", "selection")
    CALL_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    call: _inference_pb2.InferRequest
    files: _containers.RepeatedCompositeFieldContainer[_blobs_pb2.File]
    options: _models_pb2.ModelOptions
    selection: Selection
    def __init__(self, call: _Optional[_Union[_inference_pb2.InferRequest, _Mapping]] = ..., files: _Optional[_Iterable[_Union[_blobs_pb2.File, _Mapping]]] = ..., options: _Optional[_Union[_models_pb2.ModelOptions, _Mapping]] = ..., selection: _Optional[_Union[Selection, _Mapping]] = ...) -> None: ...

class Selection(_message.Message):
    __slots__ = ("limit", "patterns", "names", "as_float")
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    PATTERNS_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    AS_FLOAT_FIELD_NUMBER: _ClassVar[int]
    limit: int
    patterns: _containers.RepeatedScalarFieldContainer[str]
    names: _containers.RepeatedScalarFieldContainer[str]
    as_float: bool
    def __init__(self, limit: _Optional[int] = ..., patterns: _Optional[_Iterable[str]] = ..., names: _Optional[_Iterable[str]] = ..., as_float: bool = ...) -> None: ...

class GetIntermediatesResponse(_message.Message):
    __slots__ = ("progress", "survey", "chunk")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    SURVEY_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    progress: _models_pb2.Progress
    survey: Survey
    chunk: bytes
    def __init__(self, progress: _Optional[_Union[_models_pb2.Progress, _Mapping]] = ..., survey: _Optional[_Union[Survey, _Mapping]] = ..., chunk: _Optional[bytes] = ...) -> None: ...

class Survey(_message.Message):
    __slots__ = ("tensors", "non_finite", "non_finite_inputs")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    NON_FINITE_FIELD_NUMBER: _ClassVar[int]
    NON_FINITE_INPUTS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[InnerTensor]
    non_finite: _containers.RepeatedCompositeFieldContainer[NonFinite]
    non_finite_inputs: _containers.RepeatedCompositeFieldContainer[NonFinite]
    def __init__(self, tensors: _Optional[_Iterable[_Union[InnerTensor, _Mapping]]] = ..., non_finite: _Optional[_Iterable[_Union[NonFinite, _Mapping]]] = ..., non_finite_inputs: _Optional[_Iterable[_Union[NonFinite, _Mapping]]] = ...) -> None: ...

class InnerTensor(_message.Message):
    __slots__ = ("name", "node", "op_type", "inputs", "type", "shape", "size", "fate", "offset")
    NAME_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    OP_TYPE_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    FATE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    name: str
    node: str
    op_type: str
    inputs: _containers.RepeatedScalarFieldContainer[str]
    type: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    size: int
    fate: Fate
    offset: int
    def __init__(self, name: _Optional[str] = ..., node: _Optional[str] = ..., op_type: _Optional[str] = ..., inputs: _Optional[_Iterable[str]] = ..., type: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., size: _Optional[int] = ..., fate: _Optional[_Union[Fate, str]] = ..., offset: _Optional[int] = ...) -> None: ...

class NonFinite(_message.Message):
    __slots__ = ("kind", "tensor", "count", "elements", "node", "op_type")
    KIND_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    OP_TYPE_FIELD_NUMBER: _ClassVar[int]
    kind: str
    tensor: str
    count: int
    elements: int
    node: str
    op_type: str
    def __init__(self, kind: _Optional[str] = ..., tensor: _Optional[str] = ..., count: _Optional[int] = ..., elements: _Optional[int] = ..., node: _Optional[str] = ..., op_type: _Optional[str] = ...) -> None: ...

class ListModelFilesRequest(_message.Message):
    __slots__ = ("name", "version")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ...) -> None: ...

class ListModelFilesResponse(_message.Message):
    __slots__ = ("files",)
    FILES_FIELD_NUMBER: _ClassVar[int]
    files: _containers.RepeatedCompositeFieldContainer[_blobs_pb2.File]
    def __init__(self, files: _Optional[_Iterable[_Union[_blobs_pb2.File, _Mapping]]] = ...) -> None: ...
