"""The source of release 0.1.0, from this clone's history."""

import subprocess
from pathlib import Path

import pytest

COMMIT = "80f048d"


def unpack(folder):
    command = ["git", "-C", Path(__file__).parents[2], "archive", COMMIT]
    if (archive := subprocess.run(command, capture_output=True)).returncode:
        pytest.skip(f"needs a clone whose history has commit {COMMIT}")
    subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
    return folder
