"""The `inferd-install-cuda` command, which puts onnxruntime-gpu in onnxruntime's place for good.

The two wheels unpack into one folder, and pip installs `onnxruntime` whenever a package requires it
and no distribution has that name. So a placeholder with no files takes the name.

This file imports only the standard library: it must run in an environment that it is to repair.
"""

import argparse
import base64
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

CPU, GPU = "onnxruntime", "onnxruntime-gpu"
PLACEHOLDER_VERSION = "1.999+placeholder"
"""Above every release, so that no upgrade or lower bound replaces it, and within a `<2`."""

_EXTRA = re.compile(r"""extra\s*==\s*["']([\w.-]+)["']""")
_HAS_CUDA = "import onnxruntime as o; assert 'CUDAExecutionProvider' in o.get_available_providers()"


class InstallFailed(Exception):
    """A failure whose message is for the user."""


def main() -> None:
    arguments = _parser().parse_args()
    try:
        _check_environment()
        with tempfile.TemporaryDirectory(prefix="inferd-cuda-") as folder:
            if arguments.undo:
                _install_cpu(Path(folder))
            else:
                _install_gpu(Path(folder), [] if arguments.no_libraries else ["cuda", "cudnn"])
    except (InstallFailed, OSError) as error:
        sys.exit(f"inferd-install-cuda: {error}")
    except KeyboardInterrupt:
        print("inferd-install-cuda: interrupted; run it again to finish", file=sys.stderr)
        sys.exit(130)
    name = CPU if arguments.undo else GPU
    print(f"{name} {_version(name)} is installed. Restart the daemon, and run `infer-ctl doctor`.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="inferd-install-cuda",
        description="Install what NVIDIA GPUs need into inferd's environment. Upgrades keep it.",
        allow_abbrev=False,
    )
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--no-libraries", action="store_true", help="use the system's CUDA 13 and cuDNN 9"
    )
    choice.add_argument("--undo", action="store_true", help="go back to the plain onnxruntime")
    return parser


def _check_environment() -> None:
    if not _version("inferd"):
        raise InstallFailed(
            f"{sys.executable} is not a Python that has inferd installed; install inferd first"
        )
    if not importlib.util.find_spec("pip"):
        raise InstallFailed(
            f"this environment has no pip; add it with `{sys.executable} -m ensurepip` "
            "or `uv pip install pip`, and run this again"
        )


def _install_gpu(folder: Path, extras: Sequence[str]) -> None:
    """Fetch everything before replacing anything, so that a failed download breaks nothing."""
    bounds, installed = _runtime_bounds(), _version(GPU)
    for_cuda = _requirements(importlib.metadata.distribution("inferd"), ["cuda"], base=False)
    runtime = f"{GPU}[{','.join(extras)}]{bounds}" if extras else GPU + bounds
    placeholder = _write_placeholder(folder, requires=runtime)
    if _version(CPU) in (None, PLACEHOLDER_VERSION) and installed and _has_cuda():
        _pip("install", runtime, *for_cuda)
        _replace(placeholder)
        return
    is_new_enough = installed and _numbers(installed) >= _numbers(bounds)
    wheel = _download(f"{GPU}=={installed}" if is_new_enough else GPU + bounds, folder / "gpu")
    _pip("install", *_wheel_requirements(wheel, extras), *for_cuda)
    # This removes the CPU's files. If it is the last step to finish, pip's next install of inferd
    # brings the GPU's, since the placeholder requires them.
    _replace(placeholder)
    _replace(wheel)
    if not _has_cuda():
        raise InstallFailed(
            f'{GPU} is installed, but `{sys.executable} -c "{_HAS_CUDA}"` fails; '
            "remove any other onnxruntime from PYTHONPATH, and run this again"
        )


def _install_cpu(folder: Path) -> None:
    wheel = _download(CPU + _runtime_bounds(), folder)
    if _version(GPU):
        _pip("uninstall", "--yes", GPU)
    _replace(wheel)


def _version(name: str) -> str | None:
    importlib.invalidate_caches()
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _numbers(version: str) -> list[int]:
    return [int(each) for each in re.findall(r"\d+", version)[:3]]


def _has_cuda() -> bool:
    variables = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-P", "-c", _HAS_CUDA]
    return subprocess.run(command, env=variables, capture_output=True).returncode == 0


def _runtime_bounds() -> str:
    """The versions of onnxruntime that inferd accepts, such as `>=1.32.0`."""
    lines = importlib.metadata.requires("inferd") or []
    return next(line.removeprefix(CPU) for line in lines if re.match(rf"{CPU}[<>=!~]", line))


def _requirements(
    package: importlib.metadata.Distribution, extras: Iterable[str], *, base: bool
) -> list[str]:
    """What a package's extras require and, with `base`, what it always requires.

    Asking pip for `NAME[EXTRA]` would have it look up or install the package itself.
    """
    found = []
    for line in package.requires or []:
        extra = _EXTRA.search(line)
        if extra[1] in extras if extra else base:
            found.append(_EXTRA.sub("python_version >= '3'", line))  # Other markers still count.
    return found


def _wheel_requirements(wheel: Path, extras: Iterable[str]) -> list[str]:
    (package,) = importlib.metadata.distributions(path=[str(wheel)])
    return _requirements(package, extras, base=True)


def _write_placeholder(folder: Path, requires: str) -> Path:
    stem = f"{CPU}-{PLACEHOLDER_VERSION}"
    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: {CPU}\nVersion: {PLACEHOLDER_VERSION}\n"
        f"Summary: Keeps pip from overwriting {GPU}. `inferd-install-cuda --undo` removes it.\n"
        f"Requires-Dist: {requires}\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = ""
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(f"{stem}.dist-info/{name}", text)
            digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode()
            record += f"{stem}.dist-info/{name},sha256={digest.rstrip('=')},{len(text)}\n"
        wheel.writestr(f"{stem}.dist-info/RECORD", f"{record}{stem}.dist-info/RECORD,,\n")
    return path


def _download(requirement: str, folder: Path) -> Path:
    _pip("download", "--no-deps", "--only-binary", ":all:", "--dest", str(folder), requirement)
    return next(folder.glob("*.whl"))


def _replace(wheel: Path) -> None:
    """Install a wheel by its name, or `pip freeze` would give its temporary path."""
    name, version, *_ = wheel.name.split("-")
    source = ("--no-index", "--find-links", wheel.parent.as_uri())
    _pip("install", "--force-reinstall", "--no-deps", *source, f"{name}=={version}")


def _pip(*words: str) -> None:
    command = [sys.executable, "-P", "-m", "pip", "--disable-pip-version-check", *words]
    if subprocess.run(command).returncode:
        raise InstallFailed(
            f"`pip {words[0]}` failed; correct what it reports above, and run this again"
        )


if __name__ == "__main__":
    main()
