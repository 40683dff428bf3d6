"""Other people's libraries give the same under `infer-ctl exec`, from an environment of their own.

That has only inferd's client, and no daemon runs at first.
"""

import pickle
import re
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import libraries
from harness import BIN
from programs import User

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.libraries, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def user():
    with closing(User()) as own:
        yield own


@pytest.mark.parametrize(
    ("environment", "library"),
    [
        *(("libraries", name) for name in ("fastembed", "chromadb")),
        *(
            pytest.param("more-libraries", name, marks=pytest.mark.slow)
            for name in ("piper", "optimum", "magika", "rapidocr", "faster_whisper")
        ),
    ],
)
def test_a_library_gives_the_same_with_its_models_in_the_daemon(user, environment, library):
    if not (python := ROOT / f".venv-{environment}/bin/python").exists():
        pytest.skip(f"needs the environment that `make test-{environment}` makes")
    words, outputs = [python, libraries.__file__, library, user.home], []
    for prefix in [], [BIN / "infer-ctl", "exec", "--report", "--"]:
        done = subprocess.run([*prefix, *words], env=user.env, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        outputs.append(pickle.loads(done.stdout))
    err = done.stderr.decode()
    assert "in process" not in err
    assert re.search(r" on cpu +\d+ +[1-9]", err), err
    for alone, shared in zip(*outputs, strict=True):
        assert alone.size
        np.testing.assert_array_equal(shared, alone, strict=True)
