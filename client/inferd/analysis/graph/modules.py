"""The part of the source model that a node came from, which outlasts fusion and quantization."""

import re

from inferd.analysis.graph.structure import Edges, Graph, Node

# What onnxruntime appends as further levels of a name. Other renamings, such as `_quant` and
# `_nchwc`, change only the last level, which is not part of the module.
_APPENDED = re.compile(r"(\w*Fusion|duplicated)?(_token_\d+)*")


def module_of(node_name: str) -> str:
    """`/encoder/dense` for `/encoder/dense/MatMul_quant`, `/` for `/Add`, and empty for `Add_3`."""
    # TensorFlow's converters join the names of the nodes that they fuse with semicolons.
    levels = node_name.partition(";")[0].split("/")
    while len(levels) > 1 and _APPENDED.fullmatch(levels[-1]):
        levels.pop()
    return "/".join(levels[:-1]) or ("/" if len(levels) > 1 else "")


def up_to(module: str, depth: int | None) -> str:
    """The module that holds this one and is at most so many levels deep."""
    return (
        module if depth is None else "/".join(module.split("/")[: depth + module.startswith("/")])
    )


def node_modules(graph: Graph) -> dict[str, str]:
    """The module of every node, subgraphs included, by the node's name.

    A fusion that names its node `BiasGelu` keeps the name of its output. A node that was put in,
    such as a `Cast` or a change of layout, belongs to the node that it serves.
    """
    edges = Edges(graph)
    named = {name: _named(node) for name, node in edges.nodes.items()}
    # Subgraphs side by side may all use one name for a tensor, so its readers are searched once.
    first_reader: dict[str, str] = {}
    for name, node in edges.nodes.items():
        for tensor in filter(None, node.inputs) if named[name] else ():
            first_reader.setdefault(tensor, named[name])

    def beside(node: Node) -> str:
        after = map(first_reader.get, node.outputs)
        return next(filter(None, (*after, *(named[each.name] for each in edges.before(node)))), "")

    return {name: named[name] or beside(node) for name, node in edges.nodes.items()}


def _named(node: Node) -> str:
    return node.module or next(filter(None, map(module_of, (node.name, *node.outputs))), "")
