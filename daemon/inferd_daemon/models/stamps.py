"""The stamp on a compiled file, which says what it was built for.

It is an ordinary entry of the model's metadata. It goes at the end of the file, where it can be
added and found without parsing the weights.
"""

import os
from pathlib import Path

import msgspec
from msgspec import Struct

from inferd.errors import LoadFailed
from inferd.types import Machine, ModelOptions

FORMAT_VERSION = 1
_KEY = b"inferd.built_for"
_WORDS = {
    "runtime_version": "onnxruntime",
    "provider": "provider",
    "provider_version": "provider version",
    "architecture": "architecture",
    "device": "device",
}
_TAIL = 1 << 20
_METADATA_PROPS, _ENTRY_KEY, _ENTRY_VALUE = 14, 1, 2  # Field numbers in onnx.proto.


class _Versioned(Struct, frozen=True):
    format_version: int


class BuiltFor(_Versioned, frozen=True):
    machine: Machine
    options: ModelOptions

    def check(self, label: str, here: Machine) -> None:
        built, differences = msgspec.structs.asdict(self.machine), []
        for name, value in msgspec.structs.asdict(here).items():
            if isinstance(value, tuple) and (odd := set(value) ^ set(built[name])):
                differences.append(
                    f"other instruction sets (they differ in {', '.join(sorted(odd))})"
                )
            elif isinstance(value, dict) and value != built[name]:
                differences.append("other libraries of custom operators")
            elif isinstance(value, str) and value != built[name] and value and built[name]:
                differences.append(f"{_WORDS[name]} {built[name]} (here it is {value})")
        if differences:
            raise LoadFailed(
                f"{label} was compiled for {' and '.join(differences)}, and might give wrong "
                "answers on this machine; load its source, or compile that again here"
            )


def append(path: Path, built_for: BuiltFor) -> None:
    """Protobuf reads fields in any order, so one more at the end joins the others."""
    fields = msgspec.to_builtins(built_for)
    # These are no part of a file, nor of this format.
    del fields["options"]["trim_padding"], fields["options"]["pad_batches"]
    entry = _field(_ENTRY_KEY, _KEY) + _field(_ENTRY_VALUE, msgspec.json.encode(fields))
    with path.open("ab") as file:
        file.write(_field(_METADATA_PROPS, entry))


def read(path: Path, label: str) -> BuiltFor | None:
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL, 0))
        _, found, rest = file.read().rpartition(_field(_ENTRY_KEY, _KEY))
    if not found:
        return None
    try:
        size, start = _read_varint(rest, 1)
        data = rest[start : start + size]
        if msgspec.json.decode(data, type=_Versioned).format_version > FORMAT_VERSION:
            raise LoadFailed(f"{label} was compiled by a newer inferd; load its source instead")
        return msgspec.json.decode(data, type=BuiltFor)
    except (IndexError, UnicodeError, RecursionError, msgspec.DecodeError):
        raise LoadFailed(f"{label} is damaged: its stamp cannot be read") from None


def _field(number: int, data: bytes) -> bytes:
    header, size = bytearray([number << 3 | 2]), len(data)
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size]) + data


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[position]) & 0x80:
        value, shift, position = value | (byte & 0x7F) << shift, shift + 7, position + 1
    return value | byte << shift, position + 1
