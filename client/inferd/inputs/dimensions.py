"""Choosing a size for each dimension that a model leaves free."""

import re
from collections.abc import Mapping, Sequence

from inferd.errors import InvalidArgument
from inferd.types import ValueSpec, format_shape

SEQUENCE_NAME = r"seq|length|token|time|frame|phone"
"""What the name of a dimension contains if it counts the steps of a sequence."""

_SEQUENCE = 16
_IMAGE_SIDE = 224
_CHANNELS = 3
_AUDIO_SAMPLES = 16_000
_COMMON_SIZES = (512, 256, 128, 48, 64, 32)
_MAX_TRIALS = 32
_DEFAULTS = (
    (r"batch|^[nb]$", 1),
    (r"past|cache", 0),
    (r"height|width|^[hw]$", _IMAGE_SIDE),
    (r"channel|^c$", _CHANNELS),
    (r"num_samples|audio|wave", _AUDIO_SAMPLES),
    (SEQUENCE_NAME, _SEQUENCE),
)

# Exporters give a decoder's mask these names, whatever the number of new tokens.
_PAST_AND_NEW = re.compile(r"total_seq\w*|past_seq\w* ?\+ ?1")
# A recurrent layer's state is [layers,batch,hidden].
_STATE = re.compile(r"state|(?:initial_)?[hc]_?[0n]?")
_TERM = r"\s*\w+\s*(?:(?:\*|//?)\s*\w+\s*)*"
_EXPRESSION = re.compile(rf"{_TERM}(?:[+-]{_TERM})*")


class Dimensions:
    """The shapes of a model's inputs, in which a named dimension has one size throughout."""

    def __init__(
        self,
        specs: Sequence[ValueSpec],
        sizes: Mapping[str, int],
        shapes: Mapping[str, tuple[int, ...]],
    ) -> None:
        """`sizes` fixes dimensions by name, and `shapes` fixes whole inputs."""
        self._specs, self._shapes = specs, shapes
        self._defaults = _default_sizes(specs)
        self._fixed = dict(sizes)
        for name, size in sizes.items():
            if name not in self._defaults:
                names = ", ".join(self._defaults)
                known = f"its dimensions are {names}" if names else "none of its dimensions is free"
                raise InvalidArgument(f"the model has no dimension {name!r}; {known}")
            if size < 0:
                raise InvalidArgument(f"dimension {name!r} must be 0 or more, not {size}")
        for spec in specs:
            shape = shapes.get(spec.name)
            if shape is None or spec.shape is None or len(shape) != len(spec.shape):
                continue
            for declared, size in zip(_named_shape(spec), shape, strict=True):
                if not isinstance(declared, str):
                    continue
                if sizes.get(declared, size) != size:
                    raise InvalidArgument(
                        f"dimension {declared!r} is set to {sizes[declared]}, but input "
                        f"{spec.name!r} is {format_shape(shape)}, which makes it {size}"
                    )
                self._fixed.setdefault(declared, size)

    def shape(self, spec: ValueSpec) -> tuple[int, ...]:
        """The shape for one input. One of unknown rank is a vector."""
        if spec.name in self._shapes:
            return self._shapes[spec.name]
        if spec.shape is None:
            return (1,)
        return tuple(map(self._size, _named_shape(spec)))

    def guesses(self) -> dict[str, int]:
        """The dimensions of required inputs that nothing fixes or computes, with their sizes."""
        return {
            name: size
            for name, size in _default_sizes([s for s in self._specs if s.required]).items()
            if not (name in self._fixed or _is_expression(name) or _PAST_AND_NEW.fullmatch(name))
        }

    def alternatives(self, failure: str) -> list[tuple[str, int]]:
        """Sizes to try, each for one dimension, after the model failed with this message.

        The message often has the size that is needed. A batch of one is not the trouble.
        """
        vectors = {shape[0] for shape in map(_named_shape, self._specs) if len(shape) == 1}
        guesses = {name: n for name, n in self.guesses().items() if n > 1 or name in vectors}
        mentioned = sorted(map(int, re.findall(r"(?<![\w.])[1-9]\d{0,3}\b", failure)), reverse=True)
        sizes = dict.fromkeys((*_COMMON_SIZES, *mentioned, 1))
        trials = [(name, size) for size in sizes for name in guesses if size != guesses[name]]
        return trials[:_MAX_TRIALS]

    @property
    def past(self) -> int:
        """How many tokens a decoder has seen before the new ones."""
        return self._first(r"past\w*", otherwise=0)

    def _first(self, pattern: str, *, otherwise: int) -> int:
        names = (name for name in self._defaults if re.fullmatch(pattern, name))
        return next(map(self._size, names), otherwise)

    def _size(self, name: int | str) -> int:
        if isinstance(name, int) or name.isdecimal():
            return int(name)
        if name in self._fixed:
            return self._fixed[name]
        if _PAST_AND_NEW.fullmatch(name):
            return self.past + self._first(r"seq\w*", otherwise=1)
        if _is_expression(name):
            terms = re.findall(r"([+-]?)([^+-]+)", name)
            return max(0, sum(self._product(t) * (-1 if sign == "-" else 1) for sign, t in terms))
        return self._defaults[name]

    def _product(self, term: str) -> int:
        product = 1
        for operator, factor in re.findall(r"([*/]*)\s*(\w+)", term):
            size = self._size(factor)
            product = product // max(size, 1) if "/" in operator else product * size
        return product


def _named_shape(spec: ValueSpec) -> tuple[int | str, ...]:
    """The declared shape, in which a free dimension with no name is called `INPUT.AXIS`."""
    return tuple(
        f"{spec.name}.{axis}" if size is None or size == "?" else size
        for axis, size in enumerate(spec.shape or ())
    )


def _default_sizes(specs: Sequence[ValueSpec]) -> dict[str, int]:
    """Every name that a dimension has, or that an expression uses, with its usual size."""
    defaults: dict[str, int] = {}
    for spec in specs:
        for axis, size in enumerate(_named_shape(spec)):
            if not isinstance(size, str):
                continue
            if size == f"{spec.name}.{axis}":
                defaults[size] = _by_position(spec, axis)
                continue
            parts = re.findall(r"\b[^\W\d]\w*", size) if _is_expression(size) else []
            for name in (size, *parts):
                by_name = (usual for word, usual in _DEFAULTS if re.search(word, name.lower()))
                defaults.setdefault(name, next(by_name, _by_position(spec, axis)))
    return defaults


def _is_expression(name: str) -> bool:
    operands = re.split(r"\s*[-+*/]+\s*", name.strip())
    return (
        len(operands) > 1
        and _EXPRESSION.fullmatch(name) is not None
        and all(operand.isdecimal() or operand.isidentifier() for operand in operands)
    )


def _by_position(spec: ValueSpec, axis: int) -> int:
    """A size for a dimension whose name says nothing."""
    shape = spec.shape or ()
    if axis == 0 or (axis == 1 and len(shape) == 3 and _STATE.fullmatch(spec.name.lower())):
        return 1
    if len(shape) == 4:
        channels_last = shape[3] in (1, _CHANNELS)
        if axis == 1 and not channels_last:
            return _CHANNELS
        if channels_last or shape[1] in (1, _CHANNELS) or not isinstance(shape[1], int):
            return _IMAGE_SIDE
    return _SEQUENCE
