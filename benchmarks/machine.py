"""The hardware and the versions that a figure was measured with."""

import os
import platform
import re
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path


@dataclass(frozen=True)
class Machine:
    processor: str
    cpus: int
    versions: dict[str, str]

    @classmethod
    def current(cls, **peers: str) -> "Machine":
        model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        return cls(
            processor=model[1] if model else platform.machine(),
            cpus=len(os.sched_getaffinity(0)),
            versions={
                "Linux": platform.release(),
                "Python": platform.python_version(),
                "inferd": version("inferd"),
                "onnxruntime": version("onnxruntime"),
                **peers,
            },
        )

    def __str__(self) -> str:
        versions = ", ".join(f"{name} {number}" for name, number in self.versions.items())
        return f"{self.processor}, {self.cpus} CPUs; {versions}"
