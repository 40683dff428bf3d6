"""The modules of a model from PyTorch's exporter, whose nodes have names such as `relu_44`."""

import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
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
    @cache
    def earlier(name: str, op_type: str, steps: int) -> Scope | None:
        """Find the first source node, so many steps before this one, that is part of that type."""
        if not steps:
            return scopes[name] if scopes[name].op_type in op_type else None
        inputs = (each for each in scopes[name].inputs if each in scopes)
        return next(filter(None, (earlier(each, op_type, steps - 1) for each in inputs)), None)

    def levels(node: Node, origin: str) -> Sequence[str]:
        """A Conv that took in the Relu after it belongs to the module that holds them both."""
        last = scopes[origin].levels
        for steps in range(_MOST_FUSED):
            if first := earlier(origin, node.op_type, steps):
                return last[: sum(takewhile(bool, map(operator.eq, first.levels, last)))]
        return last

    def place(node: Node) -> Node:
        origin = next((name for name in _origins(node) if name in scopes), None)
        module = "/" + "/".join(levels(node, origin)) if origin else ""
        return replace(node, module=module, subgraphs=tuple(map(placed, node.subgraphs)))

    def placed(each: Graph) -> Graph:
        return replace(each, nodes=tuple(map(place, each.nodes)))

    return placed(graph)


def _origins(node: Node) -> Iterator[str]:
    """A fused node keeps an output, or is named after one with an ending such as `_nchwc`."""
    yield from (node.name, *node.outputs)
    name = node.name.partition("/")[0]
    while name:
        yield name
        name = name.rpartition("_")[0] if not name.rpartition("_")[2].isdecimal() else ""
