import datetime

from google.protobuf import duration_pb2 as _duration_pb2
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

class TrialVerdict(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TRIAL_VERDICT_UNSPECIFIED: _ClassVar[TrialVerdict]
    TRIAL_VERDICT_FASTER: _ClassVar[TrialVerdict]
    TRIAL_VERDICT_DROPPED: _ClassVar[TrialVerdict]
    TRIAL_VERDICT_REJECTED: _ClassVar[TrialVerdict]
TRIAL_VERDICT_UNSPECIFIED: TrialVerdict
TRIAL_VERDICT_FASTER: TrialVerdict
TRIAL_VERDICT_DROPPED: TrialVerdict
TRIAL_VERDICT_REJECTED: TrialVerdict

class TuneModelRequest(_message.Message):
    __slots__ = ("head", "chunk")
    HEAD_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    head: TuneHead
    chunk: bytes
    def __init__(self, head: _Optional[_Union[TuneHead, _Mapping]] = ..., chunk: _Optional[bytes] = ...) -> None: ...

class TuneHead(_message.Message):
    __slots__ = ("call", "options", "more_calls")
    CALL_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    MORE_CALLS_FIELD_NUMBER: _ClassVar[int]
    call: _inference_pb2.InferRequest
    options: TuneOptions
    more_calls: _containers.RepeatedCompositeFieldContainer[_inference_pb2.InferRequest]
    def __init__(self, call: _Optional[_Union[_inference_pb2.InferRequest, _Mapping]] = ..., options: _Optional[_Union[TuneOptions, _Mapping]] = ..., more_calls: _Optional[_Iterable[_Union[_inference_pb2.InferRequest, _Mapping]]] = ...) -> None: ...

class TuneOptions(_message.Message):
    __slots__ = ("goal", "concurrency", "duration", "dry_run", "tolerance", "budget", "programs", "export", "random")
    GOAL_FIELD_NUMBER: _ClassVar[int]
    CONCURRENCY_FIELD_NUMBER: _ClassVar[int]
    DURATION_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    TOLERANCE_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    PROGRAMS_FIELD_NUMBER: _ClassVar[int]
    EXPORT_FIELD_NUMBER: _ClassVar[int]
    RANDOM_FIELD_NUMBER: _ClassVar[int]
    goal: _models_pb2.Goal
    concurrency: int
    duration: _duration_pb2.Duration
    dry_run: bool
    tolerance: _models_pb2.Accuracy
    budget: _duration_pb2.Duration
    programs: _containers.RepeatedScalarFieldContainer[str]
    export: bool
    random: bool
    def __init__(self, goal: _Optional[_Union[_models_pb2.Goal, str]] = ..., concurrency: _Optional[int] = ..., duration: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., dry_run: bool = ..., tolerance: _Optional[_Union[_models_pb2.Accuracy, _Mapping]] = ..., budget: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., programs: _Optional[_Iterable[str]] = ..., export: bool = ..., random: bool = ...) -> None: ...

class TuneModelResponse(_message.Message):
    __slots__ = ("progress", "report", "chunk")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    progress: _models_pb2.Progress
    report: TuneReport
    chunk: bytes
    def __init__(self, progress: _Optional[_Union[_models_pb2.Progress, _Mapping]] = ..., report: _Optional[_Union[TuneReport, _Mapping]] = ..., chunk: _Optional[bytes] = ...) -> None: ...

class TuneReport(_message.Message):
    __slots__ = ("trials", "best", "concurrency", "inputs", "memory", "notes", "file", "cut_short")
    TRIALS_FIELD_NUMBER: _ClassVar[int]
    BEST_FIELD_NUMBER: _ClassVar[int]
    CONCURRENCY_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    CUT_SHORT_FIELD_NUMBER: _ClassVar[int]
    trials: _containers.RepeatedCompositeFieldContainer[Trial]
    best: _models_pb2.Tuning
    concurrency: int
    inputs: int
    memory: int
    notes: _containers.RepeatedScalarFieldContainer[str]
    file: _blobs_pb2.File
    cut_short: bool
    def __init__(self, trials: _Optional[_Iterable[_Union[Trial, _Mapping]]] = ..., best: _Optional[_Union[_models_pb2.Tuning, _Mapping]] = ..., concurrency: _Optional[int] = ..., inputs: _Optional[int] = ..., memory: _Optional[int] = ..., notes: _Optional[_Iterable[str]] = ..., file: _Optional[_Union[_blobs_pb2.File, _Mapping]] = ..., cut_short: bool = ...) -> None: ...

class Trial(_message.Message):
    __slots__ = ("options", "verdict", "speed", "reason", "form", "speedup", "accuracy", "memory")
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    SPEED_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    FORM_FIELD_NUMBER: _ClassVar[int]
    SPEEDUP_FIELD_NUMBER: _ClassVar[int]
    ACCURACY_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    options: _models_pb2.ModelOptions
    verdict: TrialVerdict
    speed: float
    reason: str
    form: str
    speedup: float
    accuracy: _models_pb2.Accuracy
    memory: int
    def __init__(self, options: _Optional[_Union[_models_pb2.ModelOptions, _Mapping]] = ..., verdict: _Optional[_Union[TrialVerdict, str]] = ..., speed: _Optional[float] = ..., reason: _Optional[str] = ..., form: _Optional[str] = ..., speedup: _Optional[float] = ..., accuracy: _Optional[_Union[_models_pb2.Accuracy, _Mapping]] = ..., memory: _Optional[int] = ...) -> None: ...

class ResetTuningRequest(_message.Message):
    __slots__ = ("name", "programs")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PROGRAMS_FIELD_NUMBER: _ClassVar[int]
    name: str
    programs: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., programs: _Optional[_Iterable[str]] = ...) -> None: ...

class ResetTuningResponse(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: _models_pb2.Model
    def __init__(self, model: _Optional[_Union[_models_pb2.Model, _Mapping]] = ...) -> None: ...
