"""Findings that one command can act on: padding, unfused attention, and full precision."""

from collections.abc import Iterator

from inferd.analysis.findings.evidence import Evidence, naming, program_flag, tune_command
from inferd.analysis.graph.structure import Edges, Node
from inferd.analysis.trace import timings
from inferd.analysis.trace.report import Finding

_PRODUCTS = {"MatMul", "FusedMatMul"}
_HEAVY = _PRODUCTS | {"Gemm", "FusedGemm", "Conv", "FusedConv", "Attention"}
_BETWEEN = {"Add", "Cast", "Div", "Mul", "Reshape", "Where"}
_LONGEST_PATH = 5
_LEAST_PADDING, _LEAST_FLOAT = 0.2, 0.5
_LEAST_MACS = 10**8
"""For each run. A smaller model has too little to gain to be worth its accuracy."""


def padding(evidence: Evidence) -> Iterator[Finding]:
    """A run's time is split evenly among its positions, though attention's grows faster."""
    runs = [((call.run_us or 0) / call.batch_size, call.padding) for call in evidence.calls]
    padded, whole_us = [(us, found) for us, found in runs if found], sum(us for us, _ in runs)
    masked_us = sum(us * found.masked for us, found in padded)
    if not masked_us or masked_us < _LEAST_PADDING * whole_us:
        return
    mask, trimmable = padded[0][1].mask, sum(us * f.trimmable for us, f in padded) / whole_us
    advice = "Put texts of about the same length in one call, and pad them only to the longest."
    if trimmable >= _LEAST_PADDING / 2:
        advice = (
            f"`infer-ctl model update {evidence.model} --trim-padding {mask}"
            f"{program_flag(evidence.model)}` leaves out the "
            f"{trimmable:.0%} that is masked in every row of its call."
        )
    yield Finding(
        kind="padding",
        model=evidence.model,
        version=evidence.version,
        nodes=[],
        at_stake_us=masked_us,
        share=masked_us / whole_us,
        message=f"{masked_us / whole_us:.0%} of the work is on positions that {mask} masks.",
        advice=advice,
    )


def attentions(edges: Edges) -> Iterator[tuple[Node, ...]]:
    """The steps of each softmax that lies between two products of activations."""
    for node in edges.nodes.values():
        if _multiplies_activations(node, edges) and (late := _back_to(node, {"Softmax"}, edges)):
            early = _back_to(late[-1], _PRODUCTS, edges)
            if early and _multiplies_activations(early[-1], edges):
                yield node, *late, *early


def unfused_attention(evidence: Evidence) -> Iterator[Finding]:
    found = [] if evidence.tuning else [*attentions(evidence.edges)]
    names, count = {node.name for steps in found for node in steps}, len(found)
    if evidence.matters(nodes := [row for row in evidence.nodes if row.node in names]):
        yield evidence.finding(
            "unfused_attention",
            nodes,
            f"Attention is computed step by step in {count:,} place{'s' * (count > 1)}, "
            f"by {naming(nodes)}.",
            "To try one kernel for each, with the same outputs, run "
            f"{tune_command(evidence.model, lossy=False)}.",
        )


def precision(evidence: Evidence) -> Iterator[Finding]:
    nodes = [n for n in evidence.nodes if n.op_type in _HEAVY and n.inputs.startswith("float32")]
    is_lossy = evidence.tuning and evidence.tuning.accuracy
    is_quantized = any(node.op_type == "DequantizeLinear" for node in evidence.nodes)
    if is_lossy or is_quantized or sum(node.macs for node in nodes) < _LEAST_MACS:
        return
    lower = "INT8" if evidence.provider == timings.CPU else "float16"
    if evidence.matters(nodes, _LEAST_FLOAT):
        yield evidence.finding(
            "precision",
            nodes,
            f"Most of the time goes to {naming(nodes)} in float32, and {lower} may be faster.",
            "That changes the outputs. To see what it gains, and take it if they stay close, run "
            f"{tune_command(evidence.model, lossy=True)}. For a classifier, add `--min-agreement`.",
        )


def _multiplies_activations(node: Node, edges: Edges) -> bool:
    return node.op_type in _PRODUCTS and edges.weights.keys().isdisjoint(node.inputs)


def _back_to(node: Node, wanted: set[str], edges: Edges, steps: int = _LONGEST_PATH) -> list[Node]:
    """The nodes on the way back to a wanted one, which is last, through scaling and masking."""
    for before in edges.before(node) if steps else ():
        if before.op_type in wanted:
            return [before]
        if before.op_type in _BETWEEN and (rest := _back_to(before, wanted, edges, steps - 1)):
            return [before, *rest]
    return []
