"""Work that a model's provider left to the CPU, and the copies that this costs."""

from collections.abc import Iterator

from inferd.analysis import providers
from inferd.analysis.cost import parse_tensors
from inferd.analysis.findings.evidence import Evidence, check_outputs, naming
from inferd.analysis.report import Finding, NodeTime

_COPIES = ("MemcpyFromHost", "MemcpyToHost")
_QUANTIZED = ("Quantize", "Dequantize", "Integer", "QLinear", "QGemm", "QAttention")


def cpu_fallback(evidence: Evidence) -> Iterator[Finding]:
    if evidence.provider in (providers.CPU, ""):
        return
    left = [n for n in evidence.nodes if n.provider == providers.CPU and n.op_type not in _COPIES]
    if left:
        provider = providers.short_name(evidence.provider)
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
    if quantized and providers.only_launches(evidence.provider):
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
