"""Many callers at once: against Triton, against ten times as many, and under a flood."""

import time
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

import footprint
from inferd.units import format_duration, format_size
from scorecard import Figure, Section, announce, at_least, at_most, met_if
from servers import Server, TritonSettings, inferd_server, triton_server
from turns import PAUSE_S, Timing, take_turns, turn
from worker import Worker, start_worker
from workloads import Workload

_FEW, _MANY = 8, 80
_TURN_SECONDS = 1.0
_INTERACTIVE_PAUSE = 0.01
_LANE_MEMORY = 1 << 20
"""Its shared memory, as first made, which a thread's stack and buffers come well within."""


def against_triton(workload: Workload, rounds: int, cores: int) -> Section:
    announce(f"{workload.title}, {_FEW} client processes")
    share = max(_FEW // cores, 1)
    candidates = [
        TritonSettings(instances=cores, threads=1, batch=share),
        TritonSettings(instances=cores, threads=1, batch=share, delay_us=5000),
        TritonSettings(batch=_FEW // 2),
        TritonSettings(batch=_FEW, delay_us=5000),
    ]
    with ExitStack() as stack:
        ours = stack.enter_context(inferd_server(workload.model))
        teams = {"inferd": _team(stack, "inferd", ours.local, workload, _FEW)}
        for settings in candidates:
            peer = stack.enter_context(triton_server(workload.model, settings))
            teams[f"Triton: {settings}"] = _team(stack, "tritonclient", peer.tcp, workload, _FEW)
        timings = take_turns(workload, teams, rounds, _TURN_SECONDS)
    mine, *peers = timings.values()
    best = max(peers, key=lambda timing: timing.throughput)
    return Section(
        f"{workload.title}, {_FEW} client processes: calls a second / p99",
        [
            *(_rate(name, timing) for name, timing in timings.items()),
            at_least("throughput against Triton's best", mine.throughput / best.throughput, 1.4),
            at_most("p99 against its p99", mine.p99 / best.p99, 1),
        ],
    )


def under_pressure(workload: Workload, rounds: int) -> Iterator[Section]:
    with inferd_server(workload.model) as server:
        yield _flood(server, workload, rounds)
    with inferd_server(workload.model) as server:
        yield _tenfold(server, workload, rounds)


def _flood(server: Server, workload: Workload, rounds: int) -> Section:
    announce("high-priority calls during a flood")
    batch = {name: np.repeat(array, _FEW, axis=0) for name, array in workload.feed.items()}
    with ExitStack() as stack:
        flood = _team(stack, "inferd, low", server.local, workload, _FEW)
        urgent = _team(stack, "inferd, high", server.local, workload, 1)
        whole = [stack.enter_context(start_worker("inferd", server.local, batch))]
        turn([*flood, *urgent, *whole], 0)
        idle, flooded, batches = [], [], []
        for _ in range(rounds):
            time.sleep(PAUSE_S)
            batches += turn(whole, _TURN_SECONDS / 4)
            idle += turn(urgent, _TURN_SECONDS, _INTERACTIVE_PAUSE)
            for worker in flood:
                worker.order(0, time.monotonic() + 1.4 * _TURN_SECONDS)
            flooded += turn(urgent, _TURN_SECONDS, _INTERACTIVE_PAUSE)
            for worker in flood:
                worker.times()
    quiet, busy, one = Timing.of(idle, 1).p99, Timing.of(flooded, 1).p99, Timing.of(batches, 1).p50
    allowed = 3 * quiet + one
    return Section(
        f"A high-priority caller beside {_FEW} of low priority",
        [
            Figure("p99 when idle", quiet, format_duration(quiet)),
            Figure(f"a batch of {_FEW}, p50", one, format_duration(one)),
            Figure(
                "p99 during the flood",
                busy,
                format_duration(busy),
                f"at most {format_duration(allowed)}",
                met_if(busy <= allowed),
            ),
        ],
    )


def _tenfold(server: Server, workload: Workload, rounds: int) -> Section:
    announce(f"{_MANY} client processes against {_FEW}")
    with ExitStack() as stack:
        few = _team(stack, "inferd", server.local, workload, _FEW)
        turn(few, 0)
        footprint.wait_for_compilers(server)
        turn(few, 2 * _TURN_SECONDS)
        before = footprint.private_memory(server)
        many = few + _team(stack, "inferd", server.local, workload, _MANY - _FEW)
        timings = take_turns(workload, {_FEW: few, _MANY: many}, rounds, 2 * _TURN_SECONDS)
        growth = (footprint.private_memory(server) - before) // (_MANY - _FEW)
    ratio = timings[_MANY].throughput / timings[_FEW].throughput
    return Section(
        f"{_MANY} client processes against {_FEW}: calls a second / p99",
        [
            *(_rate(f"{count} clients", timing) for count, timing in timings.items()),
            at_least("throughput of the many against the few", ratio, 0.8),
            Figure(
                "memory added for each further client",
                growth,
                format_size(growth),
                f"at most {format_size(_LANE_MEMORY)}",
                met_if(growth <= _LANE_MEMORY),
            ),
        ],
    )


def _team(stack: ExitStack, client: str, address: str, work: Workload, size: int) -> list[Worker]:
    return [stack.enter_context(start_worker(client, address, work.feed)) for _ in range(size)]


def _rate(name: str, timing: Timing) -> Figure:
    return Figure(
        name, timing.throughput, f"{timing.throughput:,.0f} / {format_duration(timing.p99)}"
    )
