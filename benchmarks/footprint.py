"""What inferd costs when it has nothing to do, and how long it takes to ask how it is."""

import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from inferd.units import format_duration, format_size
from scorecard import Figure, Section, announce, at_most, met_if
from servers import Server, TritonSettings, inferd_server, triton_server
from turns import turn
from worker import start_worker
from workloads import Workload

_MOST_CPU = 0.005


def at_rest(workload: Workload, rounds: int) -> Iterator[Section]:
    announce("idle servers")
    with (
        inferd_server(workload.model) as ours,
        triton_server(workload.model, TritonSettings()) as peer,
    ):
        for client, address in (("inferd", ours.local), ("tritonclient", peer.tcp)):
            with start_worker(client, address, workload.feed) as worker:
                turn([worker], 0)
                turn([worker], 0.5)
        wait_for_compilers(ours)
        yield _idle(ours, peer, seconds=2 * rounds)
        yield _status(ours, 2 * rounds)


def wait_for_compilers(server: Server) -> None:
    """They leave a few seconds after their work, which leaves the daemon and its engine."""
    while len(_family(server.pid)) > 2:
        time.sleep(0.1)


def private_memory(server: Server) -> int:
    """What no file backs, with the whole of what it shares with its clients."""
    return _total(server.pid, "status", "RssAnon") + _total(server.pid, "status", "RssShmem")


def pss(pid: int) -> int:
    """That of a process and its descendants."""
    return _total(pid, "smaps_rollup", "Pss")


def _idle(ours: Server, peer: Server, seconds: float) -> Section:
    before = _cpu_seconds(ours), _cpu_seconds(peer)
    time.sleep(seconds)
    mine, theirs = (
        (_cpu_seconds(s) - t) / seconds for s, t in zip((ours, peer), before, strict=True)
    )
    memory = pss(ours.pid), pss(peer.pid)
    return Section(
        "Idle, with MiniLM warm",
        [
            Figure(
                "inferd, share of a core",
                mine,
                f"{mine:.2%}",
                "under 0.5%",
                met_if(mine < _MOST_CPU),
            ),
            Figure("Triton, share of a core", theirs, f"{theirs:.2%}"),
            Figure("inferd, PSS", memory[0], format_size(memory[0])),
            Figure("Triton, PSS", memory[1], format_size(memory[1])),
            at_most("PSS against Triton's", memory[0] / memory[1], 1),
        ],
    )


def _status(server: Server, rounds: int) -> Section:
    announce("infer-ctl status")
    commands = {
        "infer-ctl status": [
            Path(sys.executable).with_name("infer-ctl"),
            "status",
            "--address",
            server.local,
        ],
        "import grpc, numpy": [sys.executable, "-c", "import grpc, numpy"],
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            start = time.perf_counter()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            times[name].append(time.perf_counter() - start)
    ours, floor = medians = [statistics.median(each) for each in times.values()]
    rows = [Figure(name, t, format_duration(t)) for name, t in zip(commands, medians, strict=True)]
    return Section("Starting a command", [*rows, at_most("their ratio", ours / floor, 2)])


def _family(pid: int) -> list[int]:
    found = [pid]
    for task in Path(f"/proc/{pid}/task").glob("*"):
        with suppress(OSError):
            found += [
                n for child in (task / "children").read_text().split() for n in _family(int(child))
            ]
    return found


def _cpu_seconds(server: Server) -> float:
    tasks = (task for pid in _family(server.pid) for task in Path(f"/proc/{pid}/task").iterdir())
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def _total(pid: int, file: str, field: str) -> int:
    texts = (Path(f"/proc/{each}/{file}").read_text() for each in _family(pid))
    return sum(
        int(size) << 10 for t in texts for size in re.findall(rf"^{field}:\s+(\d+)", t, re.M)
    )
