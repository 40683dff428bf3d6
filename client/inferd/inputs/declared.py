"""Reading what a `ValueSpec` declares: its containers, and the shapes that it allows."""

from inferd.types import Shape


def unwrap(type_: str) -> tuple[str, str]:
    """Split `sequence(float32)` into `sequence` and `float32`. A tensor has no container."""
    container, bracket, inner = type_.partition("(")
    return (container, inner.removesuffix(")")) if bracket else ("", type_)


def fits(shape: tuple[int, ...], declared: Shape | None) -> bool:
    """Whether a tensor of this shape is one that the model takes."""
    if declared is None:
        return True
    return len(shape) == len(declared) and all(
        size == wanted or not isinstance(wanted, int)
        for size, wanted in zip(shape, declared, strict=True)
    )
