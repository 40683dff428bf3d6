"""The client library of inferd, a daemon that keeps ONNX models warm and traces them live.

with inferd.connect() as client:
    client.load("model.onnx", name="m")
    outputs = client.infer("m", {"x": array})
"""

from inferd import aio
from inferd.analysis.trace import Trace
from inferd.client import Client, connect
from inferd.devices import Device
from inferd.embedding import embedded
from inferd.errors import (
    Cancelled,
    DeadlineExceeded,
    EngineCrashed,
    Error,
    FailedPrecondition,
    Internal,
    InvalidArgument,
    LoadFailed,
    NotFound,
    ResourceExhausted,
    RunFailed,
    Unavailable,
)
from inferd.types import (
    CacheEntry,
    Capture,
    CompiledModel,
    History,
    Model,
    ModelOptions,
    Progress,
    Status,
    ValueSpec,
)
from inferd.version import __version__

__all__ = [
    "CacheEntry",
    "Cancelled",
    "Capture",
    "Client",
    "CompiledModel",
    "DeadlineExceeded",
    "Device",
    "EngineCrashed",
    "Error",
    "FailedPrecondition",
    "History",
    "Internal",
    "InvalidArgument",
    "LoadFailed",
    "Model",
    "ModelOptions",
    "NotFound",
    "Progress",
    "ResourceExhausted",
    "RunFailed",
    "Status",
    "Trace",
    "Unavailable",
    "ValueSpec",
    "__version__",
    "aio",
    "connect",
    "embedded",
]
