"""Makes a state folder of the present format.

    PYTHONPATH=tests/support python tests/states/make.py FOLDER

A release that changes a stored format adds a folder. Those that are here are never made again.
"""

import shutil
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

import small_models
from harness import Daemon
from processes import paused

DISGUISE = """
import os, socket, sys

socket.gethostname = lambda: "example"
os.uname = lambda real=os.uname(): os.uname_result((real[0], "example", "6.1", "", real[4]))
if sys.orig_argv[1].endswith("/inferd"):
    from inferd_daemon.jobs import bodies

    bodies.CHUNK_SIZE = 4096  # So that a small payload gets a file of its own.
"""


def fill(daemon):
    client = daemon.connect()
    client.load(small_models.add(1), "m")
    client.load(small_models.add(2), "m", options={"threads": 1}, pin=True, keep_alive="10m")
    with client.trace():
        for _ in range(3):
            client.infer("m", {"x": [1]})
    client.submit("m", {"x": [1]}, key="small", group="g", version=1).result()
    client.submit("m", {"x": np.arange(1100, dtype=np.float32)}, key="large").result()
    client.submit("m", {"z": [1]}, key="failed").wait()
    with paused(daemon.engine_pid):
        client.submit("m", {"x": [1]}, key="cancelled").cancel()
        client.submit("m", {"x": [5]}, key="queued", priority="high")
        assert daemon.stop() == 0


with tempfile.TemporaryDirectory() as site:
    Path(site, "sitecustomize.py").write_text(DISGUISE)
    with closing(Daemon(env={"PYTHONPATH": site}, drain_timeout=0, max_run_time="1s")) as daemon:
        fill(daemon.start())
        left_out = shutil.ignore_patterns("lock", "scratch")
        shutil.copytree(daemon.state_dir, sys.argv[1], ignore=left_out)
