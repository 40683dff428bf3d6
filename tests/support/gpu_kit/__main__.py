"""The commands behind `make gpu-wheels`, `make test-gpu` and `make bench-gpu`."""

import argparse
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from datetime import UTC, datetime
from pathlib import Path

from gpu_kit import ROOT, environment, rehearsal, results, wheels
from gpu_kit.running import SUITES, Runner


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu_kit", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    folder = argparse.ArgumentParser(add_help=False)
    folder.add_argument("--wheels", type=Path, default=ROOT / "build/gpu-wheels", metavar="FOLDER")

    fill = commands.add_parser("wheels", parents=[folder], help="fill the folder of wheels")
    fill.add_argument("--parts", nargs="+", choices=wheels.PARTS, default=["facts", "webgpu"])
    fill.add_argument("--python", default="{}.{}".format(*sys.version_info), metavar="VERSION")
    fill.add_argument("--without", nargs="+", default=[], metavar="PACKAGE")
    for name, suite in SUITES.items():
        run = commands.add_parser(name, parents=[folder], help=f"do what `make {name}-gpu` does")
        run.add_argument("--parts", nargs="+", choices=suite.shares, default=list(suite.shares))
        run.add_argument("--results", type=Path, default=ROOT / f"build/{name}-gpu.json")
        run.add_argument("--seconds", type=float, default=460, help="the limit for the whole run")
        run.add_argument("--rehearse", action="store_true", help="use no GPU, but stand-ins")
        run.add_argument("extra", nargs="*", help="after --, arguments for pytest or the benchmark")
    commands.add_parser("table", help="fill the docs' table from the committed results")

    arguments = parser.parse_args()
    if arguments.command == "table":
        results.PAGE.write_text(results.page_with_table(results.PAGE.read_text()))
    elif arguments.command == "wheels":
        try:
            wheels.fill(arguments.wheels, arguments.parts, arguments.python, arguments.without)
        except subprocess.CalledProcessError as error:
            return error.returncode  # pip has said why.
    elif not arguments.wheels.is_dir():
        sys.exit(
            f"error: there is no folder of wheels at {arguments.wheels}; make it on a machine with "
            f"a network, with `make gpu-wheels FLAGS='--python {fill.get_default('python')}'`"
        )
    else:
        return _run(arguments)
    return 0


def _run(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    start, name = time.monotonic(), arguments.command
    found: results.Results = {
        "command": f"make {name}-gpu" + " FLAGS=--rehearse" * arguments.rehearse,
        "date": str(datetime.now(UTC).date()),
        "versions": {},
        "parts": {},
    }

    def save() -> None:
        results.save(found, arguments.results)

    try:
        print("Installing", flush=True)
        folder = ROOT / f".venv-{name}-gpu"
        python = environment.make(folder, arguments.wheels.resolve(), arguments.seconds / 3)
        usual = environment.variables()
        with rehearsal.stand_ins(usual) if arguments.rehearse else nullcontext(usual) as variables:
            runner = Runner(python, variables, start + arguments.seconds)
            runner.run(SUITES[name], arguments.parts, arguments.extra, found, save)
    except (subprocess.SubprocessError, OSError) as error:
        found["problem"] = f"{error}\n{getattr(error, 'stderr', None) or ''}"
    except KeyboardInterrupt:
        found["problem"] = "the run was interrupted"
    finally:
        save()

    print()
    for key, part in found["parts"].items():
        where = f". {results.device(part).replace('**', '')}" if "kind" in part else ""
        print(f"{results.TITLES[key]}: {results.verdict(part)}{where}")
    for each in (*found["parts"].values(), found):
        if "problem" in each:
            print(f"error: {each['problem']}", each.get("errors", ""), sep="\n")
    if not any(part.get("checks") for part in found["parts"].values()):
        print("error: nothing ran on any device")
    print(f"It took {time.monotonic() - start:.0f} s. The results are in {arguments.results}")
    return 0 if results.succeeded(found) else 1


sys.exit(main())
