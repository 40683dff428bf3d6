"""What a part's own process is told about its device, and how it reports back."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from gpu_kit.results import FAKE
from inferd_daemon.devices import nvml


@dataclass(frozen=True)
class Part:
    name: str
    journal: str
    kind: str
    card: str
    uuid: str
    """Empty unless the device is an NVIDIA GPU."""

    @classmethod
    def current(cls) -> "Part":
        if "GPU_PART" not in os.environ:
            raise SystemExit("run this through `make test-gpu` or `make bench-gpu`")
        told = json.loads(os.environ["GPU_PART"])
        return cls(told["name"], told["journal"], told["kind"], told["card"], told.get("uuid", ""))

    @property
    def provider(self) -> str:
        return self.name if self.name in ("webgpu", "tensorrt") else "cuda"

    @property
    def device(self) -> str:
        return "webgpu" if self.name == "webgpu" else "cuda:0"

    @property
    def is_fake(self) -> bool:
        return self.kind == FAKE

    def memory_used(self) -> int | None:
        """The whole card's, since NVML gives no process's own in a container."""
        return nvml.read(self.uuid).memory_used if self.uuid else None

    def record(self, check: str, outcome: str, **details: object) -> None:
        """Write it at once, so that it outlasts this process. A check's last record counts."""
        with Path(self.journal).open("a") as journal:
            print(json.dumps({check: {"outcome": outcome, **details}}), file=journal)
