"""Why a model is slow, from the edges and types of its graph and from what was measured."""

from inferd.analysis.findings.evidence import Evidence, Machine
from inferd.analysis.findings.launches import launch_bound
from inferd.analysis.findings.quantization import dequantize_fallback, slow_integer_kernel
from inferd.analysis.findings.scheduling import cpu_fallback, host_device_copy, queueing
from inferd.analysis.findings.tuning import padding, precision, unfused_attention
from inferd.analysis.trace.report import Finding

__all__ = ["Evidence", "Machine", "diagnose"]

_RULES = (
    dequantize_fallback,
    slow_integer_kernel,
    cpu_fallback,
    host_device_copy,
    launch_bound,
    queueing,
    padding,
    unfused_attention,
    precision,
)


def diagnose(evidence: Evidence) -> list[Finding]:
    return [finding for rule in _RULES for finding in rule(evidence)]
