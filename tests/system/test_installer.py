"""The installer's harder paths, for a user with a scratch home and a stand-in for systemctl."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import environment

DEPLOY = Path(__file__).parents[2] / "deploy"


@pytest.fixture
def home(tmp_path):
    (folder := tmp_path / "my home").mkdir()
    return folder


@pytest.fixture
def run(tmp_path, home):
    (tmp_path / "systemctl").write_text(f'#!/bin/sh\necho "$*" >> {tmp_path}/asked\n')
    (tmp_path / "systemctl").chmod(0o755)
    variables = environment(HOME=home, PATH=f"{tmp_path}:{os.environ['PATH']}", PIP_COMPILE=0)
    variables = {name: value for name, value in variables.items() if not name.startswith("XDG_")}

    def run(script, *words, status=0):
        command = [DEPLOY / script, "--user", *words]
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


def test_wrong_usage_and_a_wrong_python_are_refused(run):
    assert "usage:" in run("install.sh", "--cdua", status=2)
    assert "usage:" in run("install.sh", "--python", status=2)
    assert "usage:" in run("uninstall.sh", "--cuda", status=2)
    assert "false is not Python 3.11+" in run("install.sh", "--python", "false", status=1)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_an_upgrade_keeps_cuda_and_one_that_fails_changes_nothing(run, home, tmp_path):
    prefix, config = home / ".local/lib/inferd", home / ".config/inferd"
    run("install.sh", "--system-cuda", "--python", sys.executable)
    first = (prefix / "current").resolve()

    (config / "inferd.toml").write_text("max_queu = 1\n")
    assert "did you mean 'max_queue'" in run("install.sh", "--no-cuda", status=1)
    assert list(prefix.glob("env-*")) == [first] == [(prefix / "current").resolve()]
    assert (tmp_path / "asked").read_text().count("restart") == 1

    (config / "inferd.toml").write_text("max_queue = 1\n")
    (config / "requirements.txt").write_text("iniconfig\n")
    run("install.sh")
    assert not first.exists()
    packages = {path.name.split("-")[0] for path in prefix.glob("current/lib/*/*/*.dist-info")}
    assert {"onnxruntime_gpu", "iniconfig"} <= packages
    assert list(prefix.glob("current/lib/*/*/onnxruntime-*+placeholder.dist-info"))
    subprocess.run([home / ".local/bin/infer-ctl", "--version"], check=True)

    run("uninstall.sh")
    assert not list(home.glob(".local/**/*infer*"))
    assert (config / "inferd.toml").read_text() == "max_queue = 1\n"
