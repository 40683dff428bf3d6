"""infer-ctl doctor."""

import importlib.metadata
import json
import os
import shutil
import sys

import pytest

from command_line import InProcess
from harness import infer_ctl
from inferd.transport import addresses as address


@pytest.fixture
def doctor(capsys, monkeypatch, tmp_path):
    """Runs it in this process, with no daemon in the usual places, and gives its checks by name."""
    monkeypatch.delenv("INFERD_ADDRESS", raising=False)
    monkeypatch.setattr(address, "SYSTEM_SOCKET", tmp_path / "system.sock")
    for name in ("XDG_RUNTIME_DIR", "XDG_STATE_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setattr("inferd.cli.commands.doctor._has_nvidia_gpu", lambda: False)

    def run(*words, status=0):
        result = json.loads(InProcess(capsys)("doctor", "--json", *words, status=status).out)
        assert result["ok"] == (status == 0)
        return {check["name"]: check for check in result["checks"]}

    return run


@pytest.fixture
def daemon_only(monkeypatch):
    """Whatever driver and packages this machine has."""
    monkeypatch.setattr("inferd.cli.commands.doctor.software_checks", lambda: ())


@pytest.mark.usefixtures("daemon_only")
def test_a_healthy_daemon_passes_and_is_left_as_it_was(doctor, daemon, client):
    before = [model.name for model in client.models()]
    checks = doctor("--address", daemon.address)
    assert {check["result"] for check in checks.values()} == {"ok"}
    assert list(checks) == ["socket", "daemon", "state", "cache", "cpu"]
    assert str(daemon.cache_dir) in checks["cache"]["detail"]
    assert [model.name for model in client.models()] == before


@pytest.mark.usefixtures("daemon_only")
def test_with_no_daemon_it_checks_the_folders_and_tries_a_private_one(
    doctor, tmp_path, monkeypatch
):
    (tmp_path / "XDG_CACHE_HOME").write_text("a file, where a folder belongs")
    monkeypatch.setenv("INFERD_DEVICE", "auto")
    checks = doctor("--device", "cuda:99", status=1)
    results = [checks[name]["result"] for name in ("daemon", "state", "cache", "cpu", "cuda:99")]
    assert results == ["absent", "ok", "problem", "ok", "problem"]
    assert "--cache-dir" in checks["cache"]["fix"]
    assert checks["cuda:99"]["fix"]
    assert not (tmp_path / "XDG_STATE_HOME").exists()


def test_a_daemon_that_was_named_must_answer(doctor, tmp_path):
    (path := tmp_path / "s").touch()
    checks = doctor("--address", f"unix:{path}", status=1)
    assert checks["socket"]["detail"] == f"{path} is not a socket"
    assert checks["daemon"]["fix"].startswith("start one with")
    assert "cpu" not in checks


def test_a_socket_that_is_open_to_everyone_and_a_full_disk_are_problems(
    doctor, start_daemon, monkeypatch
):
    daemon = start_daemon()
    daemon.folder.chmod(0o755)
    daemon.socket.chmod(0o666)
    usage = shutil.disk_usage(daemon.folder)._replace(free=5000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    checks = doctor("--address", daemon.address, status=1)
    assert checks["socket"]["fix"] == f"run `chmod o-rwx {daemon.socket}`"
    assert checks["state"]["result"] == checks["cache"]["result"] == "problem"

    monkeypatch.setattr(os, "access", lambda _, mode: mode == os.F_OK)  # Root may open anything.
    closed = doctor("--address", daemon.address, status=1)["socket"]
    assert closed["detail"] == f"this user may not open {daemon.socket}"


def test_two_runtimes_in_one_folder_are_found(doctor, tmp_path, monkeypatch):
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (record := tmp_path / f"{name}-9.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: {name}\nVersion: 9\n")
    monkeypatch.syspath_prepend(tmp_path)
    install = (checks := doctor(status=1))["install"]
    assert "cpu" not in checks
    assert install["detail"].startswith("onnxruntime 9 and onnxruntime-gpu 9 are both installed")
    assert f"{sys.executable} -m inferd_daemon.install_cuda" in install["fix"]


@pytest.mark.parametrize(
    ("versions", "detail"),
    [
        ({"onnxruntime_gpu": "1.40.0"}, "would overwrite onnxruntime-gpu 1.40.0"),
        ({"onnxruntime_gpu": "1.4.0", "onnxruntime": "1.999+placeholder"}, "1.4.0 is older than"),
    ],
)
def test_a_gpu_runtime_that_is_unprotected_or_too_old_is_found(
    doctor, monkeypatch, versions, detail
):
    def version(name):
        if found := versions.get(name.replace("-", "_")):
            return found
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", version)
    install = doctor(status=1)["install"]
    assert detail in install["detail"]
    assert "install_cuda" in install["fix"]


def test_the_client_alone_checks_a_daemon_and_needs_one(doctor, daemon, monkeypatch):
    for name in ("inferd_daemon", "onnxruntime"):
        monkeypatch.setitem(sys.modules, name, None)
    checks = doctor("--address", daemon.tcp_address)
    assert list(checks) == ["install", "daemon", "cpu"]
    assert checks["install"]["detail"].endswith("the client alone")
    assert "--address" in doctor(status=1)["daemon"]["fix"]


def test_each_gpu_is_tried_and_one_that_cannot_be_used_comes_with_its_cure(gpus, start_daemon):
    gpus.set(0, share=0)
    address = start_daemon(env=gpus.env).address
    printed = infer_ctl("doctor", address=address, env=gpus.driver, status=1).stdout
    assert "ok       driver     NVIDIA's, for CUDA 13.1\n" in printed
    assert "ok       cuda:0     a small model runs on Board 1\n" in printed
    assert "problem  cuda:1     its CUDA context has no multiprocessors\n" in printed
    assert "fix: check CUDA_MPS_ACTIVE_THREAD_PERCENTAGE\n" in printed
