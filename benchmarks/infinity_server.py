"""Serve one model's folder on Infinity, on loopback and with no telemetry, until the input closes.

This runs in Infinity's environment. Its arguments are the folder, and then Infinity's own flags.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

START_TIMEOUT_S = 300

with socket.create_server(("127.0.0.1", 0)) as probe:
    port = probe.getsockname()[1]
with tempfile.TemporaryDirectory(prefix="inferd-bench-") as home:
    variables = {
        "INFINITY_ANONYMOUS_USAGE_STATS": "0",
        "INFINITY_HOME": home,
        "HF_HOME": home,
        "PYTHONWARNINGS": "ignore",
        "DO_NOT_TRACK": "1",
        "ORT_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "1",
    }
    command = [
        *(Path(sys.executable).with_name("infinity_emb"), "v2", "--model-id", ".", *sys.argv[2:]),
        *("--served-model-name", "m", "--engine", "optimum", "--device", "cpu"),
        *("--host", "127.0.0.1", "--port", str(port), "--log-level", "error"),
        *("--url-prefix", "/v1", "--pooling-method", "mean"),
    ]
    # It finds the ONNX file only if the folder is the working one.
    server = subprocess.Popen(
        command, env=os.environ | variables, stdout=sys.stderr, cwd=sys.argv[1]
    )
    try:
        give_up = time.monotonic() + START_TIMEOUT_S
        while server.poll() is None and time.monotonic() < give_up:
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                print(json.dumps({"pid": server.pid, "http": f"127.0.0.1:{port}"}), flush=True)
                sys.stdin.read()
                break
            time.sleep(0.2)
    finally:
        server.kill()
        server.wait()
