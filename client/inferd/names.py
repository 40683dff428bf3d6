"""The rules for the names of models and of their files."""

import os
import re
import secrets
import time
from pathlib import PurePosixPath

from inferd.errors import InvalidArgument

_MODEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")


def check_model_name(name: str) -> None:
    if not isinstance(name, str) or not _MODEL_NAME.fullmatch(name):
        raise InvalidArgument(
            f"{name!r:.140} is not a model name: a name is 1 to 128 letters, digits, '.', '_' and "
            "'-', and starts with a letter or a digit"
        )


def model_name_from(text: str) -> str:
    """The nearest valid name to the name of a file or a repository."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text).strip("._-")[:128] or "model"


def file_name(location: str) -> str:
    """The plain form of a path that a model refers to, which must stay inside its folder."""
    if not isinstance(location, str):  # Protobuf gives bytes for a string that is not UTF-8.
        raise InvalidArgument(f"the model refers to the file {location!r}, whose name is not UTF-8")
    path = PurePosixPath(location)
    if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in location:
        raise InvalidArgument(
            f"the model refers to the file {location!r}, which is outside its folder; "
            "a model's data must lie beside it or below it"
        )
    return str(path)


def new_trace_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"


def secret_key() -> str:
    """A job's key that no one else can guess, for a submit that was given none."""
    return f"auto-{secrets.token_hex(16)}"


def is_secret_key(key: str) -> bool:
    return re.fullmatch("auto-[0-9a-f]{32}", key) is not None
