"""numpy's .npy and .npz, with no pickles in either direction."""

import io
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from inferd.errors import InvalidArgument
from inferd.wire import dtypes
from inferd.wire.dtypes import cast

NPY_MAGIC = np.lib.format.MAGIC_PREFIX
NPZ_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")


def read_npy(file: IO[bytes]) -> NDArray[Any]:
    try:
        array: NDArray[Any] = np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError, MemoryError) as error:
        if "allow_pickle" in str(error):
            raise InvalidArgument(
                "it holds pickled Python objects, which could run code; "
                "save numbers, or text with array.astype(str)"
            ) from error
        raise InvalidArgument(f"it is not a whole .npy array ({error})") from error
    return array


def read_npz(data: bytes) -> dict[str, NDArray[Any]]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            names = archive.namelist()
            if not all(name.endswith(".npy") for name in names):
                raise InvalidArgument(
                    "it is a zip file but not numpy's; save a spreadsheet as CSV, "
                    "and tensors with numpy.savez"
                )
            return {name.removesuffix(".npy"): read_npy(archive.open(name)) for name in names}
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise InvalidArgument(f"it is not a whole .npz archive ({error})") from error


def typed(array: NDArray[Any], dtype: str) -> NDArray[Any]:
    """An array from a file as the element type of an input."""
    target = dtypes.named(dtype)
    if array.dtype.type is np.void:  # numpy.save keeps only the bytes of ml_dtypes' types.
        small = dtypes.CODES[dtype] in dtypes.SMALL
        if small and not array.dtype.names and array.itemsize == target.itemsize:
            return array.view(target)
        raise InvalidArgument(f"it holds records or raw bytes ({array.dtype})")
    dtypes.from_numpy(array.dtype)  # Refuses complex numbers and dates.
    if array.dtype.kind == "S":
        try:
            array = np.strings.decode(array, "utf-8")
        except UnicodeError:
            raise InvalidArgument("its text is not UTF-8") from None
    return cast(array if dtype == array.dtype.name else widened(array), dtype)


def widened(array: NDArray[Any]) -> NDArray[Any]:
    """The same values in a type that numpy has: float32 for bfloat16, int8 for int4."""
    if dtypes.from_numpy(array.dtype) not in dtypes.SMALL:
        return array
    return array.astype(np.float32 if "float" in array.dtype.name else np.int8)


def write_npy(file: IO[bytes], name: str, array: NDArray[Any]) -> None:
    if array.dtype == object:
        if any(text.endswith("\0") for text in array.flat):
            raise InvalidArgument(f"numpy would drop the NUL that ends a string of {name!r}")
        array = array.astype(str)
    np.lib.format.write_array(file, widened(array), allow_pickle=False)


def write_npz(file: IO[bytes], arrays: Mapping[str, NDArray[Any]]) -> None:
    # numpy.savez takes names as keywords, so it mistakes `file` and `allow_pickle` for its own.
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_npy(member, name, array)
