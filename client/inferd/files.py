"""Writing a file atomically, and decoding text."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from inferd.errors import InvalidArgument

if TYPE_CHECKING:
    from pathlib import Path


@contextmanager
def replacing(path: "Path") -> Iterator["Path"]:
    """Yield a path to write to, with the same suffix, which becomes `path` if all goes well."""
    if path.exists() and not path.is_file():  # Such as /dev/stdout, which must not be replaced.
        yield path
        return
    path = path.resolve()
    partial = path.with_name(f".{os.urandom(4).hex()}.partial{path.suffix}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def saving(path: "Path") -> Iterator["Path"]:
    """Like `replacing`, but raise `InvalidArgument` with the path if it cannot be written."""
    try:
        with replacing(path) as partial:
            yield partial
    except OSError as error:
        raise InvalidArgument(f"cannot write {path}: {error.strerror}") from error


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, or UTF-16 if a byte-order mark says so."""
    import webencodings  # Imported late, since most programs never read text.

    text: str = webencodings.decode(data, "utf-8", errors)[0]
    return text
