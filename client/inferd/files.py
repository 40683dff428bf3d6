"""Writing a file so that nobody sees half of it, and reading text however it was saved."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import webencodings

from inferd.errors import InvalidArgument


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, with the same suffix, which becomes `path` if all goes well."""
    if path.exists() and not path.is_file():  # Such as /dev/stdout, which must not be replaced.
        yield path
        return
    path = path.resolve()
    partial = path.with_name(f".{secrets.token_hex(4)}.partial{path.suffix}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def saving(path: Path) -> Iterator[Path]:
    """`replacing` for a file that the user named, with failures as errors that name it."""
    try:
        with replacing(path) as partial:
            yield partial
    except OSError as error:
        raise InvalidArgument(f"cannot write {path}: {error.strerror}") from error


def decode_text(data: bytes, errors: str = "strict") -> str:
    """UTF-8, or UTF-16 if a byte-order mark says so."""
    text: str = webencodings.decode(data, "utf-8", errors)[0]
    return text
