"""What got slower or faster from one trace to another.

Consecutive runs share the machine's load, so they are not independent samples, and a test that took
them as such would find changes everywhere. Each series is cut into stretches of consecutive runs,
and the spread of a percentile among the stretches gives its error: the method of sectioning. The
two errors make Welch's interval, on logarithms, as noise multiplies a time rather than adds to it.
A busy machine can also stall every run of one capture, which `stalls` finds in the nodes' times.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from functools import cache
from statistics import fmean, median
from typing import Literal, TypeAlias

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from inferd.analysis.graph.modules import module_of, node_modules
from inferd.analysis.trace.columns import Call, Site, groups, one_per_run, read_columns
from inferd.analysis.trace.format import Event, Header
from inferd.analysis.trace.node_times import NodeTimes, Part
from inferd.errors import InvalidArgument
from inferd.units import format_duration

FEWEST_RUNS = 5
FALSE_ALARMS = 0.05
"""The chance that noise is taken for change anywhere in one table."""

_MOST_STRETCHES = 10
_RESOLUTION_US = 1.0

Verdict: TypeAlias = Literal["slower", "faster", "same", "unknown"]
"""`same` is within the noise; `unknown` has too few runs to tell."""

_LEAST_SHARE = 0.005
"""A part whose change is a smaller share of the run than this counts as the same."""
_LEAST_STALLS = 0.05
_BATCHES_APART = 1.2


class Change(Struct, frozen=True):
    """A time per run, before and after. Its fractions are None for what took no time before."""

    name: str
    before_us: float
    after_us: float
    delta_us: float
    fraction: float | None
    """0.1 is 10% slower."""
    interval: tuple[float, float] | None
    """The least and the most that the fraction may be, given the noise."""
    verdict: Verdict


class ModelDiff(Struct, frozen=True, kw_only=True):
    """Each figure is a median over runs, unless its name says otherwise.

    The time of a batch, and of its parts, is divided among its requests.
    """

    before: str
    after: str
    """The model's name in each trace."""
    runs: tuple[int, int]
    """How many runs of each trace stand behind `run` and `requests`. A batch is one."""
    run: Change
    requests: list[Change]
    """Latency and time in the queue, and the tail of the latency if there are runs enough."""
    modules: list[Change]
    """The largest change first, whichever its direction."""
    operators: list[Change]
    caveats: list[str]
    tail: Change | None = None
    """The highest percentile among `requests`: p99 with 500 on each side, or p90 with 50."""


class Diff(Struct, frozen=True, kw_only=True):
    before: str
    after: str
    """The traces' ids."""
    drift: float
    models: list[ModelDiff]
    caveats: list[str]
    """Differences between the captures that could pass for a change in a model."""

    def slower_than(self, fraction: float, *, tail: bool = False) -> list[ModelDiff]:
        """The models whose run, or `tail`, is slower by more than that, beyond the noise."""

        def is_slower(change: Change | None) -> bool:
            if not (change and change.interval):
                return False
            return change.verdict == "slower" and change.interval[0] > fraction

        return [each for each in self.models if is_slower(each.tail if tail else each.run)]


class _Nodes(Struct, frozen=True):
    modules: list[str]
    op_types: list[str]
    times: NodeTimes


class Measured:
    """One side of a comparison: a trace's answered requests, by model and in order of arrival."""

    def __init__(self, header: Header, events: Iterable[Event]) -> None:
        self.header = header
        self._columns = columns = read_columns(events)
        self._modules = {(m.name, m.version): node_modules(m.graph) for m in header.models}
        self._indices = defaultdict[str, list[int]](list)
        for index, call in sorted(enumerate(columns.calls), key=lambda each: each[1].start_us):
            if call.latency_us is not None and call.run_us is not None and not call.error:
                self._indices[call.model].append(index)
        self.calls = {m: [columns.calls[i] for i in found] for m, found in self._indices.items()}
        self._events = {int(columns.call[each[0]]): each for each in groups(columns.call)}
        """The operator events of each call that has any."""

    def nodes(self, model: str) -> _Nodes | None:
        """Return the nodes of the model's profiled runs, if it has any."""
        columns = self._columns
        profiled = [index for index in self._indices[model] if index in self._events]
        if not profiled:
            return None
        of_runs = [self._events[index] for index in profiled]
        events = np.concatenate(of_runs)
        runs = np.repeat(np.arange(len(profiled)), [each.size for each in of_runs])
        used, rows = np.unique(columns.site[events], return_inverse=True)
        sizes = np.array([columns.calls[index].batch_size for index in profiled])
        times = NodeTimes(rows, runs, columns.self_us[events], sizes)
        sites = [columns.sites[index] for index in used]
        return _Nodes([*map(self._module, sites)], [site.op_type for site in sites], times)

    def _module(self, site: Site) -> str:
        named = self._modules.get((site.model, site.version), {})
        return named.get(site.node) or module_of(site.node)


