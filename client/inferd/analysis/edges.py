"""Looking things up in a graph."""

from collections import defaultdict

from inferd.analysis.graph import Graph, Node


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

    def before(self, node: Node) -> list[Node]:
        return [self.producer[name] for name in node.inputs if name in self.producer]

    def after(self, node: Node) -> list[Node]:
        return [each for name in node.outputs for each in self._consumers.get(name, ())]
