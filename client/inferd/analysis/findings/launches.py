"""The finding for a model whose GPU waits for the host to launch its kernels."""

from collections.abc import Iterator
from statistics import median

from inferd.analysis.findings.evidence import Evidence
from inferd.analysis.trace.columns import Call
from inferd.analysis.trace.report import Finding
from inferd.units import format_microseconds

_LEAST_KERNELS = 10
_LONGEST_KERNEL_US = 20
"""A launch takes the host a few microseconds, so longer kernels do not wait for it."""
_LEAST_IDLE_SHARE = 1 / 3


def launch_bound(evidence: Evidence) -> Iterator[Finding]:
    """A CUDA graph's replay has no nodes, and so is never found to be bound by launches."""
    runs = [c for c in evidence.calls if c.kernels and c.run_us and not (c.error or c.gpu_problem)]
    launching_us = sum(node.self_us for node in evidence.nodes if node.gpu_us)
    if not runs or 2 * launching_us <= sum(node.self_us for node in evidence.nodes):
        return
    kernels = median(call.kernels for call in runs)
    kernel_us = median(call.kernel_ns / call.kernels for call in runs) / 1000
    idle = median(_idle_us(call) / _plain_us(call) for call in runs)
    if kernels < _LEAST_KERNELS or kernel_us > _LONGEST_KERNEL_US or idle < _LEAST_IDLE_SHARE:
        return
    at_stake_us = sum(map(_idle_us, runs))
    advice = (
        "Load the model with `--cuda-graph`, which launches all of its kernels at once. That needs "
        "fixed shapes, as from `--set batch=1`, and no control flow. Larger batches help too."
    )
    if not any(call.usual_us for call in runs):
        advice += " Profiling slows launches too: check with `trace start --sample 10`."
    yield Finding(
        kind="launch_bound",
        model=evidence.model,
        version=evidence.version,
        nodes=[],
        at_stake_us=at_stake_us,
        share=at_stake_us / (sum(call.latency_us or 0 for call in runs) or 1),
        message=(
            f"The GPU is idle for {idle:.0%} of a run, while the host launches {kernels:,.0f} "
            f"kernels that take {format_microseconds(kernel_us)} on average."
        ),
        advice=advice,
    )


def _plain_us(call: Call) -> int:
    """How long the run would have taken unprofiled, as nearly as that is known."""
    measured = max((call.run_us or 0) - call.writing_us, 1)
    return min(call.usual_us or measured, measured)


def _idle_us(call: Call) -> float:
    return max(_plain_us(call) - (call.kernel_ns + call.copy_ns) / 1000, 0)
