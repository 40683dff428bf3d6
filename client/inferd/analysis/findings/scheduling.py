"""Findings on where and when work ran: fallback to the CPU, device copies and queueing."""

from collections import Counter
from collections.abc import Iterator

from inferd.analysis.findings.evidence import Evidence, check_outputs, naming
from inferd.analysis.graph.cost import parse_tensors
from inferd.analysis.trace import timings
from inferd.analysis.trace.report import Finding, NodeTime
from inferd.units import format_duration

_COPIES = ("MemcpyFromHost", "MemcpyToHost")
_QUANTIZED = ("Quantize", "Dequantize", "Integer", "QLinear", "QGemm", "QAttention")

_LEAST_SHARE = 0.2
_LEAST_WAIT_US = 100
_LEAST_WAITS = 3
"""Fewer may be the operating system's doing, unless they are all that the trace kept."""


def cpu_fallback(evidence: Evidence) -> Iterator[Finding]:
    if evidence.provider in (timings.CPU, ""):
        return
    left = [n for n in evidence.nodes if n.provider == timings.CPU and n.op_type not in _COPIES]
    if left:
        provider = timings.short_name(evidence.provider)
        message = f"{naming(left)} ran on the CPU, and not on {provider}."
        yield evidence.finding("cpu_fallback", left, message, _fallback_advice(left, evidence))


def host_device_copy(evidence: Evidence) -> Iterator[Finding]:
    if copies := [node for node in evidence.nodes if node.op_type in _COPIES]:
        yield evidence.finding(
            "host_device_copy",
            copies,
            f"Each run copies tensors between the host and the device, in {naming(copies)}.",
            "A copy sits at each border between the device's nodes and the CPU's, so it goes "
            "when the node beside it runs on the device. `infer-ctl model graph` shows which.",
        )


def _fallback_advice(left: list[NodeTime], evidence: Evidence) -> str:
    if all(map(_handles_indices, left)):
        return "These only compute shapes and indices. Leave them, unless their share is large."
    quantized = any(part in node.op_type for node in left for part in _QUANTIZED)
    if quantized and timings.only_launches(evidence.provider):
        return (
            "This provider lacks integer kernels that the CPU has. Try the float model. "
            + check_outputs("FLOAT.onnx QUANTIZED.onnx")
        )
    return (
        "Compare with `--provider cpu`, or export the model with operators and types that the "
        f"provider has. {check_outputs()}"
    )


def _handles_indices(node: NodeTime) -> bool:
    return all(each.dtype in ("int64", "int32", "bool") for each in parse_tensors(node.outputs))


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
    behind = Counter[str]()
    for call in calls:
        behind[call.behind] += call.queue_us * bool(call.behind)
    ((holder, held_us),) = behind.most_common(1)
    held = ""
    if held_us:
        device = "cores" if evidence.provider == timings.CPU else "device"
        who = "Its own runs" if holder == evidence.model else f"The model {holder}"
        held = f" {who} held the {device} for {min(held_us / sum(waits), 1):.0%} of that time."
    if held_us and holder != evidence.model:
        advice = (
            f"Give the calls to {holder} the priority low, or these high. To leave room beside "
            "it, load it again with `--threads 1 --parallel-runs 1`."
        )
    elif not any(call.batch_id for call in calls):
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
            f"{format_duration(max(waits) / 1e6)}.{held}"
        ),
        advice=advice,
    )
