"""Running a small model on each of a daemon's devices."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import onnx.parser

from inferd.cli.doctor.check import Check
from inferd.cli.doctor.software import INSTALL_DRIVER
from inferd.client import Client
from inferd.devices import AUTO, NO_DRIVER, Device
from inferd.errors import Error

# On CUDA, one operator needs cuDNN and the other cuBLAS.
_MODEL = """<ir_version: 10, opset_import: ["" : 21]>
doctor (float[1,1,4,4] x, float[1,1,1,1] scale) => (float[1,1,4,4] y) {
    scaled = Conv(x, scale)
    y = MatMul(scaled, x)
}"""
_PATIENCE_SECONDS = 120


def checks(client: Client, also: Sequence[str]) -> Iterator[Check]:
    """`also` names devices to try even if the daemon does not use them."""
    found = {device.device: device for device in client.devices()}
    for name in dict.fromkeys(each for each in (*found, *also) if each != AUTO):
        device = found.get(name) or Device(device=name)
        if name in also or not device.problem:
            yield _try(client, device)
        elif device.problem == NO_DRIVER or (name == "webgpu" and "/dev/dri" in device.problem):
            yield Check(name, "absent", device.problem)
        else:
            yield _problem(name, device.problem)


def _try(client: Client, device: Device) -> Check:
    name, source = f"doctor-{secrets.token_hex(4)}", onnx.parser.parse_model(_MODEL)
    x = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
    feed = {"x": x, "scale": np.full((1, 1, 1, 1), 2, np.float32)}
    try:
        client.load(
            source.SerializeToString(), name, device=device.device, timeout=_PATIENCE_SECONDS
        )
        answer = client.infer(name, feed, timeout=_PATIENCE_SECONDS)["y"]
    except Error as error:
        return _problem(device.device, str(error).removeprefix(f"cannot use {device.device}: "))
    finally:
        with suppress(Error):
            client.remove(name, timeout=_PATIENCE_SECONDS)
    if not np.allclose(answer, 2 * x @ x, rtol=1e-2):
        return _problem(device.device, "a small model gave wrong numbers; check the driver")
    hardware = device.name or next(d.name for d in client.devices() if d.device == device.device)
    return Check(device.device, "ok", f"a small model runs on {hardware}")


def _problem(name: str, message: str) -> Check:
    """An error's message ends with what to do."""
    if message == NO_DRIVER:
        return Check(name, "problem", message, INSTALL_DRIVER)
    detail, _, fix = message.rpartition("; ")
    if detail.startswith(NO_DRIVER):
        fix = f"{INSTALL_DRIVER}; then {fix}"
    return Check(name, "problem", detail, fix) if detail else Check(name, "problem", message)
