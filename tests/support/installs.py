"""Environments that cost almost nothing to make, for tests of what pip does to them."""

import csv
import http.server
import os
import subprocess
import sys
import sysconfig
import threading
import venv
import zipfile
from contextlib import contextmanager
from pathlib import Path

from harness import environment


def lend_packages(folder):
    """Fill a folder with the build backend, and with our packages but inferd and onnxruntime."""
    backend = ["install", "--quiet", "--target", folder, "hatchling", "editables"]
    subprocess.run([sys.executable, "-m", "pip", *backend], check=True)
    own = {path.name.split("-")[0] for path in folder.iterdir()}
    withheld = own | {"inferd", "inferd_daemon", "inferd_client", "onnxruntime", "onnxruntime_gpu"}
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if path.name.split("-")[0] not in withheld:
            (folder / path.name).symlink_to(path)
    return folder


@contextmanager
def empty_registry():
    """Gives the address of a registry that has nothing, and the list of what it is asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path.strip("/"))
            self.send_error(404)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


def write_wheel(folder, name, version, files=None, requires=(), extras=()):
    stem = f"{name.replace('-', '_')}-{version}"
    fields = [f"Name: {name}", f"Version: {version}"]
    fields += [f"Requires-Dist: {each}" for each in requires]
    fields += [f"Provides-Extra: {each}" for each in extras]
    files = (files or {}) | {
        f"{stem}.dist-info/METADATA": "\n".join(["Metadata-Version: 2.1", *fields, ""]),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{stem}.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for member, text in files.items():
            wheel.writestr(member, text)
    return path


class Environment:
    """A virtual environment that borrows its dependencies, and whose pip has only `registry`."""

    def __init__(self, folder, borrowed, registry, wheels):
        venv.create(folder, symlinks=True)
        self.folder, self.bin = folder, folder / "bin"
        (self.packages,) = folder.glob("lib/*/site-packages")
        (self.packages / "borrowed.pth").write_text(f"{borrowed}\n")
        ignored = ("PIP_", "PYTHONPATH")
        self.variables = {k: v for k, v in environment().items() if not k.startswith(ignored)} | {
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": registry,
            "PIP_FIND_LINKS": str(wheels),
            "PIP_COMPILE": "0",
            "PIP_NO_BUILD_ISOLATION": "0",  # As pip reads it, this turns isolation off.
            "PIP_NO_CACHE_DIR": "1",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "no_proxy": "127.0.0.1",
        }

    def run(self, name, *words, status=0, **variables):
        done = subprocess.run(
            [self.bin / name, *words],
            cwd=self.folder,
            env=self.variables | variables,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stderr if status else done.stdout

    def python(self, code, **variables):
        return self.run("python", "-c", code, **variables).strip()

    def pip(self, *words):
        return self.run("python", "-m", "pip", *words)

    def files(self, name):
        """The files that pip would delete with a distribution."""
        (record,) = self.packages.glob(f"{name.replace('-', '_')}-*.dist-info/RECORD")
        rows = csv.reader(record.read_text().splitlines())
        return {Path(os.path.normpath(self.packages / row[0])) for row in rows}

    def missing(self, name):
        return {path for path in self.files(name) if not path.exists()}

    def problems(self):
        """The fix for each problem that the doctor finds in what is installed, by its detail."""
        code = """if True:
            from inferd.cli.commands.doctor import software_checks
            for check in software_checks():
                if check.fix and check.name in ("files", "install"):
                    print(check.detail, check.fix, sep="\\t")
        """
        return dict(line.split("\t") for line in self.python(code).splitlines())

    def apply(self, fix):
        self.run("/bin/sh", "-c", fix.split("`")[1])
