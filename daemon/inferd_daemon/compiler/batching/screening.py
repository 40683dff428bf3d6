"""What rules batching out without running anything."""

from collections.abc import Iterator, Sequence

from onnx import GraphProto, ModelProto, NodeProto

from inferd.analysis.graph import onnx_models
from inferd.types import Batching, ValueSpec
from inferd.wire import dtypes
from inferd_daemon.compiler import layers, reading
from inferd_daemon.compiler.batching.arithmetic import MEASURES
from inferd_daemon.compiler.batching.rules import DOMAINS, RULES
from inferd_daemon.ipc.artifacts import Description, Recipe

_DYNAMIC = ("DynamicQuantize", "QAttention")


def screen(graph_objection: str, description: Description, recipe: Recipe) -> Batching:
    """The verdict; or, with no reason in it, one that is left to the probe."""
    if (mode := recipe.options.batching) != "auto":
        return Batching(mode == "on", "as asked", any_shape=mode == "on")
    if recipe.provider.compiles:
        return Batching(False, f"provider {recipe.provider.name!r} compiles for particular shapes")
    return Batching(False, next(_signature_objections(description), graph_objection))


def graph_objection(model: ModelProto) -> str:
    """The first operator that is unsafe, or is unknown and is given a caller's data."""
    nodes = layers.in_order(graph := model.graph)
    for node in onnx_models.every_node(model):
        if node.op_type.startswith(_DYNAMIC):
            return f"it is dynamically quantized: {label(node)} takes one scale from all the rows"
        if reading.draws_random_numbers(node):
            return f"{label(node)} draws random numbers, which callers would share"
    data = dependents(graph, nodes, through_sizes=False)
    for node in nodes:
        if next(onnx_models.subgraphs(node), None):
            return f"{label(node)} could take another path for a batch"
        if not data.isdisjoint(node.output) and not (
            node.domain in DOMAINS and node.op_type in RULES
        ):
            return f"it is not known whether {label(node)} keeps rows apart"
    return ""


def dependents(graph: GraphProto, nodes: Sequence[NodeProto], *, through_sizes: bool) -> set[str]:
    """The tensors that depend on the values of the inputs, or else on their shapes too."""
    found = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
    for node in nodes:
        if not found.isdisjoint(node.input) and (through_sizes or node.op_type not in MEASURES):
            found.update(filter(None, node.output))
    return found


def label(node: NodeProto) -> str:
    return f"{node.op_type} node {node.name or node.output[0]!r}"


def _signature_objections(description: Description) -> Iterator[str]:
    inputs = [spec for spec in description.inputs if not spec.has_default]
    if not inputs:
        yield "it takes no inputs"
    for side, specs in (("input", inputs), ("output", description.outputs)):
        for spec in specs:
            if not _is_plain_tensor(spec):
                yield f"{side} {spec.name!r} is {spec.describe()}, which cannot be joined by rows"
    for spec in inputs:
        if not spec.shape or isinstance(spec.shape[0], int):
            yield f"input {spec.name!r} is {spec.describe()}, with no free first dimension"
        elif spec.shape[0] is not None and spec.shape[0] in spec.shape[1:]:
            yield f"input {spec.name!r} is {spec.describe()}, which repeats its first dimension"


def _is_plain_tensor(spec: ValueSpec) -> bool:
    return spec.type in dtypes.CODES and dtypes.CODES[spec.type] not in dtypes.SMALL
