"""A real HAProxy on the shipped config, in front of real daemons, all on loopback with TLS."""

import csv
import re
import secrets
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import trustme

import inferd
from harness import Daemon, environment, free_port, wait_until

CONFIG = Path(__file__).parents[2] / "deploy/haproxy.cfg"


class Fleet:
    """Three daemons with one config file, which has the given models, and their balancer."""

    def __init__(self, stack, models):
        self.folder = folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lb-")))
        self.token, ca = secrets.token_hex(16), trustme.CA()
        (folder / "token").write_text(self.token)
        ca.cert_pem.write_to_path(folder / "inferd-ca.pem")
        certificate = ca.issue_cert("127.0.0.1", *(f"gpu{n}.example.com" for n in (1, 2, 3)))
        certificate.private_key_and_cert_chain_pem.write_to_path(folder / "inferd.pem")
        self.tls = inferd.Tls(folder / "inferd-ca.pem")
        config = 'token_file = "token"\ntls_cert = "inferd.pem"\ntls_key = "inferd.pem"\n'
        for name, source in models.items():
            (folder / f"{name}.onnx").write_bytes(source)
            config += f'[models.{name}]\nsource = "{name}.onnx"\n'
        (folder / "inferd.toml").write_text(config)

        self.daemons = [stack.enter_context(closing(Daemon())) for _ in range(3)]
        self.addresses = [f"127.0.0.1:{free_port()}" for _ in self.daemons]
        for daemon, address in zip(self.daemons, self.addresses, strict=True):
            daemon.settings |= {
                "config": folder / "inferd.toml",
                "listen": [daemon.address, address],
            }
        with ThreadPoolExecutor() as pool:
            list(pool.map(Daemon.start, self.daemons))

        self.address = f"127.0.0.1:{free_port()}"
        (folder / "haproxy.cfg").write_text(self._config())
        self.haproxy = subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", "haproxy", "-db", "-f", folder / "haproxy.cfg"],
            env=environment(INFERD_HEALTH_TOKEN=self.token),
        )
        stack.callback(self.haproxy.wait)
        stack.callback(self.haproxy.kill)
        wait_until(lambda: self.states("check_status") == ["L7OK"] * 3)

    def connect(self, address=None, **options):
        return inferd.connect(address or self.address, token=self.token, tls=self.tls, **options)

    def tell(self, command):
        with socket.socket(socket.AF_UNIX) as admin:
            admin.connect(str(self.folder / "admin.sock"))
            admin.sendall(f"{command}\n".encode())
            with admin.makefile() as answer:
                return answer.read()

    def states(self, column="status"):
        assert self.haproxy.poll() is None
        with suppress(OSError):
            rows = csv.DictReader(self.tell("show stat").splitlines())
            return [row[column] for row in rows if row["svname"].startswith("gpu")]

    def _config(self):
        """Only the places differ from the shipped file, and the user that it runs as."""
        text = re.sub(r"/(etc|run)/haproxy/", f"{self.folder}/", CONFIG.read_text())
        text = re.sub(r"(?m)^ +(user|group) .*", "", text).replace(" :7070", f" {self.address}")
        for number, address in enumerate(self.addresses, 1):
            text = text.replace(f"gpu{number}.example.com:7070", address)
        return text


@contextmanager
def fleet(**models):
    with ExitStack() as stack:
        yield Fleet(stack, models)
