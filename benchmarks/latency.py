"""The time of one call by a lone caller: through inferd, through Triton and in process."""

from contextlib import ExitStack
from dataclasses import replace

from inferd.units import format_duration
from scorecard import Figure, Section, announce, at_least, at_most
from servers import TritonSettings, inferd_server, kserve_server, triton_server
from turns import Timing, take_turns
from worker import start_worker
from workloads import Workload

IN_PROCESS, LANE, TCP = "onnxruntime in process", "inferd, local", "inferd, over TCP"
TRITON, TRITON_SHARED = "Triton", "Triton, shared memory"

# With one caller, a batcher could only add a delay.
_TRITON_SETTINGS = [TritonSettings(), TritonSettings(threads=1)]
_TURN_SECONDS = 0.25


def relu(workload: Workload, rounds: int) -> Section:
    timings = _measure(workload, rounds)
    return _section(
        workload,
        timings,
        at_most("local time against in process", timings[LANE].p50 / timings[IN_PROCESS].p50, 3.5),
        at_least("local speed against Triton's", timings[TRITON].p50 / timings[LANE].p50, 15),
        at_least("speed over TCP against Triton's", timings[TRITON].p50 / timings[TCP].p50, 1),
    )


def pooling(workload: Workload, rounds: int) -> Section:
    timings = _measure(workload, rounds, shared_memory=True)
    lane, shared = timings[LANE].p50, timings[TRITON_SHARED].p50
    return _section(
        workload,
        timings,
        at_least("local speed against Triton's", timings[TRITON].p50 / lane, 10),
        Figure("against its shared memory", shared / lane, f"{shared / lane:.2f}x"),
    )


def minilm(workload: Workload, rounds: int) -> Section:
    timings = _measure(workload, 2 * rounds)
    ratio = timings[LANE].p50 / timings[IN_PROCESS].p50
    return _section(workload, timings, at_most("local time against in process", ratio, 1.03))


def as_a_drop_in(workload: Workload, rounds: int) -> Section:
    """With Triton's client for both servers."""
    announce(f"{workload.title}, through tritonclient")
    with ExitStack() as stack:
        servers = {"inferd": inferd_server(workload.model), "KServe": kserve_server(workload.model)}
        addresses = {name: stack.enter_context(server).tcp for name, server in servers.items()}
        teams = {
            name: [stack.enter_context(start_worker("tritonclient", address, workload.feed))]
            for name, address in addresses.items()
        }
        timings = take_turns(workload, teams, rounds, _TURN_SECONDS)
    ratio = at_most("time against KServe's", timings["inferd"].p50 / timings["KServe"].p50, 1.1)
    return _section(replace(workload, title=f"{workload.title}, by tritonclient"), timings, ratio)


def _measure(workload: Workload, rounds: int, *, shared_memory: bool = False) -> dict[str, Timing]:
    """Triton's figure is that of its best settings."""
    announce(workload.title)
    with ExitStack() as stack:
        ours = stack.enter_context(inferd_server(workload.model))
        calls: dict[tuple[str, object], tuple[str, str]] = {
            (IN_PROCESS, None): ("in process", str(workload.model)),
            (LANE, None): ("inferd", ours.local),
            (TCP, None): ("inferd", ours.tcp),
        }
        for settings in _TRITON_SETTINGS:
            peer = stack.enter_context(triton_server(workload.model, settings))
            calls[TRITON, settings] = "tritonclient", peer.tcp
            if shared_memory:
                calls[TRITON_SHARED, settings] = "tritonclient, shared memory", peer.tcp
        teams = {
            key: [stack.enter_context(start_worker(*call, workload.feed))]
            for key, call in calls.items()
        }
        timings = take_turns(workload, teams, rounds, _TURN_SECONDS)
    return {
        name: min((t for key, t in timings.items() if key[0] == name), key=lambda t: t.p50)
        for name, _ in timings
    }


def _section(workload: Workload, timings: dict[str, Timing], *ratios: Figure) -> Section:
    rows = [
        Figure(name, timing.p50, f"{format_duration(timing.p50)} / {format_duration(timing.p99)}")
        for name, timing in timings.items()
    ]
    return Section(f"{workload.title}: p50 / p99", [*rows, *ratios])
