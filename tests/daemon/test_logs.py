"""The form of a log line, and what a child process pays for being able to write one."""

import json
import subprocess
import sys

SCRIPT = """
from inferd_daemon import logs
logs.configure("info", "engine")
logs.log.debug("dropped")
logs.log.info("100% loaded", model="m", size=3)
logs.rpc_id.set("r-1")
logs.log.error("a bug", exc_info=ValueError("why"))
"""


def run(script):
    return subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )


def test_a_line_is_json_with_its_fields_its_request_and_its_traceback():
    loaded, bug = map(json.loads, run(SCRIPT).stderr.splitlines())
    assert list(loaded) == ["model", "size", "event", "level", "process", "timestamp"]
    assert list(loaded.values())[:-1] == ["m", 3, "100% loaded", "info", "engine"]
    assert (bug["request_id"], bug["exception"]) == ("r-1", "ValueError: why")


def test_joining_the_daemon_imports_none_of_the_daemons_machinery():
    imports = "import sys, inferd_daemon.ipc.children, inferd_daemon.ipc.commands"
    modules = set(run(f"{imports}; print(*sys.modules)").stdout.split())
    assert not modules & {"asyncio", "hashlib", "numpy", "rich", "ssl", "subprocess"}
