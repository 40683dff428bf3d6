"""Reading how an engine fares for its cores and its GPU, from the kernel's counters and NVML."""

import os
import re
import time
from collections import defaultdict
from contextlib import suppress
from heapq import nlargest
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from inferd.analysis.history.record import Readings
from inferd_daemon import procfs
from inferd_daemon.devices import cpu, nvml

_TICK = 1 / os.sysconf("SC_CLK_TCK")
_NAMED_PROCESSES = 8
_SHORT_OF_CORES = 0.15
"""From this share of waiting to CPU time, it is worth reading every process's counters."""


class _Counters(NamedTuple):
    time: float
    threads: dict[str, tuple[float, float]]
    """The time that each has run, and has waited for a core."""
    cores: dict[int, tuple[float, float]]
    """The time that each has been busy, and has been stolen."""
    throttled: float
    pressure: float


class Meter:
    """For one engine's process. Each reading covers the time since the last."""

    def __init__(self, pid: int, gpu_uuid: str) -> None:
        self.pid, self._gpu_uuid = pid, gpu_uuid
        self._before = self._counters()
        self._processes: dict[int, float] | None = None

    def read(self, *, has_calls: bool) -> Readings:
        """It may block, for seconds if a GPU is failing. A process that is gone gives nothing."""
        before, self._before = self._before, (now := self._counters())
        seconds = now.time - before.time
        try:
            cores = os.sched_getaffinity(self.pid) & now.cores.keys() & before.cores.keys()
        except OSError:
            return Readings()
        threads = [(own, before.threads.get(id, (0, 0))) for id, own in now.threads.items()]
        running, waiting = (sum(max(a[n] - b[n], 0) for a, b in threads) for n in (0, 1))
        busy, stolen = (sum(now.cores[c][n] - before.cores[c][n] for c in cores) for n in (0, 1))
        is_short = has_calls and waiting > _SHORT_OF_CORES * running
        readings = Readings(
            seconds=seconds,
            cores=len(cores) * seconds,
            engine_cpu=running,
            waiting=waiting,
            throttled=max(now.throttled - before.throttled, 0),
            pressure=max(now.pressure - before.pressure, 0),
            other_cpu=max(busy - running, 0),
            stolen=stolen,
            processes=self._busiest_processes(is_short),
        )
        return self._with_gpu(readings) if self._gpu_uuid and has_calls else readings

    def _with_gpu(self, readings: Readings) -> Readings:
        if (gpu := nvml.read(self._gpu_uuid, {self.pid})).problem:
            return readings
        seconds, others = readings.seconds, (each.name or "unknown" for each in gpu.other_processes)
        return replace(
            readings,
            gpu_seconds=seconds,
            gpu_busy=(gpu.load_percent or 0) / 100 * seconds,
            gpu_throttled=dict.fromkeys(gpu.throttling, seconds),
            gpu_processes=dict.fromkeys(others, seconds),
        )

    def _busiest_processes(self, is_wanted: bool) -> dict[str, float]:
        before, self._processes = self._processes, _process_times() if is_wanted else None
        busiest = defaultdict[str, float](float)
        if before and (now := self._processes):
            used = {pid: own - before.get(pid, 0) for pid, own in now.items() if pid != self.pid}
            for pid in nlargest(_NAMED_PROCESSES, used, used.__getitem__):
                with suppress(OSError):
                    if used[pid] > 0:
                        uid = Path(f"/proc/{pid}").stat().st_uid
                        busiest[procfs.describe(pid, uid)] += used[pid]
        return dict(busiest)

    def _counters(self) -> _Counters:
        threads = {}
        with suppress(OSError):
            for task in Path(f"/proc/{self.pid}/task").iterdir():
                with suppress(OSError, ValueError):
                    running, waiting, _ = map(int, (task / "schedstat").read_bytes().split())
                    threads[task.name] = running / 1e9, waiting / 1e9
        throttled, pressure = cpu.time_throttled(self.pid), cpu.time_under_pressure(self.pid)
        return _Counters(time.monotonic(), threads, _core_times(), throttled, pressure)


def _core_times() -> dict[int, tuple[float, float]]:
    found = {}
    for core, line in re.findall(r"^cpu(\d+) (.*)", Path("/proc/stat").read_text(), re.MULTILINE):
        user, nice, system, _, _, irq, soft_irq, steal, *_ = map(int, line.split())
        found[int(core)] = (user + nice + system + irq + soft_irq) * _TICK, steal * _TICK
    return found


def _process_times() -> dict[int, float]:
    found = {}
    for pid in (int(each.name) for each in Path("/proc").iterdir() if each.name.isdecimal()):
        with suppress(OSError, ValueError):
            user, system = procfs.stat_fields(pid)[11:13]
            found[pid] = (int(user) + int(system)) * _TICK
    return found
