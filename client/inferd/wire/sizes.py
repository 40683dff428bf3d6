"""Sizes and limits of what travels. The daemon needs these, and does not need numpy."""

import functools

from inferd.errors import InvalidArgument
from inferd.wire.frames import Map, Sequence, Tensor, Value

CHUNK_SIZE = 1 << 20
"""How much of anything large travels in one gRPC message."""

ALIGNMENT = 64
_MAX_RANK = 32
MAX_DEPTH = 32  # Protobuf parses messages 100 deep, and each list takes two.


def align(offset: int) -> int:
    return -(-offset // ALIGNMENT) * ALIGNMENT


@functools.cache
def expect_chunks() -> None:
    """Have glibc keep the memory of one chunk's copies for the next, and not fault it in again.

    It keeps twice as much as the largest block that it has seen freed. This one is never touched.
    """
    bytes(4 * CHUNK_SIZE)


def check_limits(value: Value, depth: int = 0) -> None:
    """For a value that `encode` may not have made."""
    if isinstance(value, Tensor) and len(value.shape) > _MAX_RANK:
        raise InvalidArgument(
            f"a tensor has {len(value.shape)} dimensions; the most is {_MAX_RANK}"
        )
    if isinstance(value, Sequence):
        if depth == MAX_DEPTH:
            raise InvalidArgument(f"lists are nested more than {MAX_DEPTH} deep")
        for item in value.items:
            check_limits(item, depth + 1)


def inline_size(value: Value) -> int:
    """The bytes that a value holds itself, rather than in a payload."""
    if isinstance(value, Tensor):
        return len(value.data) if isinstance(value.data, bytes) else 0
    if isinstance(value, Map):
        return inline_size(value.keys) + inline_size(value.values)
    return sum(map(inline_size, value.items)) if isinstance(value, Sequence) else 0
