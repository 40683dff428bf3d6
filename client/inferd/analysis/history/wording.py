"""Each cause in words: the evidence, and what to do."""

import re
from collections import Counter
from collections.abc import Callable, Mapping

from inferd.analysis.history import record
from inferd.analysis.history.attribution import Attribution, Kind, gpu_share, shortage
from inferd.analysis.history.record import ABOUT, OTHERS, Calls
from inferd.analysis.history.stretches import Stretch
from inferd.units import format_microseconds, format_size

Words = tuple[str, str]
"""What follows "86% of the rise is", and the advice."""


def _larger_inputs(found: Attribution, model: str) -> Words:
    larger, usual = found.larger_inputs(), found.usual
    key = record.shape_key([*usual.groups, *found.slow.groups])
    common = max(record.grouped(usual.groups, key), key=lambda each: each.count)
    before, now = (
        sum(each.count for each in stretch.groups if key(each) == key(larger))
        for stretch in (usual, found.slow)
    )
    shape, usual_shape = _shape(larger, common), _shape(common, larger).replace("the shape ", "")
    sent = f"{_name(larger)} began sending {shape}, where {usual_shape} is usual"
    if key(larger) == key(common) or larger.inputs == common.inputs:
        sizes = (format_size(each.mean(each.size)) for each in (larger, common))
        sent = "{} sent {} a call, where {} is usual".format(_name(larger), *sizes)
    elif before >= 0.01 * usual.whole.count:
        sent = (
            f"{_name(larger)} sent {shape} in {now / found.slow.whole.count:.0%} of the "
            f"calls, where {before / usual.whole.count:.0%} is usual"
        )
    advice = "Have that caller shorten or split its inputs, or give its calls the priority low."
    for mask in re.findall(r"(?i)(\S*mask\S*)=", larger.inputs)[:1]:
        command = f"infer-ctl model update {model} --trim-padding {mask}"
        advice += f" If they are mostly padding, `{command}` leaves it out."
    return f"larger inputs: {sent}. A run of them took {_time(larger, larger.run_us)}.", advice


def _more_traffic(found: Attribution, model: str) -> Words:
    slow, usual = found.slow, found.usual
    rises = _load_by_caller(slow)
    rises.subtract(_load_by_caller(usual))
    (now, at_once), (then, usual_at_once) = (
        (each.whole.count / each.seconds, _load_by_caller(each).total() / 1000)
        for each in (slow, usual)
    )
    return (
        f"more traffic: {_number(now)} calls a second and {_number(at_once)} at a time, where "
        f"{_number(then)} and {_number(usual_at_once)} are usual. The most new load came from "
        f"{rises.most_common(1)[0][0] or 'an unknown caller'}.",
        "Give bulk calls the priority low, or add a machine. "
        f"`infer-ctl model tune {model} --goal throughput` looks for options that serve more.",
    )


def _busy_neighbour(found: Attribution, model: str) -> Words:
    now, then = found.now, found.then
    rises = {
        name: now.mean(us) - then.mean(then.neighbours_us.get(name, 0))
        for name, us in now.neighbours_us.items()
    }
    other = max(rises, key=lambda name: (name != OTHERS, rises[name]))
    device = "the GPU" if found.slow.readings.gpu_seconds else "the cores"
    usual = then.mean(then.neighbours_us.get(other, 0))
    return (
        f"a busy neighbour: the model {other} held {device} for "
        f"{_time(now, now.neighbours_us[other])} of {_a_call(found)}, where "
        f"{format_microseconds(usual) if usual >= 1 else 'none'} is usual.",
        f"`infer-ctl history {other} --by caller` shows who called it. Give its calls the priority "
        "low, or leave room by loading it again with `--threads 1 --parallel-runs 1`.",
    )


