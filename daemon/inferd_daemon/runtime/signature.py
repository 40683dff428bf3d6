"""The one place where a call is checked against what its model takes."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.errors import InvalidArgument
from inferd.types import ValueSpec, format_shape
from inferd.wire import codec, dtypes
from inferd.wire.frames import Map, Sequence, Span, Tensor, TensorRef, Value
from inferd.wire.sizes import check_limits
from inferd_daemon.ipc.artifacts import Description
from inferd_daemon.runtime import small_types
from inferd_daemon.runtime.binding import StoredTensor

_FLOATS = frozenset(dtypes.CODES[name] for name in ("float16", "float32", "float64"))
_SMALL_TENSOR = 4096
_MAX_EMPTY_ITEMS = 1 << 20
_NONE: Mapping[str, StoredTensor] = MappingProxyType({})


class Signature:
    def __init__(self, model: str, description: Description) -> None:
        self._model = model
        self.inputs = {spec.name: _Input(spec) for spec in description.inputs}
        self.required = {spec.name for spec in description.inputs if spec.required}
        self.outputs = {spec.name: spec for spec in description.outputs}
        self._all_outputs = list(self.outputs)

    def feed(
        self,
        values: dict[str, Value],
        payload: memoryview,
        stored: Mapping[str, StoredTensor] = _NONE,
    ) -> dict[str, Any]:
        """The inputs as onnxruntime takes them. Only large float tensors stay in shared memory."""
        # gRPC does not keep the order of a call's inputs, so which mistake is reported must not
        # depend on it.
        if not values.keys() <= self.inputs.keys():
            unknown = min(values.keys() - self.inputs.keys())
            raise InvalidArgument(
                f"model {self._model!r} has no input {unknown!r}; it takes {self.describe()}"
            )
        feed: dict[str, Any] = {}
        for name, expected in self.inputs.items():
            value = values.get(name)
            if (
                type(value) is Tensor
                and type(data := value.data) is bytes
                and (value.dtype, value.shape, len(data)) == expected.accepted
            ):
                feed[name] = np.ndarray(value.shape, expected.dtype, data)
                continue
            if value is None and not (
                name in stored or (name in values and expected.spec.required)
            ):
                continue
            try:
                feed[name] = (
                    expected.check_stored(stored[name])
                    if name in stored
                    else expected.read(value, payload)
                )
            except _Mismatch:
                if name in stored:
                    value = TensorRef(0, stored[name].code, stored[name].shape)
                raise InvalidArgument(
                    f"input {name!r} of model {self._model!r} is {describe(value)}, "
                    f"but the model takes {expected.spec.describe()}"
                ) from None
            except InvalidArgument as error:
                raise InvalidArgument(
                    f"input {name!r} of model {self._model!r}: {error}; "
                    f"the model takes {expected.spec.describe()}"
                ) from None
        if len(feed) < len(self.inputs) and (missing := self.required - feed.keys()):
            raise InvalidArgument(
                f"the call to model {self._model!r} lacks {', '.join(map(repr, sorted(missing)))}; "
                f"it takes {self.describe()}"
            )
        return feed

    def output_names(self, wanted: list[str] | None) -> list[str]:
        if not wanted:
            return self._all_outputs
        for name in wanted:
            if name not in self.outputs:
                raise InvalidArgument(
                    f"model {self._model!r} has no output {name!r}; "
                    f"it gives {_list(self.outputs.values())}"
                )
        return list(dict.fromkeys(wanted))

    def describe(self) -> str:
        return _list(expected.spec for expected in self.inputs.values()) or "no inputs"


class _Mismatch(Exception):
    """A value is not of the kind, type or shape that its input takes."""


class _Input:
    __slots__ = ("accepted", "code", "dtype", "optional", "spec", "type")

    def __init__(self, spec: ValueSpec) -> None:
        self.spec = spec
        self.optional = spec.type.startswith("optional(")
        self.type = spec.type[len("optional(") : -1] if self.optional else spec.type
        self.code = dtypes.CODES.get(self.type)
        """None unless it is a tensor."""
        self.dtype = next((t for t, code in dtypes.PLAIN_CODES.items() if code == self.code), None)
        self.accepted: tuple[int, tuple[int, ...], int] | None = None
        """The type, shape and size that fitted last, which the next call is likely to have too."""

    def read(self, value: Value, payload: memoryview) -> Any:
        check_limits(value)
        if self.code is None:
            return _container(value, self.type, payload)
        array = _tensor(value, self.code, payload)
        self._check_shape(array.shape)
        if self.dtype is not None:
            self.accepted = self.code, array.shape, array.nbytes
        return small_types.to_ort(array, self.code) if self.code in dtypes.SMALL else array

    def check_stored(self, stored: StoredTensor) -> StoredTensor:
        if stored.code != self.code:
            raise _Mismatch
        self._check_shape(stored.shape)
        return stored

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        declared = self.spec.shape
        if declared is None or (declared, shape) == ((), (1,)):  # Exporters mix these two up.
            return
        if len(shape) != len(declared) or any(
            isinstance(size, int) and size != given
            for size, given in zip(declared, shape, strict=True)
        ):
            raise _Mismatch


def describe(value: Value, *, plain: bool = False) -> str:
    """A value's type and shape, such as `float32[1,16]`. Unless `plain`, a list is called one."""
    if isinstance(value, Tensor):
        name = dtypes.NAMES.get(value.dtype, "unknown")
        if value.untyped and not plain:
            kind = "text" if value.dtype == dtypes.STRING else "a number"
            return f"a list of shape {format_shape(value.shape)}" if value.shape else kind
        return name + format_shape(value.shape)
    if isinstance(value, TensorRef):
        tensor = dtypes.NAMES.get(value.dtype, "tensor") + format_shape(value.shape)
        return tensor if plain else f"a session's {tensor}"
    if isinstance(value, Sequence):
        items = [describe(item, plain=plain) for item in value.items[:3]]
        return f"sequence({','.join(items)}{',...' if len(value.items) > 3 else ''})"
    if isinstance(value, Map):
        return f"map({dtypes.NAMES.get(value.keys.dtype)},{dtypes.NAMES.get(value.values.dtype)})"
    return "None"


