"""`make fuzz`. Each target gets a process, and keeps its corpus and its findings in build/fuzz."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from fuzz.targets import TARGETS

parser = argparse.ArgumentParser(prog="fuzz")
parser.add_argument("targets", nargs="*", help=", ".join(TARGETS))
parser.add_argument("--seconds", type=int, default=20, help="for each target")
arguments = parser.parse_args()
if unknown := set(arguments.targets) - set(TARGETS):
    parser.error(f"there is no target {min(unknown)}")

failed = False
for name in arguments.targets or TARGETS:
    folder = Path("build/fuzz", name)
    shutil.rmtree(findings := folder / "findings", ignore_errors=True)
    findings.mkdir(parents=True)
    (corpus := folder / "corpus").mkdir(exist_ok=True)
    for number, seed in enumerate(TARGETS[name].seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    flags = [f"-max_total_time={arguments.seconds}", "-timeout=10", f"-artifact_prefix={findings}/"]
    with (folder / "log").open("w") as log:
        command = [sys.executable, "-m", "fuzz.driver", name, findings, corpus, *flags]
        status = subprocess.run(command, stdout=log, stderr=log).returncode
    found = sorted(findings.iterdir())
    failed |= bool(status or found)
    last = (folder / "log").read_text(errors="replace").splitlines()[-1]
    print(f"{name:<12}{f'see {folder}/log' if status else last}", *found, sep="\n  ", flush=True)
sys.exit(failed)
