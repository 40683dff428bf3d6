"""Time lost before a run began."""

from collections.abc import Iterator

from inferd.analysis.findings.evidence import Evidence
from inferd.analysis.report import Finding
from inferd.units import format_duration

_LEAST_SHARE = 0.2
_LEAST_WAIT_US = 100
_LEAST_WAITS = 3
"""Fewer may be the operating system's doing, unless they are all that the trace kept."""


def queueing(evidence: Evidence) -> Iterator[Finding]:
    calls = [call for call in evidence.calls if call.latency_us]
    waits = [call.queue_us for call in calls if call.queue_us >= _LEAST_WAIT_US]
    if not waits or len(waits) < min(_LEAST_WAITS, len(calls)):
        return
    share = sum(waits) / sum(call.latency_us or 0 for call in calls)
    if share < _LEAST_SHARE:
        return
    advice = (
        "More calls arrive at once than the engine runs at once. Give urgent calls the priority "
        "high, and bulk ones low. "
        f"`infer-ctl model tune {evidence.model} --goal throughput` looks for the options that "
        "serve the most calls; they include batching, max_batch and parallel_runs."
    )
    if not any(call.batch_id for call in calls):
        advice += (
            f" No call was batched: `infer-ctl model show {evidence.model}` says if any can be."
        )
    if 2 * sum(call.profiled for call in calls) > len(calls):
        advice += " Profiling lengthens the queue too: check with `trace start --sample 100`."
    yield Finding(
        kind="queueing",
        model=evidence.model,
        version=evidence.version,
        nodes=[],
        at_stake_us=float(sum(waits)),
        share=share,
        message=(
            f"{len(waits):,} of {len(calls):,} requests waited for others to finish, for up to "
            f"{format_duration(max(waits) / 1e6)}."
        ),
        advice=advice,
    )
