"""Seeded random inputs that a model accepts.

A model declares types and shapes but not meanings, so those are guessed from the inputs' names.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.errors import InvalidArgument
from inferd.inputs.declared import fits, unwrap
from inferd.inputs.dimensions import Dimensions
from inferd.types import ValueSpec, format_shape
from inferd.wire import dtypes

_ITEMS = 3
"""The length of a sequence or a map."""
_WORDS = ("alder", "birch", "cedar", "elm", "hazel", "larch", "maple", "oak", "pine", "rowan")

_SEGMENTS = re.compile(r"token_?type|segment_?id|type_?ids")
_POSITIONS = re.compile(r"position|pos_?ids")
_LENGTHS = re.compile(r"(?:^|_)len(?:gth)?s?$")
_FACTOR = re.compile(r"scale|speed|temperature|penalty|(?:^|_)(?:rate|ratio|std|var|sigma)s?$")
_SAMPLE_RATE = re.compile(r"sr|sampl(?:e|ing)_?rate")


def is_mask(name: str) -> bool:
    """Whether an input is a mask. ONNX does not say, so this goes by its name."""
    return "mask" in name.lower()


def random_inputs(
    specs: Sequence[ValueSpec],
    *,
    sizes: Mapping[str, int] | None = None,
    shapes: Mapping[str, tuple[int, ...]] | None = None,
    given: Mapping[str, object] | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """The `given` inputs, with a random value for each required one that they lack.

    `sizes` fixes dimensions by name, and `shapes` fixes whole shapes by the name of the input,
    which is then made even if it is not required. The given arrays fix the dimensions they have.
    """
    given, shapes = given or {}, shapes or {}
    if seed < 0:
        raise InvalidArgument(f"the seed must be 0 or more, not {seed}")
    _check_shapes(specs, shapes)
    known = {name: value.shape for name, value in given.items() if isinstance(value, np.ndarray)}
    dimensions = Dimensions(specs, sizes or {}, {**shapes, **known})
    inputs = dict(given)
    for index, spec in enumerate(specs):
        if spec.name in given or not (spec.required or spec.name in shapes):
            continue
        # A generator each, so that giving one input does not change the others.
        maker = _Maker(spec, specs, dimensions, np.random.default_rng([seed, index]))
        inputs[spec.name] = maker.value(spec.type)
    return inputs


def count_elements(specs: Sequence[ValueSpec], shapes: Mapping[str, tuple[int, ...]]) -> int:
    """About how many values `random_inputs` would make."""
    dimensions = Dimensions(specs, {}, shapes)
    return sum(math.prod(dimensions.shape(s)) for s in specs if s.required or s.name in shapes)


def _check_shapes(specs: Sequence[ValueSpec], shapes: Mapping[str, tuple[int, ...]]) -> None:
    by_name = {spec.name: spec for spec in specs}
    for name, shape in shapes.items():
        if name not in by_name:
            raise InvalidArgument(f"the model has no input {name!r}; it takes {', '.join(by_name)}")
        spec = by_name[name]
        if min(shape, default=0) < 0 or not fits(shape, spec.shape):
            raise InvalidArgument(
                f"input {name!r} cannot be {format_shape(shape)}: the model takes {spec.describe()}"
            )


class _Maker:
    """Makes the value of one input."""

    def __init__(
        self,
        spec: ValueSpec,
        specs: Sequence[ValueSpec],
        dimensions: Dimensions,
        generator: "np.random.Generator",  # Quoted, since numpy.random takes megabytes to import.
    ) -> None:
        self._spec = spec
        self._name = spec.name.lower()
        self._specs = specs
        self._dimensions = dimensions
        self._generator = generator

    def value(self, type_: str) -> Any:
        container, inner = unwrap(type_)
        if container == "optional":
            return self.value(inner)
        if container == "sequence":
            return [self.value(inner) for _ in range(_ITEMS)]
        if container == "map":
            keys = _WORDS[:_ITEMS] if inner.startswith("string,") else range(_ITEMS)
            return dict(zip(keys, self._tensor((_ITEMS,)).tolist(), strict=True))
        shape = self._dimensions.shape(self._spec)
        try:
            return self._tensor(shape)
        except (MemoryError, ValueError) as error:
            raise InvalidArgument(
                f"input {self._spec.name!r} would be {format_shape(shape)}, which does not fit "
                "in memory; set smaller dimensions"
            ) from error

    def _tensor(self, shape: tuple[int, ...]) -> NDArray[Any]:
        dtype = self._spec.dtype
        values: Any
        if dtype == "string":
            values = self._generator.choice(_WORDS, shape)
        elif is_mask(self._name):
            values = np.ones(shape, np.int8)
        elif dtype == "bool":
            values = self._bools(shape)
        elif "int" in dtype:
            values = self._integers(shape)
        elif _FACTOR.search(self._name) or dtype == "float8_e8m0fnu":  # That type has no sign.
            values = self._generator.uniform(0.9, 1.1, shape)
        else:
            values = self._generator.standard_normal(shape, dtype=np.float32)
        return np.asarray(values).astype(dtypes.named(dtype), copy=False)

    def _bools(self, shape: tuple[int, ...]) -> NDArray[Any]:
        if "use_cache" in self._name:
            return np.full(shape, self._dimensions.past > 0)
        return self._generator.integers(0, 2, shape, dtype=np.bool_)

    def _integers(self, shape: tuple[int, ...]) -> NDArray[Any]:
        if _SEGMENTS.search(self._name):
            return np.zeros(shape, np.int64)
        if _POSITIONS.search(self._name) and shape:
            positions = self._dimensions.past + np.arange(shape[-1])
            return np.broadcast_to(positions, shape).copy()
        if _LENGTHS.search(self._name) and (length := self._measured_length()) is not None:
            return np.full(shape, length)
        if _SAMPLE_RATE.fullmatch(self._name):
            return np.full(shape, 16_000)
        largest = _largest(self._spec.dtype)
        if self._spec.index_limit:
            return self._generator.integers(0, min(self._spec.index_limit, largest + 1), shape)
        return self._generator.integers(1, min(3, largest) + 1, shape)

    def _measured_length(self) -> int | None:
        """The sequence dimension of the input that this one measures: `x` for `x_lengths`."""
        stem = _LENGTHS.sub("", self._name)
        others = [spec for spec in self._specs if spec is not self._spec]
        for spec in sorted(others, key=lambda spec: not spec.name.lower().startswith(stem)):
            declared = spec.shape or ()
            shape = self._dimensions.shape(spec)
            if len(declared) == len(shape) > 1:
                free = (
                    axis for axis in range(1, len(shape)) if not isinstance(declared[axis], int)
                )
                return shape[next(free, 1)]
        return None


def _largest(dtype: str) -> int:
    unsigned, _, bits = dtype.partition("int")
    return (1 << (int(bits) - (not unsigned))) - 1
