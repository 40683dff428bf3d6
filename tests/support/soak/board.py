"""What the soak's processes share. It lies in files, so it outlives any of them."""

import json
import time

import numpy as np

ROLES = (
    "steady",
    "lane",
    "mixed",
    "grpc",
    "evictor",
    "submitter",
    "swapper",
    "tracer",
    "talker",
    "reloader",
    "glutton",
    "meddler",
    "borrower",
)
"""One process each. The first is never killed, so that a client's own leaks show."""

TOTALS = (
    "outages",
    "full_disks",
    "swaps_begun",
    "swaps_done",
    "jobs_submitted",
    "traces",
    "sessions",
    "whole_sessions",
    "hungry_calls",
    "failed_changes",
    "temporary_models",
    "stop",
)
"""`outages` and `full_disks` go up as one begins, and again once it is over."""
COLUMNS = ("beat", "steps", "lane", "grpc", "large")


class Board:
    """Each number has one writer at a time."""

    def __init__(self, folder):
        self.folder, path = folder, folder / "board"
        keys = [*TOTALS, *((role, column) for role in ROLES for column in COLUMNS)]
        self._places = {key: place for place, key in enumerate(keys)}
        mode = "r+" if path.exists() else "w+"
        self._numbers = np.memmap(path, np.int64, mode, shape=len(keys)).data

    def __getitem__(self, key):
        return self._numbers[self._places[key]]

    def __setitem__(self, key, number):
        self._numbers[self._places[key]] = number

    def total(self, column):
        return sum(self[role, column] for role in ROLES)

    @property
    def requests(self):
        return self.total("lane") + self.total("grpc")

    def beat(self, role):
        self[role, "beat"] = time.monotonic_ns()

    def silence(self, role):
        return (time.monotonic_ns() - self[role, "beat"]) / 1e9

    def append(self, book, entry):
        """In one write, so a process that is killed leaves a whole line or none."""
        with (self.folder / book).open("ab", buffering=0) as file:
            file.write(json.dumps(entry).encode() + b"\n")

    def read(self, book, start=0):
        """The entries from an offset on, and the offset after them."""
        with (self.folder / book).open("a+b") as file:
            file.seek(start)
            lines, end, _ = file.read().rpartition(b"\n")
        return [json.loads(line) for line in lines.splitlines()], start + len(lines + end)

    def violate(self, kind, detail):
        self.append("violations", f"{kind}: {detail}")

    @property
    def violations(self):
        return self.read("violations")[0]
