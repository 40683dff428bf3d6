"""Holding a value to what its `ValueSpec` declares: containers, element type and shape."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numpy.typing import NDArray

from inferd.errors import InvalidArgument
from inferd.types import Shape, ValueSpec, format_shape


def unwrap(type_: str) -> tuple[str, str]:
    """Split `sequence(float32)` into `sequence` and `float32`. A tensor has no container."""
    container, bracket, inner = type_.partition("(")
    return (container, inner.removesuffix(")")) if bracket else ("", type_)


def is_tensor(spec: ValueSpec) -> bool:
    """Whether the input takes one tensor, be it optional."""
    return spec.type in (spec.dtype, f"optional({spec.dtype})")


def fits(shape: tuple[int, ...], declared: Shape | None) -> bool:
    """Whether a tensor of this shape is one that the model takes."""
    if declared is None:
        return True
    return len(shape) == len(declared) and all(
        size == wanted or not isinstance(wanted, int)
        for size, wanted in zip(shape, declared, strict=True)
    )


def shaped(array: NDArray[Any], declared: Shape | None) -> NDArray[Any]:
    """The array with the dimensions of 1 that people leave out, such as a batch of one."""
    if declared is None:
        return array
    ones = (1,) * (len(declared) - array.ndim)
    shapes = [ones + array.shape, array.shape + ones]
    if array.size == 1:
        shapes.append((1,) * len(declared))
    elif array.size == 0:  # `[]` cannot spell the dimensions that follow its 0.
        rest = declared[array.ndim :]
        shapes = [array.shape + tuple(size if isinstance(size, int) else 0 for size in rest)]
    for shape in shapes:
        if fits(shape, declared):
            return array.reshape(shape)
    raise InvalidArgument(f"its shape is {format_shape(array.shape)}")


@contextmanager
def reading(spec: ValueSpec) -> Iterator[None]:
    """Add what the model takes to any complaint about the value of this input."""
    try:
        yield
    except InvalidArgument as error:
        raise InvalidArgument(f"{error}; input {spec.name!r} takes {spec.describe()}") from error
