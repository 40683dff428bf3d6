"""The processor and the memory, as far as this process may use them."""

import math
import os
import platform
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from inferd.errors import InvalidArgument
from inferd.types import CpuFacts
from inferd.units import parse_size

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def query() -> CpuFacts:
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    pairs = (line.partition(":") for line in first.splitlines())
    info = {key.strip(): value.strip() for key, _, value in pairs}
    return CpuFacts(
        name=info.get("model name") or info.get("CPU part", "unknown"),
        architecture=platform.machine(),
        features=tuple(sorted((info.get("flags") or info.get("Features", "")).split())),
        cores=usable_cores(),
        caches=dict(_caches()),
    )


def _caches() -> Iterator[tuple[str, int]]:
    core = Path(f"/sys/devices/system/cpu/cpu{min(os.sched_getaffinity(0))}")
    for cache in sorted(core.glob("cache/index*")):
        with suppress(OSError, InvalidArgument):
            level, kind, size = (
                (cache / name).read_text().strip() for name in ("level", "type", "size")
            )
            yield f"L{level}{'' if kind == 'Unified' else kind[0].lower()}", parse_size(size)


def usable_cores() -> int:
    """The cores in the affinity mask, or fewer under a cgroup's quota."""
    cores = len(os.sched_getaffinity(0))
    quotas = [text.split() for text in _cgroup_values("", "cpu.max")]
    periods = _cgroup_values("cpu", "cpu.cfs_period_us")
    quotas += map(list, zip(_cgroup_values("cpu", "cpu.cfs_quota_us"), periods, strict=False))
    for quota, period in quotas:
        if quota.isdecimal():
            cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def usable_memory() -> int:
    """The machine's memory, or less under a cgroup's limit."""
    limits = [*_cgroup_values("", "memory.max"), *_cgroup_values("", "memory.high")]
    limits += _cgroup_values("memory", "memory.limit_in_bytes")
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *(int(limit) for limit in limits if limit.isdecimal())])


def time_throttled(pid: int) -> float:
    """The seconds for which quotas have held back a process's cgroup and its parents."""
    new = _field("throttled_usec ", _cgroup_values("", "cpu.stat", pid))
    old = _field("throttled_time ", _cgroup_values("cpu", "cpu.stat", pid))
    return sum(new) / 1e6 + sum(old) / 1e9


def time_under_pressure(pid: int) -> float:
    """The seconds for which a task of a process's cgroup, or else of any, has waited for a core."""
    texts = list(_cgroup_values("", "cpu.pressure", pid))
    with suppress(OSError):
        texts.append(Path("/proc/pressure/cpu").read_text())
    return next(_field("total=", texts), 0) / 1e6


def _field(label: str, texts: Iterable[str]) -> Iterator[int]:
    return (int(found[1]) for text in texts if (found := re.search(rf"{label}(\d+)", text)))


def _cgroup_values(controller: str, name: str, pid: int = 0) -> Iterator[str]:
    """Read a file of a process's cgroup and its parents. In v2 the controller is empty."""
    try:
        lines = (Path(f"/proc/{pid}/cgroup") if pid else _MEMBERSHIP).read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            relative = Path(group.lstrip("/"))
            for folder in (relative, *relative.parents):
                try:
                    yield (_CGROUPS / controller / folder / name).read_text().strip()
                except OSError:
                    continue
