"""`infer-ctl doctor`: what is wrong with this machine or its daemon, and how to put it right."""

import ctypes
import grp
import importlib.metadata
import importlib.util
import json
import os
import re
import secrets
import shlex
import shutil
import site
import stat
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import onnx.parser
import typer
from msgspec import Struct

from inferd.cli import flags, output
from inferd.client.blocking import Client, connect
from inferd.client.embedding import embedded
from inferd.errors import Error, Unavailable
from inferd.transport import addresses
from inferd.types import AUTO, NO_DRIVER, Device, device_name
from inferd.units import format_size
from inferd.version import __version__

INSTALL_DRIVER = "install NVIDIA's driver; in a container, pass the GPU in"

_RUNTIMES = ("onnxruntime", "onnxruntime-gpu")
_FOR_CUDA = ("onnxruntime-gpu", "cuda-bindings", "nvtx")
_PLACEHOLDER = "+placeholder"
"""Ends the version of the empty `onnxruntime` that `inferd-install-cuda` installs."""
_PYTHON = shlex.quote(sys.executable)
_INSTALL_CUDA = (
    f"run `{_PYTHON} -m inferd_daemon.install_cuda`, with --no-libraries if the system has CUDA"
)
_NVIDIA, _DISPLAY = "0x10de", "0x03"

_LEAST_FREE = 10**9

# On CUDA, one operator needs cuDNN and the other cuBLAS.
_MODEL = """<ir_version: 10, opset_import: ["" : 21]>
doctor (float[1,1,4,4] x, float[1,1,1,1] scale) => (float[1,1,4,4] y) {
    scaled = Conv(x, scale)
    y = MatMul(scaled, x)
}"""
_TIMEOUT_SECONDS = 120

app = typer.Typer()

Devices = Annotated[
    list[str] | None,
    typer.Option(
        "--device",
        metavar="DEVICE",
        parser=flags.usage(device_name),
        help="Try this device even if it is not in use. Repeatable.",
    ),
]


class Check(Struct, frozen=True):
    name: str
    result: Literal["ok", "absent", "problem"]
    """`absent` means that there was nothing to check, which is not a problem."""
    detail: str
    fix: str = ""


@app.command(epilog=flags.examples("infer-ctl doctor", "infer-ctl doctor --device cuda:0"))
def doctor(
    device: Devices = None, address: flags.Address = None, as_json: flags.Json = False
) -> None:
    """Check the install, the socket, the disk and each device.

    With no daemon running, it starts a private one. It exits with 1 if it finds a problem.
    """
    checks = []
    for check in _checks(address, device or []):
        checks.append(check)
        if not as_json:
            output.line(f"{check.result:<8} {check.name:<10} {check.detail}")
            if check.fix:
                output.line(f"{'':<19} fix: {check.fix}")
    problems = sum(check.result == "problem" for check in checks)
    summary = f"Found {output.count(problems, 'problem')}" if problems else "Found no problem"
    output.result({"ok": not problems, "checks": checks}, summary, as_json)
    if problems:
        raise typer.Exit(1)


def _checks(address: str | None, also: Sequence[str]) -> Iterator[Check]:
    yield from (installed := list(software_checks()))
    where = addresses.find(address)
    if is_local := isinstance(where, addresses.UnixAddress):
        yield from _check_socket(where.path)
    try:
        with connect(address) as client:
            status = client.status()
            yield Check("daemon", "ok", f"inferd {status.version} answers at {where}")
            for remark in filter(None, [*status.problems, *(d.warning for d in status.disks)]):
                detail, _, fix = remark.rpartition("; ")
                yield Check("storage", "problem", detail, fix)
            for name, why in status.failed_models.items():
                fix = "correct its entry in the config or the repository, and reload the daemon"
                yield Check("models", "problem", f"{name} is not loaded: {why}", fix)
            if is_local and status.state_dir:
                yield _check_folder("state", Path(status.state_dir), own=False)
                yield _check_folder("cache", Path(status.cache_dir), own=False)
            yield from daemon_checks(client, also)
    except Unavailable as error:
        if addresses.named(address) or not has_daemon():
            detail, _, fix = str(error).partition("; ")
            if not has_daemon():
                fix = "start the daemon, or give its address with --address"
            yield Check("daemon", "problem", detail, fix)
        elif any(check.name == "install" and check.fix for check in installed):
            yield Check("daemon", "absent", "none answers, and this install cannot run one")
        else:
            yield Check("daemon", "absent", "none answers, so a private one tries the devices")
            yield from default_folders()
            yield from _with_private_daemon(also)


def _with_private_daemon(also: Sequence[str]) -> Iterator[Check]:
    try:
        with embedded(log_level="error") as client:
            yield from daemon_checks(client, also)
    except Error as error:
        yield Check("daemon", "problem", str(error))


