"""Making onnxruntime's programs use inferd, and the variables that tell their processes how."""

import os
import sys
from pathlib import PurePath

PREFIX = "INFERD_EXEC_"
DAEMON_PYTHON = PREFIX + "PYTHON"
"""A Python that has the daemon, for a program in an environment that has only the client."""
REPORT_FOLDER = PREFIX + "REPORT"
PROGRAM = "INFERD_PROGRAM"
"""The name by which an operator can give this program a version of a model to itself."""


def program_name() -> str:
    """That of this process's script or module, which multiprocessing's children share."""
    script = PurePath(sys.argv[0] if sys.argv and sys.argv[0] not in ("", "-", "-c") else "python")
    return os.environ.get(PROGRAM) or (script.parent if script.stem == "__main__" else script).name