def compare(before: Measured, after: Measured, drift: float) -> Diff:
    if not 0 <= drift < float("inf"):
        raise InvalidArgument(f"drift is a fraction such as 0.05, and cannot be {drift}")
    pairs = _pairs(before, after)
    models = [_model(before, after, *names, Judge(len(pairs), drift)) for names in pairs]
    caveats = list(_capture_caveats(before.header, after.header))
    if left_out := sorted({*before.calls, *after.calls} - {name for two in pairs for name in two}):
        caveats.append(f"Not compared, as only one trace has runs of it: {', '.join(left_out)}.")
    return Diff(
        before=before.header.id, after=after.header.id, drift=drift, models=models, caveats=caveats
    )


class Judge(Struct, frozen=True):
    """Compares the rows of one table."""

    rows: int
    """How many there are: each gets its part of `FALSE_ALARMS`, as Bonferroni has it."""
    drift: float
    """How far apart two captures of the same work may be. No single capture can show it."""
    least_us: float = 0.0
    """A smaller change is of no interest, however certain."""
    stalled: float = 0.0
    """How much more `stalls` finds after than before. Intervals reach to the change without it."""

    def compare(
        self, name: str, before: Sequence[float], after: Sequence[float], *, percentile: int = 50
    ) -> Change:
        old, new = (float(np.percentile(times, percentile)) for times in (before, after))
        fraction = new / old - 1 if old else None
        if min(len(before), len(after)) < runs_needed(percentile):
            return Change(name, old, new, new - old, fraction, None, "unknown")
        shift = _log(new) - _log(old)
        margin = self._margin(_error(before, percentile), _error(after, percentile))
        low, high = shift - max(self.stalled, 0) - margin, shift - min(self.stalled, 0) + margin
        verdict: Verdict = "same"
        if abs(new - old) > max(self.least_us, 2 * _RESOLUTION_US):
            drift = math.log1p(self.drift)
            verdict = "slower" if low > drift else "faster" if high < -drift else "same"
        interval = (math.expm1(low), math.expm1(high)) if old else None
        return Change(name, old, new, new - old, fraction, interval, verdict)

    def _margin(self, *errors: tuple[float, int]) -> float:
        variance = sum(each for each, _ in errors)
        if variance < 1e-18:
            return 0.0
        freedom = variance**2 / sum(each**2 / (stretches - 1) for each, stretches in errors)
        return student(FALSE_ALARMS / self.rows, int(freedom + 1e-9)) * math.sqrt(variance)


def stalls(part: Part) -> float:
    """By how much a median run exceeds its nodes' medians, as a logarithm.

    More work makes the same nodes slower in every run. Losing the CPU hits another each time.
    """
    return max(_log(float(np.median(part.per_run))) - _log(part.medians_us), 0.0)


def runs_needed(percentile: int) -> int:
    """Each stretch must be long enough to have that percentile."""
    return FEWEST_RUNS * (1 if percentile == 50 else 100 // (100 - percentile))


@cache
def student(chance: float, freedom: int) -> float:
    """The value that Student's t exceeds, on either side, with that chance."""
    # With t = sqrt(freedom) * tan(angle), the density is a power of the angle's cosine.
    angles = np.linspace(math.pi / 2, 0, 20_001)
    beyond = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(chance * beyond[-1], beyond, angles[1:]))


