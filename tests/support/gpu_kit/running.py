"""Running the parts in turn, each in a process of its own and within its share of the time."""

import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpu_kit import ROOT
from gpu_kit.results import TITLES, Results

Command = Sequence[str | Path]
_PROBE_TIMEOUT = 40
_KEPT_OUTPUT = 6000


@dataclass(frozen=True)
class Suite:
    shares: dict[str, float]
    """The parts in their order, each with the share of the time that earlier ones must leave it."""
    arguments: Callable[[str], Command]
    """Python's arguments for a part."""


def _pytest(part: str) -> Command:
    folder = ROOT / "tests/hardware"
    file = folder / f"test_{part if part in ('facts', 'kernels') else 'providers'}.py"
    flags = ["-p", "pytest_timeout", "-p", "no:cacheprovider", "--timeout=60", "--tb=short", "-v"]
    return ["-m", "pytest", file, f"--confcutdir={folder}", *flags]


SUITES = {
    "test": Suite(
        {"facts": 0.05, "cuda": 0.25, "kernels": 0.12, "webgpu": 0.15, "tensorrt": 0.2}, _pytest
    ),
    "bench": Suite({"cuda": 0.4, "webgpu": 0.4}, lambda _: [ROOT / "benchmarks/gpu.py"]),
}


@dataclass(frozen=True)
class Runner:
    python: Path
    variables: dict[str, str]
    deadline: float

    def run(
        self,
        suite: Suite,
        chosen: list[str],
        extra: list[str],
        results: Results,
        save: Callable[[], None],
    ) -> None:
        """Fill `results` in, saving them as it goes. Each part's program also gets `extra`."""
        results["versions"] = self._probe("versions")
        parts = results["parts"] = {
            name: self._probe(name) for name in suite.shares if name in chosen
        }
        waiting = [name for name, part in parts.items() if "kind" in part]
        total = self._left()
        while waiting:
            save()
            name = waiting.pop(0)
            allowed = self._left() - total * sum(suite.shares[later] for later in waiting)
            print(f"\n{TITLES[name]}, for at most {allowed:.0f} s", flush=True)
            self._run_part(name, parts[name], [*suite.arguments(name), *extra], allowed)

    def _left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    def _probe(self, name: str) -> Results:
        """Each has its own process, since a broken driver can crash or hang whoever asks."""
        try:
            done = subprocess.run(
                [self.python, "-m", "gpu_kit.probe", name],
                env=self.variables,
                capture_output=True,
                text=True,
                timeout=min(_PROBE_TIMEOUT, self._left()),
            )
        except subprocess.TimeoutExpired:
            return {"problem": "the search for its device ran out of time"}
        if done.returncode:
            return {"problem": f"status {done.returncode}: {done.stderr[-_KEPT_OUTPUT:]}"}
        return dict(json.loads(done.stdout.splitlines()[-1]))

    def _run_part(self, name: str, part: Results, arguments: Command, allowed: float) -> None:
        with tempfile.TemporaryDirectory(prefix="gpu-") as folder:
            journal, errors = Path(folder, "journal"), Path(folder, "errors")
            journal.touch()
            told = json.dumps({"name": name, "journal": str(journal)} | part)
            own = part.get("variables", {}) | {"GPU_PART": told, "TMPDIR": folder}
            with errors.open("w") as stderr:
                process = subprocess.Popen(
                    [self.python, *arguments],
                    env=self.variables | own,
                    cwd=ROOT,
                    stderr=stderr,
                    start_new_session=True,
                )
            problem = "it was interrupted"
            try:
                status = process.wait(allowed)
                problem = f"it ended with status {status}" if status else ""
            except subprocess.TimeoutExpired:
                problem = f"it was stopped after its {allowed:.0f} s"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                _collect(part, Path(folder), problem)


def _collect(part: Results, folder: Path, problem: str) -> None:
    """Take what a part's process left, however it ended."""
    part["checks"] = checks = {}
    for line in (folder / "journal").read_text().split("\n")[:-1]:
        checks.update(json.loads(line))
    has_failure = any(check["outcome"] == "failed" for check in checks.values())
    if problem and not (has_failure and problem == "it ended with status 1"):  # As pytest does.
        part["problem"] = problem
        part["logs"] = [_tail(log) for log in folder.glob("inferd-test-*/log")]
    if problem or has_failure:
        part["errors"] = _tail(folder / "errors")


def _tail(path: Path) -> str:
    return path.read_text(errors="replace")[-_KEPT_OUTPUT:]
