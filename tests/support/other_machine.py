"""Making a daemon believe that it runs on another CPU, or on another onnxruntime."""

import os

_OTHER_CPU = """
import msgspec
from inferd_daemon.devices import cpu

real = cpu.query
cpu.query = lambda: msgspec.structs.replace(real(), features=(*real().features, {!r}))
"""

_OTHER_RUNTIME = """
import os
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

onnxruntime.__version__ = "9.9.9"
"""


def environment(folder, difference):
    """Variables for a daemon. `difference` is "runtime", "cpu", or "flag" for a lesser feature."""
    cpus = {"cpu": _OTHER_CPU.format("avx1024"), "flag": _OTHER_CPU.format("quirk")}
    code = cpus.get(difference, _OTHER_RUNTIME)
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}
