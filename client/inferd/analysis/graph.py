"""A model's graph without its weights, as traces carry it."""

from collections.abc import Iterator

from msgspec import Struct

from inferd.types import Shape

Attribute = int | float | str | list[int]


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
