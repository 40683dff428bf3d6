"""`make soak`. It prints its figures, and exits with 1 after a violation."""

import argparse
import sys

from inferd.units import parse_size
from soak.gauges import Reading
from soak.run import Soak

parser = argparse.ArgumentParser(prog="soak")
parser.add_argument("--kills", type=int, default=200)
parser.add_argument("--requests", type=int, default=1_000_000)
parser.add_argument("--memory", type=parse_size, default="16MB", help="allowed growth")
parser.add_argument("--descriptors", type=int, default=64, help="allowed growth")
arguments = parser.parse_args()

soak = Soak(arguments.kills, arguments.requests, Reading(arguments.memory, arguments.descriptors))
violations = soak.run()
for name, figure in soak.figures.items():
    print(f"{name:<19}{figure}")
print(*violations[:20] or ["no violation"], sep="\n")
sys.exit(bool(violations))
