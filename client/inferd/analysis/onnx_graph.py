"""From an ONNX model to a `Graph`."""

from onnx import AttributeProto, GraphProto, NodeProto, TypeProto

from inferd.analysis import walk
from inferd.analysis.graph import Attribute, Graph, Node, TensorType
from inferd.types import Shape
from inferd.wire import dtypes

_SHORT = 64


def name_nodes(graph: GraphProto) -> None:
    """Give every node a name that no other has, so that a profile's events can be told apart."""
    nodes = list(walk.nodes(graph.node))
    given, taken = {node.name for node in nodes}, {""}
    for index, node in enumerate(nodes):
        if node.name in taken:
            name = f"{node.name or node.op_type}_{index}"
            while name in given or name in taken:
                name += "_"
            node.name = name
        taken.add(node.name)


def from_onnx(graph: GraphProto) -> Graph:
    weights = {
        tensor.name: TensorType(dtypes.NAMES.get(tensor.data_type, "unknown"), tuple(tensor.dims))
        for tensor in graph.initializer
    }
    values = {
        value.name: TensorType(
            dtypes.NAMES.get(value.type.tensor_type.elem_type, "unknown"), shape_of(value.type)
        )
        for value in (*graph.input, *graph.value_info, *graph.output)
        if value.type.HasField("tensor_type") and value.name not in weights
    }
    return Graph(
        nodes=tuple(map(_node, graph.node)),
        inputs=tuple(value.name for value in graph.input if value.name not in weights),
        outputs=tuple(value.name for value in graph.output),
        weights=weights,
        values=values,
    )


def shape_of(kind: TypeProto) -> Shape | None:
    """The shape of a tensor, or of the tensors in a sequence or an optional."""
    match kind.WhichOneof("value"):
        case "tensor_type" if kind.tensor_type.HasField("shape"):
            return tuple(
                d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
                for d in kind.tensor_type.shape.dim
            )
        case "sequence_type":
            return shape_of(kind.sequence_type.elem_type)
        case "optional_type":
            return shape_of(kind.optional_type.elem_type)
    return None


def _node(node: NodeProto) -> Node:
    attributes = {attribute.name: _attribute(attribute) for attribute in node.attribute}
    return Node(
        name=node.name,
        op_type=node.op_type,
        inputs=tuple(node.input),
        outputs=tuple(node.output),
        domain=node.domain,
        attributes={name: value for name, value in attributes.items() if value is not None},
        subgraphs=tuple(map(from_onnx, walk.subgraphs(node))),
    )


def _attribute(attribute: AttributeProto) -> Attribute | None:
    match attribute.type:
        case AttributeProto.INT:
            return attribute.i
        case AttributeProto.FLOAT if abs(attribute.f) < float("inf"):  # JSON has no other kind.
            return attribute.f
        case AttributeProto.INTS if len(attribute.ints) <= _SHORT:
            return list(attribute.ints)
        case AttributeProto.STRING if len(attribute.s) <= _SHORT:
            return attribute.s.decode(errors="replace")
    return None
