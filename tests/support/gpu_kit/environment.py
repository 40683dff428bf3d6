"""A new environment: the folder's wheels, then this Python's other packages, then inferd."""

import csv
import os
import site
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

from gpu_kit import ROOT
from gpu_kit.wheels import normalized, package

RUNTIMES = {"onnxruntime", "onnxruntime-gpu"}
"""They unpack into the same folder, so an environment may have only one."""


def variables() -> dict[str, str]:
    """For the environment's programs, without the caller's settings of Python and inferd."""
    dropped = ("PYTHON", "PYTEST_", "INFERD_", "PIP_")
    return {name: value for name, value in os.environ.items() if not name.startswith(dropped)} | {
        "ORT_DISABLE_TELEMETRY": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "PIP_CONFIG_FILE": os.devnull,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPATH": str(ROOT / "tests/support"),
        "PYTHONUNBUFFERED": "1",
    }


def make(folder: Path, wheels: Path, timeout: float) -> Path:
    """Return its Python. Each step may take `timeout`."""
    venv.create(folder, clear=True, symlinks=True)  # Without pip, which not every Python can add.
    python, (packages,) = folder / "bin/python", folder.glob("lib/python*/site-packages")
    carried = next(wheels.glob("pip-*.whl"), None)
    pip = (
        [python, carried / "pip"] if carried else [sys.executable, "-m", "pip", "--python", python]
    )

    def install(*words: str | Path) -> None:
        flags = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--root-user-action=ignore"]
        subprocess.run(
            [*pip, "install", *flags, *words],
            env=variables(),
            check=True,
            timeout=timeout,
            stderr=subprocess.PIPE,
            text=True,
        )

    names = {package(wheel.name) for wheel in wheels.glob("*.whl")} - {"pip"}
    if "onnxruntime-gpu" in names:
        names.discard("onnxruntime")
    if names:
        install("--find-links", wheels, *sorted(names))
    _borrow(
        packages, names | {"inferd", "inferd-client"} | (RUNTIMES if names & RUNTIMES else set())
    )
    install("--no-build-isolation", ROOT)
    return python


def _borrow(packages: Path, except_for: set[str]) -> None:
    """Link this Python's packages in. onnxruntime looks for CUDA's only beside itself."""
    seen = set(except_for)
    for found in metadata.distributions(path=[site.getusersitepackages(), *site.getsitepackages()]):
        if (name := normalized(found.name or "")) not in seen:
            seen.add(name)
            files = csv.reader((found.read_text("RECORD") or "").splitlines())
            for top in {row[0].partition("/")[0] for row in files if row} - {
                "..",
                "__pycache__",
                "",
            }:
                _link(Path(str(found.locate_file(top))), packages / top)


def _link(source: Path, link: Path) -> None:
    """Folders that several packages share, such as `nvidia`, are merged."""
    if not os.path.lexists(link):
        link.symlink_to(source)
    elif source.is_dir() and not link.is_symlink() and not (link / "__init__.py").exists():
        for child in source.iterdir():
            _link(child, link / child.name)
