"""Runs inside the machine: takes scripts from its second serial port, and answers there."""

import json
import os
import pwd
import subprocess
import tty
from pathlib import Path

port = os.open("/dev/ttyS1", os.O_RDWR | os.O_NOCTTY)
tty.setraw(port)
Path("/dev/console").write_text("agent: ready\n")
with os.fdopen(port, "rb") as requests, os.fdopen(os.dup(port), "wb") as answers:
    for request in requests:
        script, name = json.loads(request)
        user = pwd.getpwnam(name)
        kept = {key: value for key, value in os.environ.items() if key.startswith(("PIP", "PATH"))}
        done = subprocess.run(
            ["sh", "-ec", script],
            user=user.pw_uid,
            group=user.pw_gid,
            extra_groups=os.getgrouplist(name, user.pw_gid),
            cwd=user.pw_dir,
            env=kept | {"HOME": user.pw_dir, "XDG_RUNTIME_DIR": f"/run/user/{user.pw_uid}"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        printed = done.stdout.decode(errors="replace")
        answers.write(json.dumps([done.returncode, printed]).encode() + b"\n")
        answers.flush()
