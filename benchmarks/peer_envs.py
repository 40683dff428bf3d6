"""The peers' own virtual environments: their pins on protobuf and numpy conflict with ours."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path

from failures import BenchmarkError

SERVER_VERSION = "2.51"  # The server inside the pinned nvidia-pytriton wheel.

# The versions that onnxruntime supports and the wheel has a backend stub for, best first.
# On 3.13, pip has to compile the old numpy that Triton pins.
PYTHON_VERSIONS = ("3.12", "3.11", "3.13")

# Prints an interpreter's version if Triton can embed it and it can create an environment.
PROBE = """
import ensurepip, os, sysconfig
folder, library = sysconfig.get_config_vars("LIBDIR", "INSTSONAME")
if ".so" in library and os.path.exists(os.path.join(folder, library)):
    print(sysconfig.get_config_var("LDVERSION"))
"""


def triton_python() -> Path:
    return _environment("triton", _find_python)


def infinity_python() -> Path:
    return _environment("infinity", lambda: sys.executable)


def kserve_python() -> Path:
    return _environment("kserve", lambda: sys.executable)


def check_out(commit: str, folder: str) -> dict[str, str]:
    """Put an earlier inferd in a folder, and give the variables with which a daemon is that one."""
    root = Path(__file__).parent.parent
    archive = subprocess.check_output(["git", "-C", root, "archive", commit, "client", "daemon"])
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
    return {"PYTHONPATH": f"{folder}/client:{folder}/daemon"}


def _environment(peer: str, find_python: Callable[[], str]) -> Path:
    """Its interpreter. Installs it on first use and whenever the pins change."""
    requirements = Path(__file__).resolve().with_name(f"{peer}-requirements.txt")
    folder = requirements.parent.parent / f".venv-{peer}"
    python, stamp = folder / "bin" / "python", folder / ".installed"
    onnxruntime = f"onnxruntime=={version('onnxruntime')}"
    pins = f"{requirements.read_text()}{onnxruntime}\n"
    if python.exists() and stamp.exists() and stamp.read_text() == pins:
        return python

    base = find_python()
    print(f"Installing {folder.name} with {base}", file=sys.stderr)
    pip_install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    try:
        subprocess.run([base, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([*pip_install, "--requirement", requirements, onnxruntime], check=True)
    except subprocess.CalledProcessError as error:
        raise BenchmarkError(f"cannot install {folder.name}; see the messages above") from error
    stamp.write_text(pins)
    return python


def _find_python() -> str:
    chosen = os.environ.get("TRITON_PYTHON")
    usable = {_embeddable_version(each): each for each in ([chosen] if chosen else _candidates())}
    for wanted in PYTHON_VERSIONS:
        if wanted in usable:
            return usable[wanted]
    problem = f"TRITON_PYTHON={chosen} is not one" if chosen else "none was found"
    raise BenchmarkError(
        f"Triton needs a Python ({', '.join(sorted(PYTHON_VERSIONS))}) with a shared libpython and "
        f"venv, but {problem}; install one (`apt install python3-venv libpython3-dev` or "
        "`pyenv install 3.12`) and name it in TRITON_PYTHON"
    )


def _candidates() -> Iterator[str]:
    """Interpreters to try. Of two with the same version, the later one wins."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for wanted in PYTHON_VERSIONS:
        yield from map(str, sorted(pyenv.glob(f"versions/{wanted}.*/bin/python")))
        if on_path := shutil.which(f"python{wanted}"):
            yield on_path
    yield sys.executable


def _embeddable_version(python: str) -> str | None:
    try:
        probe = subprocess.run([python, "-c", PROBE], capture_output=True, text=True, check=False)
    except OSError:
        return None
    return probe.stdout.strip() or None
