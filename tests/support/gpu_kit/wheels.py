"""Filling the folder of wheels, which is the one step that needs a network."""

import re
import subprocess
import sys
import tomllib
from collections.abc import Iterable
from pathlib import Path

from gpu_kit import ROOT

PARTS = ("facts", "webgpu", "cuda", "cuda-libraries", "tensorrt", "kernels")


def fill(folder: Path, parts: list[str], python: str, without: list[str]) -> None:
    """Add the wheels of some parts, except those of the packages in `without`."""
    pip, quiet = [sys.executable, "-m", "pip"], ["--quiet", "--disable-pip-version-check"]
    target = ["--dest", str(folder), "--python-version", python, "--only-binary", ":all:"]
    subprocess.run([*pip, "download", *quiet, *target, *_requirements(parts)], check=True)
    if "tensorrt" in parts:  # It is published as a stub, whose build fetches the wheel.
        target = ["--wheel-dir", str(folder), "--no-deps"]
        subprocess.run([*pip, "wheel", *quiet, *target, "tensorrt-cu13-libs<11"], check=True)
    for wheel in folder.glob("*.whl"):
        if package(wheel.name) in map(normalized, without):
            wheel.unlink()
    sizes = [wheel.stat().st_size for wheel in folder.glob("*.whl")]
    print(f"{folder} has {len(sizes)} wheels for Python {python}: {sum(sizes) / 2**20:.0f} MiB")


def normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def package(wheel: str) -> str:
    return normalized(wheel.partition("-")[0])


def _requirements(parts: Iterable[str]) -> list[str]:
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    usual, extras = config["project"]["dependencies"], config["project"]["optional-dependencies"]
    (runtime,) = [each for each in usual if each.startswith("onnxruntime")]
    bound = runtime.removeprefix("onnxruntime")
    driver = [each for each in extras["cuda"] if not each.startswith("cupti")]
    cuda = [*driver, f"onnxruntime-gpu{bound}"]
    by_part = {
        "facts": driver,
        "webgpu": [runtime, *extras["webgpu"]],
        "cuda": cuda,
        "cuda-libraries": [f"onnxruntime-gpu[cuda,cudnn]{bound}"],
        "tensorrt": cuda,
        "kernels": [*extras["cuda"], "cupti-python<14"],
    }
    tools = ["pip", "pytest", "pytest-timeout", *config["build-system"]["requires"]]
    chosen = [each for part in parts for each in by_part[part]]
    return [*tools, *(each for each in usual if each != runtime), *chosen]
