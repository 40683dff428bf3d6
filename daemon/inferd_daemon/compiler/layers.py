"""The inner tensors of a graph: their order, their names, and which of them a caller chose."""

import difflib
import heapq
import re
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from onnx import GraphProto, NodeProto

from inferd.analysis.graph import onnx_models
from inferd.analysis.intermediates import Selection
from inferd.errors import InvalidArgument, LoadFailed


class Layer(NamedTuple):
    """An inner tensor, as a caller knows it."""

    name: str
    node: NodeProto
    tensor: str
    """The tensor that holds its values. In a quantized graph, a dequantized copy may."""


def reads(node: NodeProto) -> list[str]:
    """A node's inputs, and what its subgraphs take from around it."""
    found = list(node.input)
    for graph in onnx_models.subgraphs(node):
        own = {value.name for value in graph.input} | weights(graph)
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in reads(inner)]
        found += [name for name in (*used, *(v.name for v in graph.output)) if name not in own]
    return [name for name in dict.fromkeys(found) if name]


def in_order(graph: GraphProto) -> list[NodeProto]:
    """The nodes in the file's order, except where that reads a tensor before it is made."""
    nodes = list(graph.node)
    makers = {name: index for index, node in enumerate(nodes) for name in node.output}
    awaited = [{makers[name] for name in reads(node) if name in makers} for node in nodes]
    followers = defaultdict(list)
    for index, earlier in enumerate(awaited):
        for maker in earlier:
            followers[maker].append(index)
    ready, ordered = [index for index, earlier in enumerate(awaited) if not earlier], []
    while ready:
        ordered.append(nodes[done := heapq.heappop(ready)])
        for index in followers[done]:
            awaited[index].remove(done)
            if not awaited[index]:
                heapq.heappush(ready, index)
    if len(ordered) < len(nodes):
        raise LoadFailed("the model's graph has a cycle")
    return ordered


def inner_tensors(graph: GraphProto, nodes: Sequence[NodeProto]) -> list[Layer]:
    """Every output of a node, but for those that only spell out a weight."""
    fixed, layers = weights(graph), []
    for node in nodes:
        if node.op_type in ("Constant", "DequantizeLinear") and fixed.issuperset(reads(node)):
            fixed.update(node.output)
        else:
            layers += [Layer(name, node, name) for name in node.output if name]
    return layers


def choose(layers: Sequence[Layer], selection: Selection, graph: GraphProto) -> set[str]:
    if not selection.patterns and not selection.names:
        return {layer.name for layer in layers}
    chosen = set(selection.names)
    for pattern in selection.patterns:
        found = [each.name for each in layers if _matches(pattern, each.name, each.node.name)]
        if not found:
            hint = _hint(pattern, layers, graph)
            raise InvalidArgument(f"no inner tensor or node matches {pattern!r}; {hint}")
        chosen.update(found)
    return chosen


def _matches(pattern: str, *names: str) -> bool:
    # A name may itself hold brackets, which a pattern would read as a set of characters.
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def _hint(pattern: str, layers: Sequence[Layer], graph: GraphProto) -> str:
    for node in graph.node:
        inside = (
            each for body in onnx_models.subgraphs(node) for each in onnx_models.nodes(body.node)
        )
        if any(_matches(pattern, each.name, *each.output) for each in inside):
            return f"it lies inside {node.op_type} node {node.name!r}, whose outputs alone are seen"
    names = list(dict.fromkeys([*(e.name for e in layers), *(e.node.name for e in layers)]))
    near = _near(pattern.replace("*", ""), names)
    if near:
        return f"near names are {', '.join(map(repr, near))}"
    if names:
        return f"the first names are {', '.join(map(repr, names[:3]))}"
    return "the model has none"


def _near(text: str, names: list[str]) -> list[str]:
    """The names that hold the text, or else a word much like it, or else are like it as a whole."""
    words = {word for name in names for word in re.findall("[a-z0-9]+", name.lower())}
    for part in (text.lower(), *difflib.get_close_matches(text.lower(), words, cutoff=0.75)):
        if holding := [name for name in names if part in name.lower()]:
            return holding[:3]
    return difflib.get_close_matches(text, names)


def weights(graph: GraphProto) -> set[str]:
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    return {tensor.name for tensor in (*graph.initializer, *sparse)}