def _error(times: Sequence[float], percentile: int) -> tuple[float, int]:
    """The variance of the logarithm of a percentile, and the number of stretches behind it."""
    count = min(len(times) * FEWEST_RUNS // runs_needed(percentile), _MOST_STRETCHES)
    series = np.asarray(times)
    whole = _log(float(np.percentile(series, percentile)))
    parts = (float(np.percentile(part, percentile)) for part in np.array_split(series, count))
    return sum((_log(part) - whole) ** 2 for part in parts) / (count - 1) / count, count


def _log(microseconds: float) -> float:
    return math.log(max(microseconds, _RESOLUTION_US / 2))


def _pairs(before: Measured, after: Measured) -> list[tuple[str, str]]:
    """Models pair up by name, but a float model and its INT8 twin need not share one."""
    if shared := sorted(before.calls.keys() & after.calls.keys()):
        return [(name, name) for name in shared]
    for side in before, after:
        if not side.calls:
            raise InvalidArgument(
                f"trace {side.header.id} has no run that succeeded; "
                "call the model while the capture records"
            )
    if len(before.calls) == len(after.calls) == 1:
        return list(zip(before.calls, after.calls, strict=True))
    raise InvalidArgument(
        f"the traces share no model: one has {', '.join(before.calls)}, and the other "
        f"{', '.join(after.calls)}; record one model in each with `trace start --model NAME`"
    )


def _model(before: Measured, after: Measured, old: str, new: str, judge: Judge) -> ModelDiff:
    a, b = _alike(before.calls[old], after.calls[new])
    runs = one_per_run(a), one_per_run(b)
    x, y = before.nodes(old), after.nodes(new)
    stalled = stalls(y.times.whole()) - stalls(x.times.whole()) if x and y else 0.0
    whole = replace(judge, stalled=stalled)
    run = whole.compare("run", *([*map(_running_us, calls)] for calls in runs))
    modules, operators = _parts(x, y, judge) if x and y else ([], [])
    caveats = [*_call_caveats(*runs), *_batch_caveats(a, b), *_part_caveats(run, modules)]
    if abs(stalled) > max(judge.drift, _LEAST_STALLS):
        caveats.append(
            f"The {'second' if stalled > 0 else 'first'} trace's runs took "
            f"{math.expm1(abs(stalled)):.0%} longer through stalls that hit other nodes each time, "
            "as on a busy machine. The ranges allow for that."
        )
    return ModelDiff(
        before=old,
        after=new,
        runs=(len(runs[0]), len(runs[1])),
        run=run,
        requests=(requests := _requests(a, b, whole)),
        tail=requests[-2] if len(requests) > 2 else None,
        modules=modules,
        operators=operators,
        caveats=caveats,
    )


def _running_us(call: Call) -> float:
    """Writing a profile takes its time from the disk, and says nothing about the model."""
    return ((call.run_us or 0) - call.writing_us) / call.batch_size


def _alike(before: list[Call], after: list[Call]) -> tuple[list[Call], list[Call]]:
    """Choose plain runs on both sides, or else profiled ones, since profiling slows a run."""
    for profiled in False, True:
        a, b = ([c for c in calls if c.profiled == profiled] for calls in (before, after))
        if min(len(one_per_run(a)), len(one_per_run(b))) >= FEWEST_RUNS:
            return a, b
    return before, after


def _requests(a: Sequence[Call], b: Sequence[Call], judge: Judge) -> list[Change]:
    tails = [each for each in (90, 99) if min(len(a), len(b)) >= runs_needed(each)]
    judge = replace(judge, rows=judge.rows * (2 + len(tails)))
    old, new = ([(call.latency_us or 0) - call.writing_us for call in calls] for calls in (a, b))
    latency = judge.compare("latency", old, new)
    waits = ([call.queue_us for call in calls] for calls in (a, b))
    return [
        latency,
        *(judge.compare(f"latency p{tail}", old, new, percentile=tail) for tail in tails),
        Judge(judge.rows, judge.drift, latency.before_us * _LEAST_SHARE).compare("queue", *waits),
    ]


def _module_rows(before: Set[str], after: Set[str]) -> dict[str, str]:
    """The row of each module. One that only one side has was fused into the module around it.

    So `attention/query` joins `attention` where the other side has just an Attention node.
    """

    def home(module: str, others: Set[str]) -> str:
        around = module
        while around and around not in others:
            around = around.rpartition("/")[0]
        return around or module

    return {each: home(each, after) for each in before} | {e: home(e, before) for e in after}


def _parts(x: _Nodes, y: _Nodes, judge: Judge) -> tuple[list[Change], list[Change]]:
    """Compare the modules, and the operator types."""
    home = _module_rows({*x.modules}, {*y.modules}).__getitem__
    return (
        _part_changes(x.times.by(map(home, x.modules)), y.times.by(map(home, y.modules)), judge),
        _part_changes(x.times.by(x.op_types), y.times.by(y.op_types), judge),
    )


def _part_changes(
    before: Mapping[str, Part], after: Mapping[str, Part], judge: Judge
) -> list[Change]:
    names = sorted({*before, *after})
    totals = [np.sum([part.per_run for part in side.values()], axis=0) for side in (before, after)]
    least_us = min(float(np.median(total)) for total in totals) * _LEAST_SHARE
    absent = [Part(np.zeros(total.size), 0.0) for total in totals]

    def change(name: str) -> Change:
        old, new = before.get(name, absent[0]), after.get(name, absent[1])
        own = Judge(judge.rows * len(names), judge.drift, least_us, stalls(new) - stalls(old))
        return own.compare(name, old.per_run.tolist(), new.per_run.tolist())

    return sorted(map(change, names), key=lambda each: -abs(each.delta_us))


def _capture_caveats(before: Header, after: Header) -> Iterator[str]:
    def facts(header: Header) -> Mapping[str, object]:
        return {
            "hosts": header.host,
            "devices": header.device.get("name"),
            "numbers of cores": header.device.get("cores"),
            "profilers": header.profiler,
            "versions of onnxruntime": header.versions.get("onnxruntime"),
        }

    for (what, old), new in zip(facts(before).items(), facts(after).values(), strict=True):
        if old != new:
            yield f"The {what} differ: {old}, then {new}."
    for header in before, after:
        if header.slower_than:
            least = format_duration(header.slower_than)
            yield f"Trace {header.id} has only the requests that took {least} or more."
        if not header.complete:
            yield f"Trace {header.id} is incomplete: {header.problem or 'it was still recording'}."


def _call_caveats(a: Sequence[Call], b: Sequence[Call]) -> Iterator[str]:
    if min(len(a), len(b)) < FEWEST_RUNS:
        yield (
            f"Too few runs to tell change from noise: {len(a)} and {len(b)}, where each trace "
            f"needs {FEWEST_RUNS}, and better 30."
        )
    old, new = (Counter(call.inputs for call in calls) for calls in (a, b))
    if sum(min(old[inputs] / len(a), new[inputs] / len(b)) for inputs in old) < 0.8:
        yield (
            f"The input shapes differ, and so may the work: most often {old.most_common(1)[0][0]}, "
            f"then {new.most_common(1)[0][0]}."
        )
    if len({call.profiled for call in (*a, *b)}) > 1:
        yield "Runs that were profiled, which slows them, are set against runs that were not."
    for which, calls in ("first", a), ("second", b):
        if len(versions := sorted({call.version for call in calls})) > 1:
            yield f"The {which} trace mixes versions {', '.join(map(str, versions))} of the model."


def _batch_caveats(a: Sequence[Call], b: Sequence[Call]) -> Iterator[str]:
    old, new = (fmean(call.batch_size for call in calls) for calls in (a, b))
    if max(old, new) > 1:
        yield "The time of a batch, and of its parts, is divided among its requests."
    if max(old, new) > _BATCHES_APART * min(old, new):
        yield (
            f"The batches differ: {old:.1f} requests on average, then {new:.1f}. "
            "A larger one costs each request less."
        )


def _part_caveats(run: Change, modules: Sequence[Change]) -> Iterator[str]:
    if not modules:
        yield "Operators are not compared, as that takes profiled runs in both traces."
    elif run.verdict != "unknown" and modules[0].verdict == "unknown":
        yield f"Too few profiled runs to judge the parts: each trace needs {FEWEST_RUNS}."
    least_us = sum(module.before_us for module in modules) * _LEAST_SHARE
    ratios = [each.after_us / each.before_us for each in modules if each.before_us > least_us]
    if run.verdict in ("slower", "faster") and len(ratios) >= 4:
        usual = median(ratios)
        alike = sum(usual / 1.15 <= ratio <= usual * 1.15 for ratio in ratios)
        explains = (usual - 1) / (run.fraction or math.inf) > 0.5
        if explains and alike >= 0.9 * len(ratios):
            yield (
                f"Nearly every module moved by about {usual - 1:+.0%}. If the model is the same, "
                "look at the machine: its load, its clock or the threads."
            )
