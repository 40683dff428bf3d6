"""Looking things up in a graph."""

import re
from collections import defaultdict

from inferd.analysis.graph import Graph, Node

_TOKENS = re.compile(r"(_token_\d+)+$")


class Edges:
    """A graph and those inside it, by name. Inner graphs use the tensors of outer ones."""

    def __init__(self, graph: Graph) -> None:
        graphs = list(graph.walk())
        self.nodes = {node.name: node for each in graphs for node in each.nodes}
        self.weights = {name: kind for each in graphs for name, kind in each.weights.items()}
        self.producer = {
            name: node for node in self.nodes.values() for name in node.outputs if name
        }
        self._consumers = defaultdict[str, list[Node]](list)
        for node in self.nodes.values():
            for name in filter(None, node.inputs):
                self._consumers[name].append(node)

    def find(self, name: str, op_type: str) -> Node | None:
        """The node that an event names. A model that is optimised as it loads renames some."""
        node = self.nodes.get(name) or self.nodes.get(_TOKENS.sub("", name))
        return node if node and node.op_type == op_type else None

    def before(self, node: Node) -> list[Node]:
        return [self.producer[name] for name in node.inputs if name in self.producer]

    def after(self, node: Node) -> list[Node]:
        return [each for name in node.outputs for each in self._consumers.get(name, ())]
