"""Which host of a fleet is slow. Each is set against the others on the same work."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from statistics import median
from typing import NamedTuple, TypeAlias

from inferd.analysis.trace.columns import Call, Columns, groups
from inferd.analysis.trace.format import Header
from inferd.analysis.trace.report import Finding, HostTime
from inferd.analysis.trace.timings import percentiles
from inferd.units import format_duration

_SLOW = 1.25
_LEAST_CALLS = 5
_LEAST_US = 20
"""A smaller difference is noise."""

_Place: TypeAlias = tuple[str, str | None]
"""A model and a host, or None for all hosts."""


class _Match(NamedTuple):
    """A host's calls on one kind of work, and the median of the other hosts' on the same."""

    calls: list[Call]
    latency_us: float
    usual_us: float
    more_queue_us: float


class _OperatorTimes:
    """The time in each operator type, by model and host. It is added up when first needed."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns

    def worst(self, slow: Call) -> str:
        """Name the operator type that loses the most time on the slow host, as a clause."""
        runs, times = self._totals
        there, everywhere = (slow.model, slow.host), (slow.model, None)
        if not 0 < runs[there] < runs[everywhere]:
            return ""
        more = {
            op_type: times[there][op_type] / runs[there]
            - (us - times[there][op_type]) / (runs[everywhere] - runs[there])
            for op_type, us in times[everywhere].items()
        }
        op_type, us = max(more.items(), key=lambda item: item[1])
        return f", where {op_type} takes {format_duration(us / 1e6)} more" if us >= 1 else ""

    @cached_property
    def _totals(self) -> tuple[Counter[_Place], dict[_Place, Counter[str]]]:
        columns, runs = self._columns, Counter[_Place]()
        times = defaultdict[_Place, Counter[str]](Counter)
        for events in groups(columns.call):
            call, own = columns.calls[columns.call[events[0]]], Counter[str]()
            sites, self_us = columns.site[events].tolist(), columns.self_us[events].tolist()
            for site, us in zip(sites, self_us, strict=True):
                own[columns.sites[site].op_type] += us
            for place in (call.model, call.host), (call.model, None):
                runs[place] += 1
                times[place].update(own)
        return runs, times


def compare_hosts(header: Header, columns: Columns) -> tuple[list[HostTime], list[Finding]]:
    """Return a row for each host, the slowest first, and a finding for each slow one."""
    by_host = defaultdict[str, list[Call]](list)
    for call in columns.calls if header.hosts else ():
        by_host[call.host].append(call)
    answered = [c for calls in by_host.values() for c in calls if c.latency_us and not c.error]
    exact = _matches(answered, lambda call: (call.model, call.profiled, call.inputs))
    loose = _matches(answered, lambda call: (call.model, call.profiled))
    rows, findings, operators = [], [], _OperatorTimes(columns)
    total_us = sum(call.latency_us or 0 for call in answered)
    for host in header.hosts:
        calls = by_host[host.address]
        good = [call for call in calls if call.latency_us is not None and not call.error]
        # Where shapes hardly repeat, a balancer has still given each host a like mix of them.
        enough = 2 * _count(exact[host.address]) >= len(good)
        matches = (exact if enough else loose)[host.address]
        rows.append(
            HostTime(
                address=host.address,
                name=host.name,
                device=host.device,
                problem=host.problem,
                runs=len(calls),
                failed_runs=sum(bool(call.error) for call in calls),
                latency=percentiles([call.latency_us or 0 for call in good]),
                queue=percentiles([call.queue_us for call in good]),
                against_others=(ratio := _ratio(matches)),
            )
        )
        lost_us = sum(len(each.calls) * (each.latency_us - each.usual_us) for each in matches)
        if ratio and ratio >= _SLOW and lost_us >= _LEAST_US * _count(matches):
            findings.append(_finding(rows[-1], matches, lost_us, lost_us / total_us, operators))
    return sorted(rows, key=lambda row: -(row.against_others or 0)), findings


def _matches(calls: Iterable[Call], work: Callable[[Call], Hashable]) -> dict[str, list[_Match]]:
    by_work = defaultdict[Hashable, dict[str, list[Call]]](lambda: defaultdict(list))
    for call in calls:
        by_work[work(call)][call.host].append(call)
    matches = defaultdict[str, list[_Match]](list)
    for by_host in (each for each in by_work.values() if len(each) > 1):
        medians = {host: _medians(own) for host, own in by_host.items()}
        # Without one host, the low median is one of these two: the upper, if that host is below it.
        middle = len(medians) // 2
        lower, upper = sorted(medians.values())[middle - 1 : middle + 1]
        for host, (latency_us, queue_us) in medians.items():
            usual_us, usual_queue_us = upper if (latency_us, queue_us) < upper else lower
            match = _Match(by_host[host], latency_us, usual_us, queue_us - usual_queue_us)
            matches[host].append(match)
    return matches


def _medians(calls: Sequence[Call]) -> tuple[float, float]:
    """The median latency, less the writing of profiles, and the median time in the queue."""
    latency_us = median((call.latency_us or 0) - call.writing_us for call in calls)
    return max(latency_us, 1), median(call.queue_us for call in calls)


def _count(matches: Iterable[_Match]) -> int:
    return sum(len(each.calls) for each in matches)


def _ratio(matches: Sequence[_Match]) -> float | None:
    """The geometric mean over its calls."""
    if (count := _count(matches)) < _LEAST_CALLS:
        return None
    total = sum(len(each.calls) * math.log(each.latency_us / each.usual_us) for each in matches)
    return round(math.exp(total / count), 3)


def _finding(
    host: HostTime,
    matches: Sequence[_Match],
    lost_us: float,
    share: float,
    operators: _OperatorTimes,
) -> Finding:
    worst = max(matches, key=lambda each: len(each.calls) * (each.latency_us - each.usual_us))
    call, name = worst.calls[0], f"{host.address} ({host.name})" if host.name else host.address
    if 2 * sum(len(each.calls) * each.more_queue_us for each in matches) > lost_us:
        cause = "Most of the difference is waiting for a turn."
        advice = "It gets more work than it can do: look for other callers, or lower its weight."
    else:
        cause = f"Most of the difference is in its runs{operators.worst(call)}."
        advice = (
            "Compare it with another by `infer-ctl devices` and `infer-ctl model show "
            f"{call.model}`, and look for other processes or throttling."
        )
    return Finding(
        kind="slow_host",
        model=call.model,
        version=call.version,
        nodes=[],
        at_stake_us=lost_us,
        share=share,
        message=f"{name} takes {host.against_others:.1f}x as long as the other hosts. {cause}",
        advice=advice,
    )
