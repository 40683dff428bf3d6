"""Quantization that makes a model slower."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from inferd.analysis.findings.evidence import Evidence, check_outputs, naming, tune_command
from inferd.analysis.graph.cost import align_inputs, parse_tensors
from inferd.analysis.graph.structure import Edges, Node
from inferd.analysis.trace import timings
from inferd.analysis.trace.report import Finding, NodeTime

_FLOAT_KERNELS = {
    *("MatMul", "FusedMatMul", "Gemm", "FusedGemm", "Einsum", "Attention"),
    *("Conv", "FusedConv", "NhwcConv", "NhwcFusedConv", "ConvTranspose", "LSTM", "GRU", "RNN"),
}
_REARRANGING = {"Cast", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_INTEGER_KERNELS = {
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "QGemm",
    "QLinearConv",
    "QLinearMatMul",
}
_STATIC = "quantize statically in the QDQ format, with uint8 activations and int8 weights"
# As fast as static quantization for matrix products, and far more faithful in a transformer.
_DYNAMIC = "quantize dynamically, with int8 weights and per_channel=True"


class _Slowness(Struct, frozen=True):
    cause: str
    advice: str
    healthy_gflops: float
    """For each core. A node this fast has a better kernel than those measured."""


_DEPTHWISE = _Slowness(
    "the filters are depthwise, where ConvInteger is typically 5 to 8 times slower than float",
    "Leave depthwise convolutions in float, with the quantizer's nodes_to_exclude.",
    20,
)
_SIGNED_FILTERS = _Slowness(
    "the weights are int8, with no fast kernel on this CPU: typically 9 times slower than float",
    f"For 0.4 times the float time, {_STATIC}. To stay dynamic, use weight_type=QUInt8, or leave "
    "Conv out of op_types_to_quantize.",
    40,
)
_DYNAMIC_CONV = _Slowness(
    "integers gain nothing: ConvInteger typically takes 1.3 times as long as float",
    f"For 0.4 times the float time, {_STATIC}; or leave Conv out of op_types_to_quantize.",
    120,
)
_SIGNED_ACTIVATIONS = _Slowness(
    "the inputs are int8, with no fast kernel on this CPU: typically 6 times slower than float",
    f"For 0.3 to 0.4 times the float time, {_DYNAMIC}; or for convolutions, {_STATIC}.",
    40,
)


def dequantize_fallback(evidence: Evidence) -> Iterator[Finding]:
    """Find weights that are dequantized on every run to feed a float kernel.

    Dequantizing activations, or rows that are looked up, is normal and is not reported.
    """
    edges, ran = evidence.edges, {row.node: row for row in evidence.nodes}
    kernels, dequantizers = [], dict[str, NodeTime]()
    dequantized = _dequantized_weights(edges)
    for row in evidence.nodes:
        if row.op_type in _FLOAT_KERNELS and (node := edges.nodes.get(row.node)):
            # Further inputs are biases, which are too small to matter.
            sources = [dequantized.get(name) for name in node.inputs[:2]]
            if found := {
                each.name: ran[each.name] for each in sources if each and each.name in ran
            }:
                kernels.append(row)
                dequantizers |= found
    if not evidence.matters(nodes := [*kernels, *dequantizers.values()]):
        return
    wide = any(row.inputs.startswith(("int16", "uint16")) for row in dequantizers.values())
    convolves = any("Conv" in row.op_type for row in kernels)
    setting = "session.disable_quant_qdq=1"
    yield evidence.finding(
        "dequantize_fallback",
        nodes,
        f"Quantized weights are turned back to float on every run, for {naming(kernels)} that "
        "then compute in float" + (": 16-bit integers have no kernels." if wide else "."),
        f"For integer kernels, take the float model and {_STATIC if convolves else _DYNAMIC}. "
        f"{check_outputs()} To keep this file, load it with `--config {setting}`, which converts "
        f"the weights once. {check_outputs(f'MODEL MODEL --config-b {setting}')} "
        + _or_tune(evidence),
    )


def slow_integer_kernel(evidence: Evidence) -> Iterator[Finding]:
    """Find integer nodes whose types are known to be slow, unless they were measured fast."""
    slow = defaultdict[_Slowness, list[NodeTime]](list)
    for row in evidence.nodes:
        if row.provider == timings.CPU and (slowness := _suspect(row, evidence)):
            per_core = (row.gflops or 0) / max(evidence.machine.cores, 1)
            if per_core < slowness.healthy_gflops:
                slow[slowness].append(row)
    for slowness, nodes in slow.items():
        if evidence.matters(nodes):
            message = f"In {naming(nodes)}, {slowness.cause}."
            advice = f"{slowness.advice} {check_outputs()} {_or_tune(evidence)}"
            yield evidence.finding("slow_integer_kernel", nodes, message, advice)


def _or_tune(evidence: Evidence) -> str:
    return f"Or let inferd try the cures: {tune_command(evidence.model, lossy=True)}."


def _suspect(row: NodeTime, evidence: Evidence) -> _Slowness | None:
    on_x86 = evidence.machine.architecture.lower() in ("x86_64", "amd64")
    if row.op_type in _INTEGER_KERNELS:
        return _SIGNED_ACTIVATIONS if on_x86 and row.inputs.startswith("int8") else None
    if row.op_type != "ConvInteger" or not (node := evidence.edges.nodes.get(row.node)):
        return None
    inputs = align_inputs(node, evidence.edges.weights, parse_tensors(row.inputs))
    if len(inputs) < 2 or not (filters := inputs[1]):
        return None
    if node.attributes.get("group", 1) != 1 and (filters.shape or ())[1:2] == (1,):
        return _DEPTHWISE
    if not on_x86:
        return None
    return _SIGNED_FILTERS if filters.dtype == "int8" else _DYNAMIC_CONV


def _dequantized_weights(edges: Edges) -> dict[str, Node]:
    """Map each tensor that comes from a dequantized weight to its last DequantizeLinear."""
    passing = _REARRANGING | {"QuantizeLinear", "DequantizeLinear"}
    made_from = defaultdict[str, list[str]](list)
    for tensor, node in edges.producer.items():
        if node.inputs and node.op_type in passing:
            made_from[node.inputs[0]].append(tensor)
    found: dict[str, Node] = {}
    pending = [name for name in edges.weights if name not in edges.producer]
    while pending:
        for tensor in made_from.pop(source := pending.pop(), ()):
            pending.append(tensor)
            if (node := edges.producer[tensor]).op_type == "DequantizeLinear":
                found[tensor] = node
            elif source in found:
                found[tensor] = found[source]
    return found
