"""The modules of a model from PyTorch's exporter, whose nodes have names such as `relu_44`."""

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise

from msgspec.structs import replace
from onnx import GraphProto

from inferd.analysis import walk
from inferd.analysis.graph import Graph, Node

_KEY = "pkg.torch.onnx.name_scopes"
"""Its value is a Python list, such as `['', 'encoder', 'encoder.layers.0', 'relu_44']`."""


def read_scopes(source: GraphProto) -> dict[str, str]:
    """The module of each node and tensor, by its name. Optimising the graph drops these."""
    found: dict[str, str] = {}
    for node in walk.nodes(source.node):
        for entry in (each for each in node.metadata_props if each.key == _KEY):
            scopes = ["", *filter(None, re.findall("'([^']*)'", str(entry.value))[:-1])]
            levels = (inner.removeprefix(f"{outer}.") for outer, inner in pairwise(scopes))
            found |= dict.fromkeys(filter(None, [node.name, *node.output]), "/" + "/".join(levels))
    return found


def with_scopes(graph: Graph, scopes: Mapping[str, str]) -> Graph:
    def place(node: Node) -> Node:
        module = next((scopes[name] for name in _origins(node) if name in scopes), "")
        inner = tuple(with_scopes(each, scopes) for each in node.subgraphs)
        return replace(node, module=module, subgraphs=inner)

    return replace(graph, nodes=tuple(map(place, graph.nodes)))


def _origins(node: Node) -> Iterator[str]:
    """A fused node keeps an output, or is named after one with an ending such as `_nchwc`."""
    yield from (node.name, *node.outputs)
    name = node.name.partition("/")[0]
    while name:
        yield name
        name = name.rpartition("_")[0] if not name.rpartition("_")[2].isdecimal() else ""