def _new_version(found: Attribution, model: str) -> Words:
    slow, usual, old = found.slow.whole, found.usual.whole, found.before.version
    operator = found.slower_operator()
    return (
        f"a new version: a run of version {found.slow.version} took {_time(slow, slow.alone_us)}, "
        f"where one of version {old} took {_time(usual, usual.alone_us)}."
        + (f" Most of that rise is in {operator[0]}." if operator else ""),
        f"`infer-ctl model rollback {model} --to {old}` brings the old one back.",
    )


def _cold_loads(found: Attribution, model: str) -> Words:
    slow = found.slow.whole
    loads = sum(each.count for each in found.events if each.kind == "load")
    reasons = Counter[str]()
    for each in found.events:
        if each.kind in ("eviction", "unload"):
            reasons[each.detail or "on request"] += each.count
    reason = reasons.most_common(1)[0][0] if reasons else ""
    advice = "Raise the daemon's memory_budget, so that the models in use fit together."
    if reason == "idle":
        advice = "Raise its keep-alive time."
    elif reason in ("", "on request"):
        advice = "Find what unloads it, and load it before its callers need it."
    why = {
        "": "",
        "idle": " It was unloaded for being idle.",
        "on request": " It was unloaded on request.",
    }
    return (
        f"cold loads: calls waited {format_microseconds(slow.held_us + slow.load_us)} in all for "
        f"the model to load, {_times(max(loads, 1))}."
        + why.get(reason, f" It was evicted: {reason}."),
        f"{advice} `infer-ctl model update {model} --pin` keeps it from being evicted.",
    )


def _engine_restart(found: Attribution, model: str) -> Words:
    restarts = sum(each.count for each in found.restarts)
    longest = max(each.held_us + each.load_us for each in found.slow.slowest)
    return (
        f"a restart: {found.restarts[-1].detail}, {_times(restarts)}. Calls waited up to "
        f"{format_microseconds(longest)} for a new one and for the model to load.",
        "The daemon's log says more. Signal 9 often means that the kernel was out of memory; "
        "another signal, that a model crashed.",
    )


def _cpu_starved(found: Attribution, model: str) -> Words:
    now, then = found.slow.readings, found.usual.readings
    got = f"the engine got {1 / shortage(now):.0%} of the CPU time that it wanted"
    if now.throttled > now.waiting / 4 and now.throttled > now.stolen:
        return (
            f"too little CPU: {got}, since its cgroup's quota held it back.",
            "Raise the quota: CPUQuota for a systemd unit, or the CPU limit of a container.",
        )
    if now.stolen > now.other_cpu:
        return (
            f"too little CPU: {got}, since the hypervisor took {now.stolen / now.cores:.0%} of "
            "the cores' time.",
            "The virtual machine's host is busy, or its CPU credit is spent. Use dedicated cores.",
        )
    busiest = _most_risen(now.processes, now.seconds, then.processes, then.seconds)
    return (
        f"too little CPU: {got}. Other processes took {now.other_cpu / now.cores:.0%} of its "
        f"cores, where {then.other_cpu / then.cores:.0%} is usual."
        + (f" The busiest was {busiest}." if busiest else ""),
        "Move that work, or lower its priority with `nice`. CPUWeight in inferd's systemd unit "
        "puts inferd first.",
    )


def _gpu_throttled(found: Attribution, model: str) -> Words:
    now = found.slow.readings
    return (
        f"a throttled GPU: it was slowed {gpu_share(now, now.gpu_throttled):.0%} of the time, by "
        f"{', '.join(now.gpu_throttled)}, at a load of {now.gpu_busy / now.gpu_seconds:.0%}.",
        "Check its cooling and its power limit. `infer-ctl devices` shows both.",
    )


def _gpu_shared(found: Attribution, model: str) -> Words:
    now, then = found.slow.readings, found.usual.readings
    other = _most_risen(now.gpu_processes, now.gpu_seconds, then.gpu_processes, then.gpu_seconds)
    return (
        f"a shared GPU: {other or 'another process'} began to use it too, and its load was "
        f"{now.gpu_busy / now.gpu_seconds:.0%}.",
        "Move that process to another GPU, or run its model through inferd.",
    )


