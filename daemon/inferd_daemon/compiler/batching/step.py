"""One step of a proof: a node, what is known of its inputs, and one of its outputs."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from onnx import NodeProto, helper

from inferd_daemon.compiler.batching.sizes import ONE, Shape, Size, Tensor


class Unproved(Exception):
    """The step cannot be shown to keep rows apart."""


def require(condition: object) -> None:
    if not condition:
        raise Unproved


class Step(NamedTuple):
    node: NodeProto
    opset: int
    inputs: dict[int, Tensor]
    """By position."""
    output: int
    seen: tuple[int, ...]
    """That output's shape in the trial of one row."""
    has_constant_arguments: bool = True
    """Whether all the inputs are constant that cannot hold data."""

    @property
    def shape(self) -> Shape:
        """Of the first input."""
        return self.inputs[0].shape

    def attribute(self, name: str, default: Any = None) -> Any:
        found = (helper.get_attribute_value(a) for a in self.node.attribute if a.name == name)
        return next(found, default)

    def axis(self, default: int) -> int:
        return int(self.attribute("axis", default) % len(self.shape))

    def sizes(self, position: int, name: str = "", default: Iterable[int] = ()) -> list[Size]:
        """An argument. Older opsets have it as an attribute, and newer ones as an input."""
        if position not in self.inputs:
            return [Size(number) for number in self.attribute(name, default)]
        if (values := self.inputs[position].values) is None:
            raise Unproved
        return list(values.flat)

    def numbers(self, position: int, name: str = "", default: Iterable[int] = ()) -> list[int]:
        """An argument that must be the same at all sizes."""
        sizes = self.sizes(position, name, default)
        require(all(size.is_known for size in sizes))
        return [int(size.factor) for size in sizes]

    def axes(self, position: int, default: Iterable[int] = ()) -> list[int]:
        return [axis % len(self.shape) for axis in self.numbers(position, "axes", default)]

    def derived(self, axis: int, sources: Sequence[Size], least: float = 0) -> Size:
        """A dimension of the output that comes, in any way, from these sizes and the arguments.

        No row may lie along those. If they are all known, the trial has shown the result.
        """
        require(not any(size.grows for size in sources))
        if self.has_constant_arguments and all(size.is_known for size in sources):
            return Size(self.seen[axis])
        return Size.unknown(self.seen[axis], least)

    def resized(self, axes: Iterable[int]) -> Shape:
        """The first input's shape, for an operator that changes the length of these axes."""
        changed = {axis: self.derived(axis, [self.shape[axis]]) for axis in axes}
        return tuple(changed.get(axis, size) for axis, size in enumerate(self.shape))

    def broadcast(self, shapes: Sequence[Shape]) -> Shape:
        """The output's leading dimensions, given the shapes that are broadcast to make them."""
        rank = max(map(len, shapes))
        padded = ((ONE,) * (rank - len(shape)) + shape for shape in shapes)
        return tuple(self.merged(*column) for column in enumerate(zip(*padded, strict=True)))

    def merged(self, axis: int, sizes: Iterable[Size]) -> Size:
        """One dimension of a broadcast."""
        distinct = [size for size in dict.fromkeys(sizes) if size != ONE] or [ONE]
        if any(size.grows for size in distinct):
            # Two counts of rows agree, or a batch would fail. Any other size might match by chance.
            require(all(size.is_per_row for size in distinct))
            return distinct[0]
        if len(distinct) == 1:
            return distinct[0]
        known = (size for size in distinct if size.is_known)
        return next(known, None) or self.derived(axis, distinct, min(s.least for s in distinct))
