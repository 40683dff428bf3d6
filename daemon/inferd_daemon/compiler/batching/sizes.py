"""Sizes as algebra: a number times some unknowns, of which the number of rows is one.

What cannot be written so, such as `length + 1`, becomes a new unknown. That loses nothing unless it
depends on the number of rows: then it is marked, and no tensor may have it as a dimension.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from math import inf, prod
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray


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
