"""What a config.pbtxt says about a model's tensors. It is stored with each version."""

import math
from collections.abc import Sequence
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import replace

from inferd.errors import LoadFailed
from inferd.types import ValueSpec

Dims = tuple[int, ...]
FREE = -1
TYPES = {
    "BOOL": ("bool", "bool_contents"),
    "INT8": ("int8", "int_contents"),
    "INT16": ("int16", "int_contents"),
    "INT32": ("int32", "int_contents"),
    "INT64": ("int64", "int64_contents"),
    "UINT8": ("uint8", "uint_contents"),
    "UINT16": ("uint16", "uint_contents"),
    "UINT32": ("uint32", "uint_contents"),
    "UINT64": ("uint64", "uint64_contents"),
    "FP16": ("float16", ""),
    "BF16": ("bfloat16", ""),
    "FP32": ("float32", "fp32_contents"),
    "FP64": ("float64", "fp64_contents"),
    "BYTES": ("string", "bytes_contents"),
}
"""For each of the protocol's types: inferd's name, and the field that holds typed contents."""
DATATYPES = {ours: theirs for theirs, (ours, _) in TYPES.items()}
PLATFORM, BACKEND = "onnxruntime_onnx", "onnxruntime"
CONFIG_TYPES = {
    ours: "TYPE_" + theirs.replace("BYTES", "STRING") for ours, theirs in DATATYPES.items()
}
_TRITONS_MAX_BATCH = 4
"""What Triton takes where a config lacks its inputs or its outputs, and the model has rows."""


class TensorConfig(Struct, frozen=True, omit_defaults=True):
    """Its shapes leave out the batch dimension, if the config has one."""

    type: str = ""
    """As in `ValueSpec`, or empty if the config does not say."""
    dims: Dims | None = None
    """The shape that clients see, or None if the config does not say."""
    reshape: Dims | None = None
    """The shape that the model has, if that is another."""
    optional: bool = False
    format: int = 0
    label_filename: str = ""
    labels: tuple[str, ...] = ()


class TritonConfig(Struct, frozen=True, omit_defaults=True):
    """A model's config.pbtxt, which only KServe calls follow. It is empty if there is none."""

    max_batch_size: int = 0
    inputs: dict[str, TensorConfig] = {}
    outputs: dict[str, TensorConfig] = {}
    parameters: dict[str, str] = {}

    @property
    def has_shapes(self) -> bool:
        return any(t.dims is not None for t in (*self.inputs.values(), *self.outputs.values()))

    def with_batch(self, dims: Dims) -> Dims:
        return (FREE, *dims) if self.max_batch_size else dims

    def fitted(self, inputs: Sequence[ValueSpec], outputs: Sequence[ValueSpec]) -> "TritonConfig":
        """Check it against a model's signature, and add what Triton would infer from that."""
        config = self
        if not (self.max_batch_size or (self.inputs and self.outputs)):
            listed, specs = (self.inputs, inputs) if self.inputs else (self.outputs, outputs)
            if any(_lacks_batch(listed.get(spec.name), spec) for spec in specs):
                config = replace(self, max_batch_size=_TRITONS_MAX_BATCH)
        return replace(
            config,
            inputs={n: config._fit("input", n, t, inputs) for n, t in self.inputs.items()},
            outputs={n: config._fit("output", n, t, outputs) for n, t in self.outputs.items()},
        )

    def _fit(
        self, kind: str, name: str, tensor: TensorConfig, specs: Sequence[ValueSpec]
    ) -> TensorConfig:
        spec = next((each for each in specs if each.name == name), None)
        if spec is None:
            known = ", ".join(each.name for each in specs)
            raise LoadFailed(
                f"config.pbtxt has the {kind} {name!r}, but the model's {kind}s are {known}; "
                "correct its name"
            )

        def mismatch(says: str, key: str) -> LoadFailed:
            return LoadFailed(
                f"config.pbtxt makes {kind} {name!r} {says}, but the model has {spec.describe()}; "
                f"correct its {key}"
            )

        if tensor.type not in ("", spec.type):
            raise mismatch(tensor.type, "data_type")
        if tensor.optional and spec.required:
            raise mismatch("optional", "`optional`, since the model has no default for it")
        if (dims := _model_dims(tensor)) is None or spec.shape is None:
            return tensor
        shape = self.with_batch(dims)
        if spec.shape == () and set(shape) == {1}:  # Triton has no scalars, so they are given so.
            return replace(tensor, reshape=())
        if not fits(shape, declared_dims(spec)):
            raise mismatch(f"of shape {list(shape)}", "dims, its reshape or max_batch_size")
        return tensor


def declared_dims(spec: ValueSpec) -> Dims:
    """A model's own shape in Triton's terms, which have no unknown rank."""
    if spec.shape is None:
        return (FREE,)
    return tuple(size if isinstance(size, int) else FREE for size in spec.shape)


def fits(a: Dims, b: Dims) -> bool:
    return len(a) == len(b) and all(m == n or FREE in (m, n) for m, n in zip(a, b, strict=True))


def can_reshape(a: Dims, b: Dims) -> bool:
    """Whether they have as many elements before, between and after their free dimensions."""

    def counts(dims: Dims) -> list[int]:
        cuts = [-1, *(n for n, size in enumerate(dims) if size == FREE), len(dims)]
        return [math.prod(dims[start + 1 : end]) for start, end in pairwise(cuts)]

    return counts(a) == counts(b)


def reshaped(shape: Dims, source: Dims, target: Dims) -> Dims:
    """`target`, with the sizes that `shape` has in the free dimensions of `source`, in order."""
    free = (size for size, declared in zip(shape, source, strict=True) if declared == FREE)
    return tuple(next(free) if size == FREE else size for size in target)


def _model_dims(tensor: TensorConfig) -> Dims | None:
    return tensor.dims if tensor.reshape is None else tensor.reshape


def _lacks_batch(tensor: TensorConfig | None, spec: ValueSpec) -> bool:
    if tensor is None or (dims := _model_dims(tensor)) is None or not spec.shape:
        return False
    return len(spec.shape) == len(dims) + 1 and declared_dims(spec)[0] == FREE
