"""Sizes as algebra: a number times some unknowns, of which the number of rows is one.

What cannot be written so, such as `length + 1`, becomes a new unknown. That loses nothing unless it
depends on the number of rows: then it is marked, and no tensor may have it as a dimension.

One step of a proof: a node, what is known of its inputs, and one of its outputs.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import inf, prod
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray
from onnx import NodeProto, helper


@dataclass(frozen=True, eq=False)
class Unknown:
    seen: float
    """Its value in the trial of one row."""
    least: float
    """A bound that it never goes below."""
    grows: bool = False
    """Whether it depends on the number of rows."""


_ROWS = Unknown(1, 1, grows=True)


@dataclass(frozen=True)
class Size:
    factor: float
    unknowns: tuple[Unknown, ...] = ()

    @staticmethod
    def unknown(seen: float, least: float = -inf, *, grows: bool = False) -> "Size":
        return Size(1, (Unknown(seen, least, grows),))

    @property
    def is_known(self) -> bool:
        return not self.unknowns

    @property
    def grows(self) -> bool:
        return any(each.grows for each in self.unknowns)

    @property
    def is_per_row(self) -> bool:
        """Whether it is the number of rows, times something that is the same for any batch."""
        return [each for each in self.unknowns if each.grows] == [_ROWS]

    @property
    def least(self) -> float:
        if self.unknowns and min(self.factor, *(each.least for each in self.unknowns)) < 0:
            return -inf
        return self.factor * prod(each.least for each in self.unknowns)

    def in_trial(self, rows: int) -> float:
        return self.factor * prod(rows if each is _ROWS else each.seen for each in self.unknowns)

    def __mul__(self, other: "Size") -> "Size":
        factor = self.factor * other.factor
        return Size(factor, tuple(sorted(self.unknowns + other.unknowns, key=id)) if factor else ())

    def plus(self, other: "Size") -> "Size | None":
        if ZERO in (self, other):
            return other if self == ZERO else self
        if self.unknowns != other.unknowns:
            return None
        return Size(self.factor + other.factor) * Size(1, self.unknowns)

    def over(self, other: "Size") -> "Size | None":
        """The quotient, if there is never a remainder."""
        mine, theirs = Counter(self.unknowns), Counter(other.unknowns)
        if other.least < 1 or self.factor % other.factor or not theirs <= mine:
            return None
        return Size(self.factor // other.factor, tuple((mine - theirs).elements()))


ROWS, ZERO, ONE, MINUS_ONE = Size(1, (_ROWS,)), Size(0), Size(1), Size(-1)

Shape: TypeAlias = tuple[Size, ...]


def product(sizes: Iterable[Size]) -> Size:
    return prod(sizes, start=ONE)


def rows_axis(shape: Shape) -> int | None:
    return next((axis for axis, size in enumerate(shape) if size.grows), None)


class Tensor(NamedTuple):
    """What a proof knows of a tensor.

    If one of its dimensions grows, it holds rows: each row of the batch has its own stretch of that
    axis, in order, and equal to what it would give alone. If none does, it has no caller's data.
    """

    shape: Shape
    values: NDArray[Any] | None = None
    """A `Size` for each element, if it is small and computed from shapes and constants alone."""
    is_constant: bool = False
    """Whether it is the same for every batch, and at all the sizes that the proof covers."""

    @property
    def has_rows(self) -> bool:
        return rows_axis(self.shape) is not None

    @property
    def counts_rows(self) -> bool:
        return self.values is not None and any(size.grows for size in self.values.flat)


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
