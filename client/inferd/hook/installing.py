"""Setting the hook, for this process and for its Python children."""

import importlib.util
import os
import sys
from pathlib import Path

from inferd.hook import DAEMON_PYTHON
from inferd.hook.site import sitecustomize


def install() -> None:
    """Put `inferd.InferenceSession` in onnxruntime's place, here and in Python children.

    Call it before anything runs `from onnxruntime import InferenceSession`.
    """
    os.environ.update(variables())
    sitecustomize.watch()


def variables() -> dict[str, str]:
    """What a Python's environment needs for the same to be done there."""
    folder = str(Path(sitecustomize.__file__).parent)
    path = os.environ.get("PYTHONPATH")
    others = [each for each in path.split(os.pathsep) if each != folder] if path else []
    found = {"PYTHONPATH": os.pathsep.join([folder, *others])}
    if importlib.util.find_spec("inferd_daemon"):
        found[DAEMON_PYTHON] = sys.executable
    return found
