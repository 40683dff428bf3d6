"""Each way to install, into a new environment, used from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

import small_models
from harness import environment

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
OURS = "{}.{}".format(*sys.version_info)

MAIN_JOB = """
import sys, inferd
assert inferd.__file__.startswith(sys.prefix)
with inferd.embedded() as client:
    client.load("model.onnx", "m")
    with client.trace() as capture:
        print(client.infer("m", {"x": [[-1, 0, 1, 2]]})["y"].sum())
    client.pull_trace(capture.id, "trace.json")
"""
BESIDE_TRITON = """
import importlib.util, sys, tritonclient.grpc, inferd
assert not any(map(importlib.util.find_spec, ["onnxruntime", "inferd_daemon"]))
with inferd.connect(sys.argv[1]) as client:
    client.load("model.onnx", "packaged")
    print(client.infer("packaged", {"x": [[-1, 0, 1, 2]]})["y"].sum())
with tritonclient.grpc.InferenceServerClient(sys.argv[1]) as triton:
    print(triton.is_model_ready("packaged"))
"""


def run(*command, cwd=None):
    variables = {k: v for k, v in environment(PIP_COMPILE=0).items() if k != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(params=[OURS] if os.environ.get("CI") else ["3.11", "3.12", "3.13"])
def install(request, tmp_path):
    """Installs into a new environment, and returns a function that runs its commands."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = sorted(pyenv.glob(f"versions/{request.param}.*/bin/python"))
    python = found[-1] if found else shutil.which(f"python{request.param}")
    if not (python := sys.executable if request.param == OURS else python):
        pytest.skip(f"needs Python {request.param}")
    env = tmp_path / "env"
    (tmp_path / "model.onnx").write_bytes(small_models.relu())

    def install(*what):
        run(python, "-m", "venv", "--without-pip", env)
        run(sys.executable, "-m", "pip", "--python", env / "bin/python", "install", *what)
        return lambda name, *words: run(env / "bin" / name, *words, cwd=tmp_path)

    yield install
    shutil.rmtree(env, ignore_errors=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def do_the_main_job(command):
    assert command("python", "-c", MAIN_JOB) == "3.0\n"
    report = command("infer-ctl", "trace", "report", "trace.json", "--json", "--html", "page.html")
    assert json.loads(report)["operators"][0]["op_type"] == "Relu"
    assert command("inferd", "--version").startswith("inferd ")


def test_the_wheel_does_the_main_job(install, wheel):
    do_the_main_job(install(wheel))


def test_the_last_commit_does_the_main_job(install):
    do_the_main_job(install(f"git+{ROOT.as_uri()}"))


def test_the_client_installs_without_onnxruntime_and_beside_tritonclient(install, daemon):
    command = install(ROOT / "client", "tritonclient[grpc]")
    assert command("python", "-c", BESIDE_TRITON, daemon.address).split() == ["3.0", "True"]
    assert "packaged" in command("infer-ctl", "model", "list", "--address", daemon.address)


def test_the_wheel_has_its_licence_and_its_types(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("/METADATA")))
    assert b"License-Expression: Apache-2.0" in metadata
    assert any(name.endswith("/licenses/LICENSE") for name in names)
    assert {"inferd/py.typed", "inferd_daemon/py.typed"} <= set(names)


def test_the_two_distributions_agree():
    folders = (ROOT, ROOT / "client")
    whole, client = (tomllib.loads((f / "pyproject.toml").read_text())["project"] for f in folders)
    assert set(client["dependencies"]) < set(whole["dependencies"])
    assert client["requires-python"] == whole["requires-python"]
    assert (ROOT / "client/LICENSE").read_text() == (ROOT / "LICENSE").read_text()
