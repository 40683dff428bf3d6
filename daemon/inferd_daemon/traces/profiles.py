"""Reading the files that onnxruntime's profiler writes."""

from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct

from inferd.types import format_shape

_KERNEL = "_kernel_time"
_RENAMED = {"float": "float32", "double": "float64"}


class _Args(Struct, gc=False):
    op_name: str = ""
    provider: str = ""
    input_type_shape: Raw = Raw(b"[]")
    output_type_shape: Raw = Raw(b"[]")
    mem_bytes_in_use: int = 0


class Span(Struct, gc=False):
    """An event of the profiler's, in microseconds from its start."""

    cat: str
    name: str
    tid: int
    ts: int
    dur: int
    args: _Args = msgspec.field(default_factory=_Args)

    @property
    def node(self) -> str:
        return self.name.removesuffix(_KERNEL)


class Run(NamedTuple):
    whole: Span
    operators: list[Span]
    """In order of start, each before those inside it."""


_decode = msgspec.json.Decoder(list[Span], strict=False).decode


def parse(data: bytes) -> list[Span]:
    """Parse a profile. One that a full disk cut short has no spans."""
    try:
        return _decode(data)
    except (msgspec.DecodeError, UnicodeError):
        return []


def profiled_runs(spans: list[Span]) -> list[Run]:
    """Group the operators by run. The profiler writes each event when it ends."""
    found, pending = [], defaultdict[int, list[Span]](list)
    for span in spans:
        if span.cat == "Node" and span.name.endswith(_KERNEL):
            pending[span.tid].append(span)
        elif span.name == "model_run":
            operators = pending.pop(span.tid, [])[::-1]  # Of two equal spans, the outer ends last.
            found.append(Run(span, sorted(operators, key=lambda each: (each.ts, -each.dur))))
    return found


def tensors(raw: Raw) -> str:
    """`[{"float":[1,16]}]` as `float32[1,16]`."""
    return _tensors(bytes(raw))


@lru_cache(maxsize=1 << 16)
def _tensors(data: bytes) -> str:
    try:
        described = msgspec.json.decode(data, type=list[dict[str, tuple[int, ...]]])
    except msgspec.DecodeError:
        return ""
    return " ".join(
        _RENAMED.get(dtype, dtype.lower()) + format_shape(shape)
        for tensor in described
        for dtype, shape in tensor.items()
    )
