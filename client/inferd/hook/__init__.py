"""Making onnxruntime's programs use inferd, and the variables that tell their processes how."""

import re
from collections.abc import Sequence
from pathlib import PurePath

PREFIX = "INFERD_EXEC_"
DAEMON_PYTHON = PREFIX + "PYTHON"
"""A Python that has the daemon, for a program in an environment that has only the client."""
REPORT_FOLDER = PREFIX + "REPORT"
PROGRAM = "INFERD_PROGRAM"
"""The name by which an operator can give this program a version of a model to itself."""


def program_name(command: Sequence[str]) -> str:
    """The command's own name or, if that is Python, the name of its script or module."""
    first, *words = command or [""]
    if re.fullmatch(r"python[\d.]*", name := PurePath(first).name):
        for before, word in zip(command, words, strict=False):
            if before == "-c":
                break
            if not word.startswith("-") and before not in ("-W", "-X"):
                return PurePath(word).name
    return name
