"""The servers that are compared, each with one model and on loopback alone."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import inferd
from contenders import MODEL
from failures import BenchmarkError
from triton_env import triton_python


@dataclass(frozen=True)
class Server:
    pid: int
    tcp: str
    local: str = ""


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
def inferd_server(model: Path) -> Iterator[Server]:
    """With its default settings."""
    with (
        tempfile.TemporaryDirectory(prefix="inferd-bench-") as folder,
        inferd.embedded(listen=[f"unix:{folder}/i.sock", "127.0.0.1:0"]) as client,
    ):
        client.load(model, name=MODEL)
        status = client.status()
        yield Server(status.pid, tcp=status.addresses[1], local=status.addresses[0])


@contextmanager
def triton_server(model: Path, settings: TritonSettings) -> Iterator[Server]:
    launcher = Path(__file__).with_name("triton_server.py")
    with subprocess.Popen(
        [triton_python(), launcher, model, json.dumps(asdict(settings))],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        assert process.stdout
        if not (ready := process.stdout.readline()):
            raise BenchmarkError("Triton did not start; see its messages above")
        yield Server(**json.loads(ready))