def _slower_operator(found: Attribution, model: str) -> Words:
    op_type, now, then = found.slower_operator() or ("", 0, 0)
    return (
        f"a slower operator: {op_type} took {format_microseconds(now)} of a run, where "
        f"{format_microseconds(then)} is usual. The inputs' sizes do not account for that, so "
        "their values may.",
        f"{_catch(found, model)} keeps such calls with their inputs, to run again.",
    )


def _tracing(found: Attribution, model: str) -> Words:
    return (
        f"tracing: a capture timed the operators of {found.now.mean(found.now.traced):.0%} of "
        "these calls, which slows a run.",
        "End it with `infer-ctl trace stop`, or start the next with `--sample 100`.",
    )


def _unknown(found: Attribution, model: str) -> Words:
    now, then = found.now, found.then
    return (
        f"of unknown cause: {_a_call(found)} ran for {_time(now, now.run_us)}, where "
        f"{_time(then, then.run_us)} is usual, and nothing that the history keeps accounts for it.",
        f"{_catch(found, model)} keeps such calls with their inputs, if they come again.",
    )


NO_DETAIL: Words = (
    "The cause is unknown: the history has only the latencies of that time.",
    "Nothing to try: an engine's crash lost the details, or they are from before release 0.2.0.",
)

WORDS: Mapping[Kind, Callable[[Attribution, str], Words]] = {
    "larger_inputs": _larger_inputs,
    "more_traffic": _more_traffic,
    "busy_neighbour": _busy_neighbour,
    "new_version": _new_version,
    "cold_loads": _cold_loads,
    "cpu_starved": _cpu_starved,
    "gpu_throttled": _gpu_throttled,
    "gpu_shared": _gpu_shared,
    "engine_restart": _engine_restart,
    "slower_operator": _slower_operator,
    "tracing": _tracing,
    "unknown": _unknown,
}


def _catch(found: Attribution, model: str) -> str:
    limit = f"{max(1.5 * found.usual.p99_us / 1000, 0.1):.1f}".removesuffix(".0")
    return f"`infer-ctl trace start --model {model} --slower-than {limit}ms --keep-inputs`"


def _load_by_caller(stretch: Stretch) -> Counter[str]:
    """In thousandths of a call at a time."""
    callers = record.grouped(stretch.groups, lambda each: each.caller)
    return Counter({e.caller: round(e.latency_us / 1000 / stretch.seconds) for e in callers})


def _most_risen(
    now: Mapping[str, float], seconds: float, then: Mapping[str, float], usual_seconds: float
) -> str:
    rises = {name: now[name] / seconds - then.get(name, 0) / (usual_seconds or 1) for name in now}
    rises.pop(OTHERS, None)
    return max(rises, key=rises.__getitem__, default="")


def _shape(calls: Calls, other: Calls) -> str:
    """The inputs in which they differ from the others: only the shape, if all have the same."""
    own, others = (re.findall(r"\S+=\w+\[[\d,]*\]", each.inputs) for each in (calls, other))
    differing = [each for each in own if each not in others] or own
    shapes, about = {each[each.rindex("[") :] for each in differing}, calls.inputs.startswith(ABOUT)
    return ABOUT * about + (
        f"the shape {shapes.pop()}" if len(shapes) == 1 else " ".join(differing)
    )


def _name(calls: Calls) -> str:
    return {"": "a caller", OTHERS: "many callers"}.get(calls.caller, calls.caller)


def _a_call(found: Attribution) -> str:
    return "a slow call" if found.is_of_tail else "a mean call"


def _time(calls: Calls, total_us: float) -> str:
    return format_microseconds(calls.mean(total_us))


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count:,} times")


def _number(value: float) -> str:
    return (
        f"{value:,.0f}" if value >= 9.95 else f"{value:.1f}" if value >= 0.095 else f"{value:.2f}"
    )
