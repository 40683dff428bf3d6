"""The modules of a model from PyTorch's exporter, whose nodes have names such as `relu_44`."""

import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple

from msgspec.structs import replace
from onnx import GraphProto

from inferd.analysis.graph import onnx_models
from inferd.analysis.graph.structure import Graph, Node

_KEY = "pkg.torch.onnx.name_scopes"
"""Its value is a Python list, such as `['', 'encoder', 'encoder.layers.0', 'relu_44']`."""
_MOST_FUSED = 4


class Scope(NamedTuple):
    """A node of the source."""

    levels: tuple[str, ...]
    op_type: str
    inputs: tuple[str, ...]


def read_scopes(source: GraphProto) -> dict[str, Scope]:
    """By the names of the nodes and of their outputs. Optimising the graph drops these."""
    found: dict[str, Scope] = {}
    for node in onnx_models.nodes(source.node):
        for entry in (each for each in node.metadata_props if each.key == _KEY):
            names = ["", *filter(None, re.findall("'([^']*)'", str(entry.value))[:-1])]
            levels = tuple(inner.removeprefix(f"{outer}.") for outer, inner in pairwise(names))
            scope = Scope(levels, node.op_type, tuple(node.input))
            found |= dict.fromkeys(filter(None, [node.name, *node.output]), scope)
    return found


def with_scopes(graph: Graph, scopes: Mapping[str, Scope]) -> Graph:
    def place(node: Node) -> Node:
        last = next((scopes[name] for name in _origins(node) if name in scopes), None)
        module = "/" + "/".join(_shared(node, last, scopes)) if last else ""
        inner = tuple(with_scopes(each, scopes) for each in node.subgraphs)
        return replace(node, module=module, subgraphs=inner)

    return replace(graph, nodes=tuple(map(place, graph.nodes)))


def _shared(node: Node, last: Scope, scopes: Mapping[str, Scope]) -> Sequence[str]:
    """A Conv that took in the Relu after it belongs to the module that holds them both."""
    nearest = [last]
    for _ in range(_MOST_FUSED):
        if first := next((each for each in nearest if each.op_type in node.op_type), None):
            alike = takewhile(bool, map(operator.eq, first.levels, last.levels))
            return last.levels[: sum(alike)]
        nearest = [scopes[name] for each in nearest for name in each.inputs if name in scopes]
    return last.levels


def _origins(node: Node) -> Iterator[str]:
    """A fused node keeps an output, or is named after one with an ending such as `_nchwc`."""
    yield from (node.name, *node.outputs)
    name = node.name.partition("/")[0]
    while name:
        yield name
        name = name.rpartition("_")[0] if not name.rpartition("_")[2].isdecimal() else ""
