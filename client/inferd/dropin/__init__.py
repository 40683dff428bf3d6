"""onnxruntime's `InferenceSession`, with its model in the daemon.

This is the only part of the library that imports onnxruntime, and it works without it too.
"""

import os
import sys
from contextlib import suppress

if "onnxruntime" not in sys.modules:  # Then it is we who import it, and it must not report usage.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# Before any module here, since under `infer-ctl exec` this import goes on to import them all.
with suppress(ModuleNotFoundError):
    import onnxruntime  # noqa: F401
