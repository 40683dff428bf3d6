"""The results file, and the table that the docs make of those that are committed."""

import json
import re
import socket
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from gpu_kit import ROOT

HARDWARE, SOFTWARE, FAKE = "hardware", "software adapter", "fake driver"
TITLES = {
    "facts": "Device facts and NVML",
    "cuda": "CUDA",
    "kernels": "Kernel times",
    "webgpu": "WebGPU",
    "tensorrt": "TensorRT",
}
PAGE, COMMITTED = ROOT / "docs/gpu-testing.md", ROOT / "docs/gpu-results"
Results = dict[str, Any]

_TABLE = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)
_GOOD = {"passed", "skipped", "met"}


def save(results: Results, path: Path) -> None:
    """Write them without what names this machine, so that the file can be committed."""
    text = json.dumps(results, indent=1)
    for folder, name in ((ROOT, "."), (sys.base_prefix, "PYTHON"), (Path.home(), "~")):
        text = re.sub(rf"{re.escape(str(folder))}(?=/)", name, text)
    text = re.sub(rf'(?<=\\"){re.escape(socket.gethostname())}(?=\\")', "HOST", text)
    text = re.sub(r"\b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b", "UUID", text)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n")


def succeeded(results: Results) -> bool:
    """Whether something ran on a device, and nothing went wrong."""
    parts = results["parts"].values()
    outcomes = {check["outcome"] for part in parts for check in part.get("checks", {}).values()}
    has_problem = any("problem" in each for each in (results, *parts))
    return bool(outcomes - {"skipped"}) and outcomes <= _GOOD and not has_problem


def device(part: Results) -> str:
    if "kind" not in part:
        return "Nothing"
    card = f"{part['card']}, driver {part['driver']}"
    return card if part["kind"] == HARDWARE else f"**No GPU**: a {part['kind']} ({card})"


def verdict(part: Results) -> str:
    if "missing" in part:
        return f"Not run: it needs {part['missing']}"
    counts = Counter(check["outcome"] for check in part.get("checks", {}).values())
    words = [f"{count} {outcome}" for outcome, count in sorted(counts.items())]
    return ", ".join(words + ["did not finish"] * ("problem" in part)) or "Not reached"


def page_with_table(page: str, folder: Path = COMMITTED) -> str:
    lines = []
    for path in sorted(folder.glob("*.json")):
        results = json.loads(path.read_text())
        versions = ", ".join(f"{name} {number}" for name, number in results["versions"].items())
        link = f"[{path.stem}]({COMMITTED.name}/{path.name})"
        lines += ["", f"{link}: `{results['command']}` on {results['date']}, with {versions}.", ""]
        lines += ["| Part | Ran on | Result |", "|---|---|---|"]
        for name, part in results["parts"].items():
            lines.append(f"| {TITLES[name]} | {device(part)} | {verdict(part)} |")
    return _TABLE.sub(lambda _: "\n".join([*lines, "", ""]), page)
