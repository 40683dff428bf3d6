"""Compare the time of one call through inferd, through Triton and in process.

Exits with status 1 if inferd misses its target.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from contenders import CONTENDERS, IN_PROCESS, LANE, TRITON
from failures import BenchmarkError, WorkloadUnavailable, run
from machine import Machine
from triton_env import SERVER_VERSION, triton_python
from turns import Latency, take_turns
from workloads import WORKLOADS

TARGET_WORKLOAD = "relu"
TARGET_SPEEDUP = 8

console = Console(highlight=False)


@dataclass(frozen=True)
class Result:
    title: str
    contenders: dict[str, Latency]

    def ratio(self, slower: str, faster: str) -> float:
        return self.contenders[slower].p50_us / self.contenders[faster].p50_us


@dataclass(frozen=True)
class Verdict:
    required: float
    measured: float
    met: bool


def main() -> int:
    arguments = parse_arguments()
    results = measure(arguments.only or list(WORKLOADS), arguments.rounds)
    machine, verdict = Machine.current(Triton=f"{SERVER_VERSION} (Python backend)"), judge(results)

    console.print(tabulate(results))
    console.print(str(machine), style="dim", markup=False, soft_wrap=True)
    console.print(describe(verdict), soft_wrap=True)
    if arguments.json:
        report = {
            "machine": machine,
            "rounds": arguments.rounds,
            "workloads": results,
            "target": verdict,
        }
        arguments.json.write_text(json.dumps(report, default=asdict, indent=2) + "\n")
    return 1 if verdict and not verdict.met else 0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=WORKLOADS, help="run this workload only")
    parser.add_argument("--rounds", type=int, default=8, metavar="N", help="turns per contender")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {arguments.rounds}")
    return arguments


def measure(names: list[str], rounds: int) -> dict[str, Result]:
    pythons = dict.fromkeys(CONTENDERS, Path(sys.executable)) | {TRITON: triton_python()}
    results = {}
    with tempfile.TemporaryDirectory(prefix="inferd-bench-") as folder:
        for name in names:
            try:
                workload = WORKLOADS[name](Path(folder))
            except WorkloadUnavailable as error:
                print(f"Skipping {name}: {error}", file=sys.stderr)
                continue
            print(f"Measuring {workload.title}", file=sys.stderr)
            results[name] = Result(workload.title, take_turns(workload, pythons, rounds))
    if not results:
        raise BenchmarkError("every workload was skipped")
    return results


def judge(results: dict[str, Result]) -> Verdict | None:
    if TARGET_WORKLOAD not in results:
        return None
    speedup = results[TARGET_WORKLOAD].ratio(TRITON, LANE)
    return Verdict(TARGET_SPEEDUP, speedup, met=speedup >= TARGET_SPEEDUP)


def tabulate(results: dict[str, Result]) -> Table:
    table = Table("", box=box.SIMPLE_HEAD)
    for heading in ("p50\nµs", "p99\nµs", "speed vs\nTriton", "time vs\nin process"):
        table.add_column(heading, justify="right")
    for result in results.values():
        table.add_row(Text(result.title, style="bold"))
        for contender, latency in result.contenders.items():
            table.add_row(
                f"  {contender}",
                f"{latency.p50_us:,.1f}",
                f"{latency.p99_us:,.1f}",
                f"{result.ratio(TRITON, contender):.2f}x",
                f"{result.ratio(contender, IN_PROCESS):.2f}x",
                style="cyan" if contender == LANE else None,
            )
        table.add_section()
    return table


def describe(verdict: Verdict | None) -> str:
    if verdict is None:
        return f"Target not checked: it needs the {TARGET_WORKLOAD} workload."
    outcome = "[bold green]met[/]" if verdict.met else "[bold red]missed[/]"
    return (
        f"Target {outcome}: a local Relu call is {verdict.measured:.2f} times as fast as Triton's "
        f"at the median (at least {verdict.required} required)."
    )


if __name__ == "__main__":
    run(main)
