"""The program's own onnxruntime, if it has one."""

import re
import sys
from typing import Any

from inferd import errors

ort: Any = sys.modules.get("onnxruntime")
RealSession: Any = ort.InferenceSession if ort else object
RealBinding: Any = ort.IOBinding if ort else object

_STATUSES = {
    "FAIL": (1, "Fail"),
    "INVALID_ARGUMENT": (2, "InvalidArgument"),
    "ENGINE_ERROR": (5, "EngineError"),
    "RUNTIME_EXCEPTION": (6, "RuntimeException"),
    "NOT_IMPLEMENTED": (9, "NotImplemented"),
    "INVALID_GRAPH": (10, "InvalidGraph"),
    "EP_FAIL": (11, "EPFail"),
}
"""The code and the class of each status that a run can end with."""


class Unshareable(Exception):
    """The daemon could not give what onnxruntime gives in process. The message says why."""


def as_onnxruntime_raises(error: errors.Error) -> Exception:
    """The exception for a call that failed. With no onnxruntime, that is inferd's own."""
    if not ort:
        return error
    status = "INVALID_ARGUMENT" if type(error) is errors.InvalidArgument else "FAIL"
    text = str(error)
    if (found := re.match(r"(model '[^']*' failed: )(\w+): ", text)) and found[2] in _STATUSES:
        status, text = found[2], found[1] + text[found.end() :]
    code, name = _STATUSES[status]
    kind: type[Exception] = getattr(ort.capi.onnxruntime_pybind11_state, name)
    return kind(f"[ONNXRuntimeError] : {code} : {status} : {text}")