def has_daemon() -> bool:
    return importlib.util.find_spec("inferd_daemon") is not None


def software_checks() -> Iterator[Check]:
    """Check the driver and the installed packages, without importing any of them."""
    yield from _deleted_files()
    if not has_daemon():
        yield Check("install", "ok", f"inferd {__version__}, the client alone")
        return
    yield _runtime()
    yield (driver := _driver())
    if driver.result == "ok":
        yield _cuda_packages()


def _deleted_files() -> Iterator[Check]:
    """Find what pip took from one of our two distributions when it removed the other."""
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    for name in ("inferd", "inferd-client"):
        for package in importlib.metadata.distributions(name=name, path=folders):
            recorded = (line.split(",")[0] for line in (package.read_text("RECORD") or "").split())
            shared = (each for each in recorded if re.match(r".*/infer-ctl$|inferd/.*\.py$", each))
            paths = (Path(str(package.locate_file(each))) for each in shared)
            if gone := next((path for path in paths if not path.exists()), None):
                again = f"{_PYTHON} -m pip install --force-reinstall --no-deps {_source(package)}"
                why = f"{gone.resolve()}, which {name} installed, is gone"
                yield Check("files", "problem", why, f"run `{again}`")
                return


def _source(package: importlib.metadata.Distribution) -> str:
    """Where pip installed a package from. Its name would send pip to a registry, which lacks it."""
    if not (origin := json.loads(package.read_text("direct_url.json") or "{}")):
        return "CLONE_OR_WHEEL"
    url = origin["url"]
    if control := origin.get("vcs_info"):
        url = f"{control['vcs']}+{url}@{control['commit_id']}"
    if "subdirectory" in origin:
        url += f"#subdirectory={origin['subdirectory']}"
    return ("--editable " if origin.get("dir_info", {}).get("editable") else "") + shlex.quote(url)


def _runtime() -> Check:
    present = _versions(_RUNTIMES)
    if is_held := present.get("onnxruntime", "").endswith(_PLACEHOLDER):
        del present["onnxruntime"]
    listed = " and ".join(present.values())
    if len(present) > 1:
        why = f"{listed} are both installed, and have overwritten each other's files"
        return Check("install", "problem", why, _INSTALL_CUDA)
    spec = importlib.util.find_spec("onnxruntime")
    if not (spec and spec.origin):  # As after removing one of the two.
        why = f"the files of {listed} are gone" if present else "onnxruntime is not installed"
        again = f"run `{_PYTHON} -m pip install --force-reinstall --no-deps onnxruntime`"
        fix = _INSTALL_CUDA if is_held or "onnxruntime-gpu" in present else again
        return Check("install", "problem", why, fix)
    if "onnxruntime-gpu" in present:
        if not is_held:
            why = f"pip's next install of inferd would overwrite {listed} with onnxruntime"
            return Check("install", "problem", why, _INSTALL_CUDA)
        if _numbers(listed) < _numbers(least := _least_runtime()):  # pip sees only the placeholder.
            why = f"{listed} is older than the {least} that inferd needs"
            return Check("install", "problem", why, _INSTALL_CUDA)
    return Check("install", "ok", f"inferd {__version__}, with {listed or spec.origin}")


def _least_runtime() -> str:
    with suppress(importlib.metadata.PackageNotFoundError):
        for line in importlib.metadata.requires("inferd") or []:
            if bound := re.match(r"onnxruntime\b[^-]*>=([\d.]+)", line):
                return bound[1]
    return "0"


def _numbers(version: str) -> list[int]:
    return [int(each) for each in re.findall(r"\d+", version)]


def _driver() -> Check:
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        if not _has_nvidia_gpu():
            return Check("driver", "absent", "no NVIDIA driver, and no NVIDIA GPU on the PCI bus")
        why = "an NVIDIA GPU is there, but libcuda.so.1 is not"
        return Check("driver", "problem", why, INSTALL_DRIVER)
    major, minor = version.value // 1000, version.value % 1000 // 10
    return Check("driver", "ok", f"NVIDIA's, for CUDA {major}.{minor}")


def _cuda_packages() -> Check:
    """Check the Python packages. CUDA's own libraries are checked by running a model."""
    present = _versions(_FOR_CUDA)
    if missing := [name for name in _FOR_CUDA if name not in present]:
        return Check("libraries", "problem", f"CUDA needs {', '.join(missing)}", _INSTALL_CUDA)
    return Check("libraries", "ok", ", ".join(present.values()))


def _versions(names: tuple[str, ...]) -> dict[str, str]:
    """`NAME VERSION` for each package that is installed."""
    found = {}
    for name in names:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = f"{name} {importlib.metadata.version(name)}"
    return found


