"""`infer-ctl doctor`: what is wrong with this machine or its daemon, and how to put it right."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from inferd import address as addresses
from inferd.cli import flags, output
from inferd.cli.doctor import places, software
from inferd.cli.doctor.check import Check
from inferd.client import Client, connect
from inferd.devices import device_name
from inferd.embedding import embedded
from inferd.errors import Error, Unavailable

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


@app.command(epilog=flags.examples("infer-ctl doctor", "infer-ctl doctor --device cuda:0"))
def doctor(
    device: Devices = None, address: flags.Address = None, as_json: flags.Json = False
) -> None:
    """Find what to fix. It checks the install, the socket, the disk and each device.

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
    yield from (installed := list(software.checks()))
    where = addresses.find(address)
    if is_local := isinstance(where, addresses.UnixAddress):
        yield from places.socket(where.path)
    try:
        with connect(address) as client:
            status = client.status()
            yield Check("daemon", "ok", f"inferd {status.version} answers at {where}")
            if is_local and status.state_dir:
                yield places.folder("state", Path(status.state_dir), own=False)
                yield places.folder("cache", Path(status.cache_dir), own=False)
            yield from _devices(client, also)
    except Unavailable as error:
        if address or os.environ.get("INFERD_ADDRESS") or not software.has_daemon():
            detail, _, fix = str(error).partition("; ")
            if not software.has_daemon():
                fix = "start the daemon, or give its address with --address"
            yield Check("daemon", "problem", detail, fix)
        elif any(check.name == "install" and check.fix for check in installed):
            yield Check("daemon", "absent", "none answers, and this install cannot run one")
        else:
            yield Check("daemon", "absent", "none answers, so a private one tries the devices")
            yield from places.default_folders()
            yield from _with_private_daemon(also)


def _with_private_daemon(also: Sequence[str]) -> Iterator[Check]:
    try:
        with embedded(log_level="error") as client:
            yield from _devices(client, also)
    except Error as error:
        yield Check("daemon", "problem", str(error))


def _devices(client: Client, also: Sequence[str]) -> Iterator[Check]:
    from inferd.cli.doctor import trial  # It takes numpy and onnx, which `--help` can do without.

    return trial.checks(client, also)
