"""An emulated Debian with real systemd and no network. `make test-systemd` builds its parts."""

import json
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

from harness import wait_until

ROOT = Path(__file__).parents[3]
BUILD = ROOT / "build/vm"
PATIENCE = 1800

_AGENT = """\
[Unit]
After=multi-user.target
[Service]
Environment=PIP_NO_INDEX=1 PIP_FIND_LINKS=/srv/wheels
ExecStart=/usr/bin/python3 /srv/inferd/tests/support/vm/agent.py
"""


class Machine:
    def __init__(self, port):
        self._port = port

    def __call__(self, script, user="root", status=0):
        """Run a shell script, check its exit status, and return all that it printed."""
        with socket.socket(socket.AF_UNIX) as line:
            line.settimeout(PATIENCE)
            line.connect(str(self._port))
            line.sendall(json.dumps([script, user]).encode() + b"\n")
            with line.makefile() as answers:
                returned, printed = json.loads(answers.readline())
        assert status in (returned, None), printed
        return printed.strip()


@contextmanager
def boot(folder):
    """A machine with this checkout in /srv/inferd. Its console goes to build/vm/console.log."""
    disk, port, console = _disk(folder), folder / "port", BUILD / "console.log"
    console.write_text("")
    command = [
        *("qemu-system-x86_64", "-accel", "tcg", "-cpu", "max", "-smp", "1", "-m", "3G"),
        *("-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"),
        *("-kernel", BUILD / "base/vmlinuz", "-initrd", BUILD / "base/initrd.img"),
        *("-append", "root=/dev/vda rw console=ttyS0 mitigations=off systemd.wants=agent.service"),
        *("-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"),
        *("-serial", f"file:{console}", "-serial", f"unix:{port},server=on,wait=off"),
    ]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as qemu:
        try:
            wait_until(
                lambda: qemu.poll() is not None or b"agent: ready" in console.read_bytes(), PATIENCE
            )
            yield Machine(port)
        finally:
            qemu.kill()
            disk.unlink()


def _disk(folder):
    root, disk = folder / "root", folder / "disk"
    subprocess.run(["cp", "--archive", BUILD / "base", root], check=True)
    shutil.copytree(BUILD / "wheels", root / "srv/wheels")
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "-z"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (copy := root / "srv/inferd" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy)
    (root / "etc/systemd/system/agent.service").write_text(_AGENT)
    subprocess.run(["mkfs.ext4", "-q", "-d", root, disk, "6G"], check=True)
    shutil.rmtree(root)
    return disk
