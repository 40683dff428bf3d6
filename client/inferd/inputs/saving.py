"""A model's outputs as a file that gives the same values back."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from inferd.errors import InvalidArgument
from inferd.files import saving
from inferd.inputs import csv_files, json_files, numpy_files
from inferd.inputs.json_files import to_jsonable
from inferd.types import ValueSpec

__all__ = ["check_format", "check_output_path", "to_jsonable", "write_outputs"]


def check_output_path(path: Path) -> None:
    """Refuse a path that `write_outputs` could not write, before any work is done for it."""
    if path.suffix.lower() not in _WRITERS:
        raise InvalidArgument(f"cannot write {path}: its name must end in {', '.join(_WRITERS)}")
    if path.is_dir():
        raise InvalidArgument(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise InvalidArgument(f"cannot write {path}: there is no folder {path.parent}")


def write_outputs(outputs: Mapping[str, Any], path: Path) -> None:
    """Write in the format that the suffix names. One that would lose something is refused."""
    check_output_path(path)
    with saving(path) as partial, partial.open("wb") as file:
        try:
            _WRITERS[path.suffix.lower()](file, outputs)
        except InvalidArgument as error:
            tensors = all(isinstance(value, np.ndarray) for value in outputs.values())
            raise InvalidArgument(f"cannot write {path}: {error}; {_advice(tensors)}") from error


def check_format(suffix: str, specs: Sequence[ValueSpec], wanted: Sequence[str] | None) -> None:
    """Refuse a format that cannot hold a model's outputs, before the model is run."""
    specs = [spec for spec in specs if not wanted or spec.name in wanted]
    others = [spec for spec in specs if spec.type.startswith(("sequence", "map"))]
    if others and suffix.lower() in (".npz", ".npy", ".csv"):
        problem = f"holds only tensors, and output {others[0].name!r} is {others[0].type}"
    elif len(specs) > 1 and suffix.lower() in (".npy", ".pb"):
        problem = f"holds one value, and the outputs are {', '.join(each.name for each in specs)}"
    else:
        return
    raise InvalidArgument(f"{suffix} {problem}; {_advice(not others)}")


def _advice(tensors: bool) -> str:
    formats = ".npz holds any number of tensors" if tensors else ".json holds sequences and maps"
    return f"{formats}, and --output picks some of the outputs"


def _npz(file: IO[bytes], outputs: Mapping[str, Any]) -> None:
    numpy_files.write_npz(file, _tensors(outputs))


def _npy(file: IO[bytes], outputs: Mapping[str, Any]) -> None:
    numpy_files.write_npy(file, *_single(_tensors(outputs)))


def _json(file: IO[bytes], outputs: Mapping[str, Any]) -> None:
    file.write(json_files.dumps(outputs).encode())


def _pb(file: IO[bytes], outputs: Mapping[str, Any]) -> None:
    from inferd.inputs import onnx_files

    file.write(onnx_files.dumps(*_single(outputs)))


def _csv(file: IO[bytes], outputs: Mapping[str, Any]) -> None:
    file.write(csv_files.dumps(_tensors(outputs)).encode())


_WRITERS: dict[str, Callable[[IO[bytes], Mapping[str, Any]], None]] = {
    ".npz": _npz,
    ".npy": _npy,
    ".json": _json,
    ".pb": _pb,
    ".csv": _csv,
}


def _tensors(outputs: Mapping[str, Any]) -> Mapping[str, NDArray[Any]]:
    for name, value in outputs.items():
        if not isinstance(value, np.ndarray):
            raise InvalidArgument(f"it holds only tensors, and output {name!r} is not one")
    return outputs


def _single(outputs: Mapping[str, Any]) -> tuple[str, Any]:
    if len(outputs) != 1:
        raise InvalidArgument(f"it holds one value, and the outputs are {', '.join(outputs)}")
    return next(iter(outputs.items()))
