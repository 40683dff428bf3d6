"""Walks over an ONNX model that reach into its subgraphs and functions."""

from collections.abc import Iterable, Iterator

from onnx import GraphProto, ModelProto, NodeProto, TensorProto
from onnx.external_data_helper import uses_external_data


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
