"""A model's graph without its weights, as traces carry it, and an index of its edges."""

import re
from collections.abc import Iterator

from msgspec import Struct

from inferd.types import Shape

Attribute = int | float | str | list[int]

_TOKENS = re.compile(r"(_token_\d+)+$")


class TensorType(Struct, frozen=True, array_like=True):
    dtype: str
    shape: Shape | None


class Node(Struct, frozen=True, omit_defaults=True):
    name: str
    """Unique in the whole model, subgraphs included."""
    op_type: str
    inputs: tuple[str, ...]
    """An optional input that is left out has the empty name."""
    outputs: tuple[str, ...]
    domain: str = ""
    attributes: dict[str, Attribute] = {}
    """The short ones: no tensors, and no long lists or strings."""
    subgraphs: tuple["Graph", ...] = ()
    module: str = ""
    """Where the exporter has said so in another way than by the name."""


class Graph(Struct, frozen=True):
    nodes: tuple[Node, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    weights: dict[str, TensorType]
    values: dict[str, TensorType]
    """The types of the other tensors, as far as they are known without running the model."""

    def walk(self) -> Iterator["Graph"]:
        """This graph and every graph inside it."""
        yield self
        for node in self.nodes:
            for graph in node.subgraphs:
                yield from graph.walk()


class Edges:
    """A graph and those inside it, by name. Inner graphs use the tensors of outer ones."""

    def __init__(self, graph: Graph) -> None:
        graphs = list(graph.walk())
        self.nodes = {node.name: node for each in graphs for node in each.nodes}
        self.weights = {name: kind for each in graphs for name, kind in each.weights.items()}
        self.producer = {
            name: node for node in self.nodes.values() for name in node.outputs if name
        }

    def find(self, name: str, op_type: str) -> Node | None:
        """The node that an event names. A model that is optimised as it loads renames some."""
        node = self.nodes.get(name) or self.nodes.get(_TOKENS.sub("", name))
        return node if node and node.op_type == op_type else None

    def before(self, node: Node) -> list[Node]:
        return [self.producer[name] for name in node.inputs if name in self.producer]
