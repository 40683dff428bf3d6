"""Serve one ONNX file on real Triton, the binary in the nvidia-pytriton wheel.

This runs in Triton's environment, until its input closes. The wheel has no onnxruntime backend, so
the model runs on the Python backend: directly, without the ZeroMQ hop that PyTriton would add.
"""

import ctypes
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tritonclient.grpc import InferenceServerClient
from tritonclient.utils import InferenceServerException

from contenders import MODEL
from failures import BenchmarkError

SITE_PACKAGES = Path(sysconfig.get_path("platlib"))
TRITON_HOME = SITE_PACKAGES / "pytriton" / "tritonserver"
HOST = "127.0.0.1"
START_TIMEOUT_S = 120
STOP_TIMEOUT_S = 15
PR_SET_PDEATHSIG = 1
# ONNX's other element types have the same name in Triton.
RENAMED_TYPES = {"float": "fp32", "double": "fp64", "float16": "fp16"}


@contextmanager
def serve(model: Path, settings: dict[str, int]) -> Iterator[tuple[int, str, str]]:
    """Yield the pid and the gRPC and HTTP addresses of a ready Triton, on loopback alone."""
    with tempfile.TemporaryDirectory(prefix="inferd-bench-") as folder:
        models, backends = Path(folder, "models"), Path(folder, "backends")
        _write_model(models / MODEL, model, settings)
        _link_backend(backends / "python")
        port, http_port = _free_port(), _free_port()
        command = [
            TRITON_HOME / "bin" / "tritonserver",
            f"--model-repository={models}",
            f"--backend-directory={backends}",
            f"--grpc-address={HOST}",
            f"--grpc-port={port}",
            f"--http-address={HOST}",
            f"--http-port={http_port}",
            "--allow-metrics=false",
            "--allow-sagemaker=false",
            "--allow-vertex-ai=false",
            "--disable-auto-complete-config",
            "--log-info=false",
        ]
        with (
            Path(folder, "log").open("a+") as log,
            subprocess.Popen(
                command, env=_environment(), stdout=log, stderr=log, preexec_fn=_stop_with_parent
            ) as server,
        ):
            try:
                _wait_until_ready(server, f"{HOST}:{port}")
                yield server.pid, f"{HOST}:{port}", f"{HOST}:{http_port}"
            except Exception:  # Only now is the log worth reading: a healthy one laments the GPU.
                log.seek(0)
                sys.stderr.write(log.read())
                raise
            finally:
                server.terminate()
                try:
                    server.wait(STOP_TIMEOUT_S)
                except subprocess.TimeoutExpired:
                    server.kill()


def _write_model(folder: Path, model: Path, settings: dict[str, int]) -> None:
    version = folder / "1"
    version.mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("triton_model.py"), version / "model.py")
    (version / "model.onnx").symlink_to(model.absolute())
    (folder / "config.pbtxt").write_text("\n".join(_configuration(model, **settings)))


def _configuration(
    model: Path, instances: int, threads: int, batch: int, delay_us: int
) -> Iterator[str]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    yield 'backend: "python"'
    yield f"max_batch_size: {batch}"
    yield f"instance_group {{ kind: KIND_CPU count: {instances} }}"
    yield f'parameters {{ key: "threads" value {{ string_value: "{threads}" }} }}'
    if batch:
        yield f"dynamic_batching {{ max_queue_delay_microseconds: {delay_us} }}"
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    for side, tensors in (("input", session.get_inputs()), ("output", session.get_outputs())):
        for tensor in tensors:
            element = tensor.type.removeprefix("tensor(").removesuffix(")")
            data_type = f"TYPE_{RENAMED_TYPES.get(element, element).upper()}"
            dims = [size if isinstance(size, int) else -1 for size in tensor.shape[bool(batch) :]]
            yield f'{side} {{ name: "{tensor.name}" data_type: {data_type} dims: {dims} }}'


def _link_backend(folder: Path) -> None:
    """Put the Python backend beside the stub that was built for this version of Python."""
    folder.mkdir(parents=True)
    stubs = TRITON_HOME / "python_backend_stubs" / sysconfig.get_python_version()
    for file in (*stubs.iterdir(), *(TRITON_HOME / "backends" / "python").iterdir()):
        (folder / file.name).symlink_to(file)


def _environment() -> dict[str, str]:
    """The stub embeds Python, and has to be told where the interpreter and its packages are."""
    libraries = [sysconfig.get_config_var("LIBDIR"), str(SITE_PACKAGES / "nvidia_pytriton.libs")]
    return os.environ | {
        "LD_LIBRARY_PATH": os.pathsep.join(libraries),
        "ORT_DISABLE_TELEMETRY": "1",
        "PYTHONHOME": sys.base_prefix,
        "TRITON_SITE_PACKAGES": str(SITE_PACKAGES),
    }


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def _stop_with_parent() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)


def _wait_until_ready(server: subprocess.Popen[bytes], address: str) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while server.poll() is None:
        if time.monotonic() > deadline:
            raise BenchmarkError(f"Triton was not ready after {START_TIMEOUT_S} s")
        with suppress(InferenceServerException), InferenceServerClient(address) as client:
            if client.is_model_ready(MODEL, client_timeout=1):
                return
        time.sleep(0.1)
    raise BenchmarkError(f"Triton exited with status {server.returncode} before it was ready")


if __name__ == "__main__":
    with serve(Path(sys.argv[1]), json.loads(sys.argv[2])) as (pid, address, http):
        print(json.dumps({"pid": pid, "tcp": address, "http": http}), flush=True)
        sys.stdin.read()
