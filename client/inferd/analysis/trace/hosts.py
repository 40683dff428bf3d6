"""Which host of a fleet is slow. Each is set against the others on the same work."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from statistics import median, median_low
from typing import NamedTuple

import numpy as np

from inferd.analysis.trace.columns import Call, Columns
from inferd.analysis.trace.format import Header
from inferd.analysis.trace.report import Finding, HostTime
from inferd.analysis.trace.timings import percentiles
from inferd.units import format_duration

_SLOW = 1.25
_LEAST_CALLS = 5
_LEAST_US = 20
"""A smaller difference is noise."""


class _Match(NamedTuple):
    """A host's calls on one kind of work, and the median of the other hosts' on the same."""

    calls: list[Call]
    latency_us: float
    usual_us: float
    more_queue_us: float


def compare_hosts(header: Header, columns: Columns) -> tuple[list[HostTime], list[Finding]]:
    """Return a row for each host, the slowest first, and a finding for each slow one."""
    by_host = defaultdict[str, list[Call]](list)
    for call in columns.calls if header.hosts else ():
        by_host[call.host].append(call)
    answered = [c for calls in by_host.values() for c in calls if c.latency_us and not c.error]
    exact = _matches(answered, lambda call: (call.model, call.profiled, call.inputs))
    loose = _matches(answered, lambda call: (call.model, call.profiled))
    rows, findings = [], []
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
            share = lost_us / sum(call.latency_us or 0 for call in answered)
            findings.append(_finding(rows[-1], matches, lost_us, share, columns))
    return sorted(rows, key=lambda row: -(row.against_others or 0)), findings


def _matches(calls: Iterable[Call], work: Callable[[Call], Hashable]) -> dict[str, list[_Match]]:
    groups = defaultdict[Hashable, dict[str, list[Call]]](lambda: defaultdict(list))
    for call in calls:
        groups[work(call)][call.host].append(call)
    matches = defaultdict[str, list[_Match]](list)
    for by_host in groups.values():
        medians = {host: _medians(own) for host, own in by_host.items()}
        for host, (latency_us, queue_us) in medians.items():
            if others := [pair for other, pair in medians.items() if other != host]:
                usual_us, usual_queue_us = median_low(others)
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
    host: HostTime, matches: Sequence[_Match], lost_us: float, share: float, columns: Columns
) -> Finding:
    worst = max(matches, key=lambda each: len(each.calls) * (each.latency_us - each.usual_us))
    call, name = worst.calls[0], f"{host.address} ({host.name})" if host.name else host.address
    if 2 * sum(len(each.calls) * each.more_queue_us for each in matches) > lost_us:
        cause = "Most of the difference is waiting for a turn."
        advice = "It gets more work than it can do: look for other callers, or lower its weight."
    else:
        cause = f"Most of the difference is in its runs{_operator(call, columns)}."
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


def _operator(slow: Call, columns: Columns) -> str:
    """Name the operator type that loses the most time on the slow host, as a clause."""
    of_model = np.array([call.model == slow.model for call in columns.calls])[columns.call]
    there = np.array([call.host == slow.host for call in columns.calls])[columns.call]
    more = defaultdict[str, float](float)
    for sign, chosen in (1, of_model & there), (-1, of_model & ~there):
        if not (runs := np.unique(columns.call[chosen]).size):
            return ""
        totals = np.bincount(columns.site[chosen], columns.self_us[chosen], len(columns.sites))
        for site, total_us in zip(columns.sites, totals, strict=True):
            more[site.op_type] += sign * total_us / runs
    op_type, us = max(more.items(), key=lambda item: item[1])
    return f", where {op_type} takes {format_duration(us / 1e6)} more" if us >= 1 else ""
