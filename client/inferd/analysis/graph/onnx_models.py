"""Walking an ONNX model with its subgraphs and functions, and converting it to a `Graph`."""

from collections.abc import Iterable, Iterator

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto
from onnx.external_data_helper import uses_external_data

from inferd.analysis.graph.structure import Attribute, Graph, Node, TensorType
from inferd.types import Shape
from inferd.wire import dtypes

_SHORT = 64


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nodes(top: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The given nodes and all the nodes inside them."""
    for node in top:
        yield node
        for graph in subgraphs(node):
            yield from nodes(graph.node)


def every_node(model: ModelProto) -> Iterator[NodeProto]:
    """Those of its graph, its functions and all their subgraphs."""
    yield from nodes(model.graph.node)
    for function in model.functions:
        yield from nodes(function.node)


def tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Every tensor stored in a model, wherever it hides."""
    every = list(every_node(model))
    graphs = [model.graph, *(graph for node in every for graph in subgraphs(node))]
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    attributes = [attribute for node in every for attribute in node.attribute]
    attributes += [attribute for f in model.functions for attribute in f.attribute_proto]
    for graph in graphs:
        yield from graph.initializer
    for attribute in attributes:
        yield from (attribute.t, *attribute.tensors)
        sparse += [attribute.sparse_tensor, *attribute.sparse_tensors]
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def locations(stored: Iterable[TensorProto]) -> list[str]:
    """The file of each of these tensors that has external data."""
    entries = (entry for each in stored if uses_external_data(each) for entry in each.external_data)
    return [entry.value for entry in entries if entry.key == "location"]


def side_files(model: ModelProto) -> list[str]:
    """The paths that a model refers to: external data, and providers' compiled contexts."""
    found = locations(tensors(model))
    for node in every_node(model):
        if node.op_type == "EPContext":
            attributes = {attribute.name: attribute for attribute in node.attribute}
            beside = "embed_mode" in attributes and attributes["embed_mode"].i == 0
            if beside and "ep_cache_context" in attributes and attributes["ep_cache_context"].s:
                found.append(attributes["ep_cache_context"].s.decode(errors="replace"))
    return list(dict.fromkeys(found))


def name_nodes(graph: GraphProto) -> None:
    """Give every node a name that no other has, so that a profile's events can be told apart."""
    every = list(nodes(graph.node))
    given, taken = {node.name for node in every}, {""}
    for index, node in enumerate(every):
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
        subgraphs=tuple(map(from_onnx, subgraphs(node))),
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
