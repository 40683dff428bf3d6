"""The counts behind `infer-ctl exec --report`.

Each process keeps a file for each model, and writes it at each call, so even one that is killed
is counted.
"""

import os
import struct
import threading
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from inferd.hook import REPORT_FOLDER

_COUNTS = struct.Struct("=qd")


class Row(NamedTuple):
    model: str
    place: str
    reason: str
    processes: int
    calls: int
    seconds: float


class Tally:
    """Counts the calls to one model in one place. With no report wanted, it does nothing."""

    def __init__(self, model: str, place: str, reason: str = "") -> None:
        self._folder = model and os.environ.get(REPORT_FOLDER)
        self._head = msgspec.json.encode(
            [each.encode(errors="replace") for each in (model, place, reason)]
        )
        self.add(0.0, calls=0)

    def add(self, seconds: float, calls: int = 1) -> None:
        if not self._folder:
            return
        name = f"{os.getpid()}-{threading.get_ident()}-{zlib.crc32(self._head):x}"
        with suppress(OSError):  # The report has been printed, and this process lives on.
            file = os.open(f"{self._folder}/{name}", os.O_RDWR | os.O_CREAT, 0o666)
            try:
                before = _COUNTS.unpack(os.read(file, _COUNTS.size) or bytes(_COUNTS.size))
                os.pwrite(
                    file, _COUNTS.pack(before[0] + calls, before[1] + seconds) + self._head, 0
                )
            finally:
                os.close(file)


def rows(folder: Path) -> list[Row]:
    """The sums over all processes, the model that took longest first."""
    found: dict[bytes, list[tuple[str, int, float]]] = {}
    for file in folder.iterdir():
        if data := file.read_bytes():
            calls, seconds = _COUNTS.unpack_from(data)
            part = file.name.partition("-")[0], calls, seconds
            found.setdefault(data[_COUNTS.size :], []).append(part)
    summed = []
    for head, parts in found.items():
        model, place, reason = (
            each.decode() for each in msgspec.json.decode(head, type=list[bytes])
        )
        processes, calls, seconds = zip(*parts, strict=True)
        summed.append(Row(model, place, reason, len(set(processes)), sum(calls), sum(seconds)))
    return sorted(summed, key=lambda row: -row.seconds)