def _list(specs: Iterable[ValueSpec]) -> str:
    return ", ".join(f"{spec.name}: {spec.describe()}" for spec in specs)


def _tensor(value: Value, code: int, payload: memoryview) -> NDArray[Any]:
    if type(value) is Tensor:
        if value.dtype == code:
            array = codec.view(
                small_types.as_raw(value) if code in dtypes.SMALL else value, payload
            )
            # The caller can still write to its memory. An index that changed after an operator
            # had checked it could make the operator read anywhere.
            if type(value.data) is Span and (code not in _FLOATS or array.nbytes <= _SMALL_TENSOR):
                return array.copy()
            return array
        if value.untyped:
            return dtypes.cast(codec.view(value, payload).copy(), dtypes.NAMES[code])
    elif isinstance(value, Sequence):  # Such as a list of rows.
        rows = [_tensor(item, code, payload) for item in value.items]
        if len({row.shape for row in rows}) == 1:
            return np.stack([small_types.raw_view(row, code) for row in rows])
    raise _Mismatch


def _container(value: Value, kind: str, payload: memoryview) -> Any:
    outer, _, inner = kind[:-1].partition("(")
    if outer == "map" and isinstance(value, Map):
        key_code, value_code = (dtypes.CODES[name] for name in inner.split(","))
        keys = _tensor(value.keys, key_code, payload)
        values = _tensor(value.values, value_code, payload)
        if keys.ndim != 1 or keys.shape != values.shape:
            raise InvalidArgument("a map's keys and values must be two lists of equal length")
        if not keys.size or dtypes.NAMES[value_code] != "float32":
            raise InvalidArgument("onnxruntime's Python API takes only non-empty maps to float32")
        return dict(zip(keys.tolist(), values.tolist(), strict=True))
    if outer == "sequence":
        code = dtypes.CODES.get(inner)
        if code is None or code in dtypes.SMALL:
            # It does accept maps in a tuple, but then mixes up the entries of different maps.
            raise InvalidArgument(f"onnxruntime's Python API takes no sequence of {inner}")
        if isinstance(value, Sequence):
            return [_tensor(item, code, payload) for item in value.items]
        # A list of equally long lists travels as one tensor.
        if isinstance(value, Tensor) and value.untyped and value.shape:
            rows = _tensor(value, code, payload)
            if not rows.size and len(rows) > _MAX_EMPTY_ITEMS:  # No limit on bytes bounds them.
                raise InvalidArgument(f"a sequence has at most {_MAX_EMPTY_ITEMS} empty items")
            return [rows[index, ...] for index in range(len(rows))]
    raise _Mismatch
