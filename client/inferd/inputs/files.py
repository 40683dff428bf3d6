"""A model's inputs from files: which format a file is in, and which input gets which value."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from inferd.errors import InvalidArgument, NotFound
from inferd.files import decode_text
from inferd.inputs import csv_files, json_files, numpy_files
from inferd.inputs.declared import is_tensor, reading
from inferd.types import ValueSpec

_Format = Literal["npy", "npz", "pb", "json", "table", "text"]
_SUFFIXES: dict[str, _Format] = {
    ".npy": "npy",
    ".npz": "npz",
    ".pb": "pb",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "table",
    ".tsv": "table",
}
INPUT_SUFFIXES = (".npy", ".npz", ".pb", ".json", ".csv", ".tsv", ".txt")
"""The files of a folder that are taken for inputs."""


def read_input(path: Path, spec: ValueSpec) -> Any:
    """The value of one input, in the type and shape that the model takes."""
    data = _read(path)
    with _naming(path):
        return _one(data, _format(path, data, [spec]), spec)


def read_typed(text: str, spec: ValueSpec) -> Any:
    """The same, from numbers as they are typed: `1,2.5` or `[[1],[2]]`."""
    with _naming(text):
        if spec.dtype == "string" and "[" not in text:
            with reading(spec):
                return json_files.to_value(text.split(","), spec)
        return _one(text.encode(), "json" if "[" in text else "table", spec)


def read_inputs(path: Path, specs: Sequence[ValueSpec]) -> dict[str, Any]:
    """The inputs that a file or a folder of ONNX test data holds, which need not be all."""
    if path.is_dir():
        return _test_data(path, specs)
    data = _read(path)
    with _naming(path):
        match format_ := _format(path, data, specs):
            case "npz":
                return _by_name(numpy_files.read_npz(data), specs)
            case "json":
                return _by_name(json_files.parse(_decode(data)), specs)
            case "table":
                return _by_header(_decode(data), specs)
        spec = _only(specs)
        return {spec.name: _one(data, format_, spec)}


def files_in(folder: Path, but: Path | None = None) -> tuple[list[Path], int]:
    """The input files below a folder, and the number of others. Hidden ones and `but` are left."""
    found = (p for p in folder.rglob("*") if p.is_file() and not (but and p.is_relative_to(but)))
    visible = sorted(p for p in found if not any(n[0] == "." for n in p.relative_to(folder).parts))
    if not (files := [path for path in visible if path.suffix.lower() in INPUT_SUFFIXES]):
        raise NotFound(f"{folder} has no file that ends in {', '.join(INPUT_SUFFIXES)}")
    return files, len(visible) - len(files)


def calls_in(folder: Path) -> list[Path]:
    """What `read_inputs` reads one call from: each file of a folder, or each set of test data."""
    files, _ = files_in(folder)
    return sorted({path.parent for path in files if path.name == "input_0.pb"}) or files


@contextmanager
def _naming(path: Path | str) -> Iterator[None]:
    try:
        yield
    except InvalidArgument as error:
        raise InvalidArgument(f"{path}: {error}") from error


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise NotFound(f"there is no file {path}") from None
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from error


def _format(path: Path, data: bytes, specs: Sequence[ValueSpec]) -> _Format:
    if data.startswith(numpy_files.NPY_MAGIC):
        return "npy"
    if data.startswith(numpy_files.NPZ_MAGIC):
        return "npz"
    if format_ := _SUFFIXES.get(path.suffix.lower()):
        return format_
    if all(spec.dtype == "string" and is_tensor(spec) for spec in specs):
        return "text"
    return "json" if _decode(data).lstrip().startswith(("[", "{")) else "table"


def _decode(data: bytes) -> str:
    """Bytes that are not UTF-8 do no harm in a header, so only a string that has them fails."""
    try:
        return decode_text(data, "surrogateescape")
    except UnicodeError:
        raise InvalidArgument("its UTF-16 is damaged, so save it again as UTF-8") from None


def _one(data: bytes, format_: _Format, spec: ValueSpec) -> Any:
    with reading(spec):
        match format_:
            case "table":
                table = csv_files.parse(_decode(data), [spec])
                return csv_files.to_tensor(table, csv_files.own_columns(table, spec), spec)
            case "text":
                return csv_files.lines_to_tensor(_decode(data), spec)
            case "npy":
                value: Any = numpy_files.read_npy(io.BytesIO(data))
            case "npz":
                value = _member(numpy_files.read_npz(data), spec)
            case "json":
                value = _member(json_files.parse(_decode(data)), spec)
            case "pb":
                from inferd.inputs import onnx_files

                value = onnx_files.read(data, spec.type)
        return json_files.to_value(value, spec)


def _member(document: Any, spec: ValueSpec) -> Any:
    """An input's part of a document: what is under its name, or else all there is."""
    if not isinstance(document, dict):
        return document
    is_map = spec.type.startswith(("map(", "optional(map("))
    if is_map and not any(isinstance(value, dict) for value in document.values()):
        return document
    if spec.name in document:
        return document[spec.name]
    if len(document) != 1:
        raise InvalidArgument(f"it holds {_listed(document) or 'nothing'}, and no {spec.name!r}")
    return next(iter(document.values()))


