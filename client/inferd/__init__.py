"""The client library of inferd, a daemon that keeps ONNX models warm and traces them live.

with inferd.connect() as client:
    client.load("model.onnx", name="m", if_absent=True)
    outputs = client.infer("m", {"x": array})
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from inferd import aio
    from inferd.analysis.comparison import Comparison
    from inferd.analysis.history.explanation import Explanation
    from inferd.analysis.intermediates import Intermediates
    from inferd.analysis.trace.file import Trace
    from inferd.client.blocking import Client, connect
    from inferd.client.embedding import embedded
    from inferd.client.job import Job
    from inferd.client.session import Session
    from inferd.client.sessions import Handle
    from inferd.dropin.session import InferenceSession
    from inferd.dropin.values import OrtValue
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
        Overloaded,
        PermissionDenied,
        ResourceExhausted,
        RunFailed,
        StateLost,
        Unauthenticated,
        Unavailable,
    )
    from inferd.hook.installing import install
    from inferd.transport.credentials import Tls
    from inferd.types import (
        Accuracy,
        Batching,
        CacheEntry,
        Capture,
        CompiledModel,
        Device,
        History,
        Model,
        ModelOptions,
        Progress,
        SessionInfo,
        Status,
        TuneReport,
        Usage,
        ValueSpec,
    )
    from inferd.version import __version__

__all__ = [
    "Accuracy",
    "Batching",
    "CacheEntry",
    "Cancelled",
    "Capture",
    "Client",
    "Comparison",
    "CompiledModel",
    "DeadlineExceeded",
    "Device",
    "EngineCrashed",
    "Error",
    "Explanation",
    "FailedPrecondition",
    "Handle",
    "History",
    "InferenceSession",
    "Intermediates",
    "Internal",
    "InvalidArgument",
    "Job",
    "LoadFailed",
    "Model",
    "ModelOptions",
    "NotFound",
    "OrtValue",
    "Overloaded",
    "PermissionDenied",
    "Progress",
    "ResourceExhausted",
    "RunFailed",
    "Session",
    "SessionInfo",
    "StateLost",
    "Status",
    "Tls",
    "Trace",
    "TuneReport",
    "Unauthenticated",
    "Unavailable",
    "Usage",
    "ValueSpec",
    "__version__",
    "aio",
    "connect",
    "embedded",
    "install",
]

_HOMES = (
    "version",
    "errors",
    "types",
    "client.blocking",
    "client.sessions",
    "client.embedding",
    "analysis.trace.file",
    "analysis.intermediates",
    "analysis.comparison",
    "analysis.history.explanation",
)
"""The modules that define those names, the quickest to import first."""
_APART = {
    "InferenceSession": "dropin.session",
    "OrtValue": "dropin.values",
    "install": "hook.installing",
}
"""These are asked for by name, so that no other name imports onnxruntime, and `install` nothing."""

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import on first use, so that a process that needs one module does not pay for all."""
        from inferd.forks import late_import

        if name in ("aio", "errors", "types"):
            return late_import(f"inferd.{name}")
        if name in __all__:
            for home in [_APART[name]] if name in _APART else _HOMES:
                if hasattr(module := late_import(f"inferd.{home}"), name):
                    return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'inferd' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
