"""The real onnxruntime-gpu, as inferd-install-cuda leaves it, where CUDA cannot work."""

import ctypes.util
import json
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import inferd
import small_models
from harness import Daemon, environment
from inferd.types import NO_DRIVER

pytestmark = pytest.mark.providers

ROOT = Path(__file__).parents[2]
BIN = ROOT / ".venv-gpu-wheel/bin"


class WheelDaemon(Daemon):
    def command(self):
        return [BIN / "inferd", *super().command()[1:]]


@pytest.fixture(autouse=True)
def _installed(require):
    require(BIN.exists(), "the environment that `make test-providers` makes")
    if ctypes.util.find_library("cuda") or ctypes.util.find_library("cublas"):
        pytest.skip("this machine has CUDA")


@pytest.fixture(params=["driver", "libraries"])
def missing(request, gpus):
    """The variables of a machine that lacks one thing, and the words that must name it."""
    if request.param == "driver":
        return {"INFERD_DEVICE": "auto"}, NO_DRIVER
    env = gpus.driver | {"CUDA_VISIBLE_DEVICES": "0"}
    return env, "the library libcublasLt.so.13 is missing; `inferd-install-cuda`"


def run(*command, **env):
    return subprocess.run(command, env=environment(**env), capture_output=True, text=True)


def test_a_daemon_for_cuda_does_not_start_and_names_the_cause(missing):
    env, cause = missing
    with closing(WheelDaemon(device="cuda:0")) as daemon:
        done = run(*daemon.command(), **env)
    assert done.returncode == 1
    assert f"inferd: cannot use cuda:0: {cause}" in done.stderr


def test_auto_serves_on_the_cpu_and_says_why_and_cuda_by_name_fails(missing):
    env, cause = missing
    with closing(WheelDaemon(env=env)) as daemon:
        client = daemon.start().connect()
        model = client.load(small_models.add(1), "m")
        assert (model.device, model.provider) == ("cpu", "cpu")
        assert ("no GPU was found" if cause == NO_DRIVER else cause) in model.placement
        with client.trace() as capture:
            assert client.infer("m", {"x": np.ones(1, np.float32)})["y"] == 2
        assert client.pull_trace(capture.id).report().profiled_runs == 1
        for options in ({"device": "cuda:0"}, {"provider": "cuda"}, {"provider": "tensorrt"}):
            with pytest.raises(inferd.FailedPrecondition) as refusal:
                client.load(small_models.add(2), "m", options=options)
            assert cause in str(refusal.value)
        with pytest.raises(inferd.FailedPrecondition) as refusal:
            client.start_trace(cuda_gpu_trace=True)
        assert cause in str(refusal.value)


def test_the_doctor_finds_one_runtime_and_the_missing_library(gpus, tmp_path):
    env = gpus.driver | {"CUDA_VISIBLE_DEVICES": "0", "XDG_RUNTIME_DIR": tmp_path}
    done = run(BIN / "infer-ctl", "doctor", "--json", **env)
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    assert "with onnxruntime-gpu" in checks["install"]["detail"]
    assert [checks[name]["result"] for name in ("install", "libraries", "cpu")] == ["ok"] * 3
    assert "libcublasLt" in checks["cuda:0"]["detail"]
    assert "inferd-install-cuda" in checks["cuda:0"]["fix"]
    assert done.returncode == 1


def test_installing_inferd_again_keeps_the_gpu_runtime():
    done = run(BIN / "pip", "install", "--upgrade", "--editable", ROOT, "onnxruntime")
    assert done.returncode == 0, done.stderr
    assert run(BIN / "pip", "check").returncode == 0
    code = "import onnxruntime; print(onnxruntime.get_available_providers())"
    providers = run(BIN / "python", "-c", code, ORT_DISABLE_TELEMETRY=1).stdout
    assert "CUDAExecutionProvider" in providers


def test_the_script_refuses_a_python_without_inferd():
    done = run(ROOT / "deploy/install-cuda.sh", "false")
    assert done.returncode == 1
    assert "not a Python that has inferd" in done.stderr