def _by_name(document: Any, specs: Sequence[ValueSpec]) -> dict[str, Any]:
    by_name = {spec.name: spec for spec in specs}
    if isinstance(document, dict) and (document.keys() & by_name or _sole(specs) is None):
        if unknown := [name for name in document if name not in by_name]:
            raise InvalidArgument(f"the model has no input {_listed(unknown)}; {_takes(specs)}")
    else:
        spec = _only(specs)
        with reading(spec):
            document = {spec.name: _member(document, spec)}
    inputs = {}
    for name, value in document.items():
        with reading(by_name[name]):
            inputs[name] = json_files.to_value(value, by_name[name])
    return inputs


def _by_header(text: str, specs: Sequence[ValueSpec]) -> dict[str, Any]:
    try:
        table = csv_files.parse(text, specs)
    except InvalidArgument as error:
        raise InvalidArgument(f"{error}; {_takes(specs)}") from error
    columns = {spec: found for spec in specs if (found := csv_files.named_columns(table, spec))}
    if len(specs) == 1 or not columns:
        spec = _only(specs)
        columns = {spec: csv_files.own_columns(table, spec)}
    elif table.header and len(columns) < len(specs):  # A spare column may be a misspelt input.
        used = {column for found in columns.values() for column in found}
        if spare := [table.header[column] for column in table.columns if column not in used]:
            raise InvalidArgument(f"the model has no input {_listed(spare)}; {_takes(specs)}")
    inputs = {}
    for spec, found in columns.items():
        with reading(spec):
            inputs[spec.name] = csv_files.to_tensor(table, found, spec)
    return inputs


def _test_data(folder: Path, specs: Sequence[ValueSpec]) -> dict[str, Any]:
    """`input_N.pb` is for the input that it names, or else for the Nth that has no default."""
    from inferd.inputs import onnx_files

    by_name = {spec.name: spec for spec in specs}
    by_number = dict(enumerate(sorted(specs, key=lambda spec: spec.has_default)))
    inputs = {}
    for path in sorted(folder.glob("input_*.pb")):
        if not (number := path.stem.removeprefix("input_")).isdecimal():
            continue
        data = _read(path)
        with _naming(path):
            spec = by_name.get(onnx_files.tensor_name(data)) or by_number.get(int(number))
            if spec is None or spec.name in inputs:
                raise InvalidArgument(f"there is no input left for it; {_takes(specs)}")
            inputs[spec.name] = _one(data, "pb", spec)
    if not inputs:
        raise InvalidArgument(
            f"{folder} has no input_0.pb; name a file, or a folder such as test_data_set_0"
        )
    return inputs


def _sole(specs: Sequence[ValueSpec]) -> ValueSpec | None:
    """The input that a value with no name must be for, if there is one."""
    candidates = [spec for spec in specs if spec.required] or specs
    return candidates[0] if len(candidates) == 1 else None


def _only(specs: Sequence[ValueSpec]) -> ValueSpec:
    if (spec := _sole(specs)) is None:
        raise InvalidArgument(
            f"it does not name the inputs that it holds, and {_takes(specs)}; "
            "name them in the file, or give each with --input NAME=FILE"
        )
    return spec


def _takes(specs: Sequence[ValueSpec]) -> str:
    inputs = ", ".join(f"{spec.name!r} as {spec.describe()}" for spec in specs)
    return f"the model takes {inputs or 'no inputs'}"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