def _has_nvidia_gpu() -> bool:
    for device in Path("/sys/bus/pci/devices").glob("*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY):
                return True
    return False


def _check_socket(path: Path) -> Iterator[Check]:
    """Check a socket's type and permissions. Yield nothing if it does not exist."""
    try:
        mode = path.stat().st_mode
    except PermissionError:
        yield _closed(path, _nearest(path))
        return
    except OSError:
        return
    if not stat.S_ISSOCK(mode):
        yield Check("socket", "problem", f"{path} is not a socket", "move it, or change --listen")
    elif not os.access(path, os.W_OK):
        yield _closed(path, path)
    elif mode & stat.S_IWOTH and all(up.stat().st_mode & stat.S_IXOTH for up in path.parents):
        why = f"every user may open {path}, and so control the daemon"
        yield Check("socket", "problem", why, f"run `chmod o-rwx {path}`")
    else:
        yield Check("socket", "ok", f"{path} is {stat.filemode(mode)}, group {_group(path)}")


def _check_folder(name: str, path: Path, *, own: bool) -> Check:
    """Check a folder's free space and, with `own`, that this user can write to it."""
    there, move = _nearest(path), f"choose another --{name}-dir"
    if own and not (there.is_dir() and os.access(there, os.W_OK | os.X_OK)):
        return Check(name, "problem", f"{path} cannot be written", move)
    free = shutil.disk_usage(there).free
    detail = f"{path} has {format_size(free)} free"
    if free < _LEAST_FREE:
        fix = f"free some space, as with `infer-ctl cache prune`, or {move}"
        return Check(name, "problem", detail, fix)
    return Check(name, "ok", detail)


def default_folders() -> Iterator[Check]:
    """Check the folders that a daemon started by this user would use."""
    command = [sys.executable, "-P", "-m", "inferd_daemon.config.folders"]
    done = subprocess.run(command, capture_output=True, text=True, errors="surrogateescape")
    if done.returncode:
        yield Check("settings", "problem", done.stderr.strip().rpartition("\n")[2])
    else:
        for name, path in zip(("state", "cache"), done.stdout.split("\0"), strict=True):
            yield _check_folder(name, Path(path), own=True)


def _closed(path: Path, barrier: Path) -> Check:
    fix = f"run `sudo usermod -aG {_group(barrier)} $USER`, and log in again"
    if barrier.stat().st_gid in (0, os.getgid(), *os.getgroups()):  # That would be no cure.
        fix = f"ask the owner of {barrier} to open it to a group of yours"
    return Check("socket", "problem", f"this user may not open {path}", fix)


def _nearest(path: Path) -> Path:
    """The path, or the closest folder above it that this user can see."""
    return next(each for each in (path, *path.parents) if os.access(each, os.F_OK))


def _group(path: Path) -> str:
    number = path.stat().st_gid
    try:
        return grp.getgrgid(number).gr_name
    except KeyError:
        return str(number)


def daemon_checks(client: Client, also: Sequence[str]) -> Iterator[Check]:
    """`also` names devices to try even if the daemon does not use them."""
    found = {device.device: device for device in client.devices()}
    for name in dict.fromkeys(each for each in (*found, *also) if each != AUTO):
        device = found.get(name) or Device(device=name)
        if name in also or not device.problem:
            yield _run_test_model(client, device)
        elif device.problem == NO_DRIVER or (name == "webgpu" and "/dev/dri" in device.problem):
            yield Check(name, "absent", device.problem)
        else:
            yield _problem(name, device.problem)


def _run_test_model(client: Client, device: Device) -> Check:
    name, source = f"doctor-{secrets.token_hex(4)}", onnx.parser.parse_model(_MODEL)
    x = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
    feed = {"x": x, "scale": np.full((1, 1, 1, 1), 2, np.float32)}
    try:
        client.load(
            source.SerializeToString(), name, device=device.device, timeout=_TIMEOUT_SECONDS
        )
        answer = client.infer(name, feed, timeout=_TIMEOUT_SECONDS)["y"]
    except Error as error:
        return _problem(device.device, str(error).removeprefix(f"cannot use {device.device}: "))
    finally:
        with suppress(Error):
            client.remove(name, timeout=_TIMEOUT_SECONDS)
    if not np.allclose(answer, 2 * x @ x, rtol=1e-2):
        return _problem(device.device, "a small model gave wrong numbers; check the driver")
    hardware = device.name or next(d.name for d in client.devices() if d.device == device.device)
    return Check(device.device, "ok", f"a small model runs on {hardware}")


def _problem(name: str, message: str) -> Check:
    """Make a check from an error's message, whose last clause is the fix."""
    if message == NO_DRIVER:
        return Check(name, "problem", message, INSTALL_DRIVER)
    detail, _, fix = message.rpartition("; ")
    if detail.startswith(NO_DRIVER):
        fix = f"{INSTALL_DRIVER}; then {fix}"
    return Check(name, "problem", detail, fix) if detail else Check(name, "problem", message)
