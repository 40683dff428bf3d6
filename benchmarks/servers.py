"""The servers that are compared, each with one model and on loopback alone."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import inferd
from contenders import MODEL
from failures import BenchmarkError
from peer_envs import infinity_python, kserve_python, triton_python


@dataclass(frozen=True)
class Server:
    pid: int
    tcp: str = ""
    local: str = ""
    http: str = ""


@dataclass(frozen=True)
class TritonSettings:
    instances: int = 1
    threads: int = 0
    batch: int = 0
    delay_us: int = 0

    def __str__(self) -> str:
        changed = [f"{key} {n}" for key, n in asdict(self).items() if n != getattr(type(self), key)]
        return ", ".join(changed) or "defaults"


@contextmanager
def inferd_server(model: Path, *, with_http: bool = False) -> Iterator[Server]:
    """With its default settings."""
    http = {"http": "127.0.0.1:0"} if with_http else {}
    with (
        tempfile.TemporaryDirectory(prefix="inferd-bench-") as folder,
        inferd.embedded(listen=[f"unix:{folder}/i.sock", "127.0.0.1:0"], **http) as client,
    ):
        client.load(model, name=MODEL)
        status = client.status()
        yield Server(status.pid, *status.addresses[::-1], status.http_url.removeprefix("http://"))


def triton_server(model: Path, settings: TritonSettings) -> AbstractContextManager[Server]:
    return _peer(triton_python(), "triton_server.py", model, json.dumps(asdict(settings)))


def infinity_server(folder: Path, flags: list[str]) -> AbstractContextManager[Server]:
    return _peer(infinity_python(), "infinity_server.py", folder, *flags)


def kserve_server(model: Path) -> AbstractContextManager[Server]:
    return _peer(kserve_python(), "kserve_server.py", model)


@contextmanager
def _peer(python: Path, launcher: str, *arguments: Path | str) -> Iterator[Server]:
    """The launcher says where it listens, and stops when its input closes."""
    with subprocess.Popen(
        [python, Path(__file__).with_name(launcher), *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        assert process.stdout
        if not (ready := process.stdout.readline()):
            raise BenchmarkError(f"{launcher} did not start; see its messages above")
        yield Server(**json.loads(ready))
