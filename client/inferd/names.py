"""The names of models and their files, the ids of traces, and the keys of jobs."""

import os
import re
import time

from inferd.errors import InvalidArgument

_MODEL_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}"


def check_model_name(name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(_MODEL_NAME, name):
        raise InvalidArgument(
            f"{name!r:.140} is not a model name: a name is 1 to 128 letters, digits, '.', '_' and "
            "'-', and starts with a letter or a digit"
        )


def model_name_from(text: str) -> str:
    """The nearest valid name to the name of a file or a repository."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text).strip("._-")[:128] or "model"


def file_name(location: str) -> str:
    """Normalise a path that a model refers to. Refuse one that leaves the model's folder."""
    if not isinstance(location, str):  # Protobuf gives bytes for a string that is not UTF-8.
        raise InvalidArgument(f"the model refers to the file {location!r}, whose name is not UTF-8")
    parts = [part for part in location.split("/") if part not in ("", ".")]
    if location.startswith("/") or ".." in parts or not parts or "\0" in location:
        raise InvalidArgument(
            f"the model refers to the file {location!r}, which is outside its folder; "
            "a model's data must lie beside it or below it"
        )
    return "/".join(parts)


def new_trace_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"


def secret_key() -> str:
    """Make an unguessable key for a job that was submitted without one."""
    return f"auto-{os.urandom(16).hex()}"


def is_secret_key(key: str) -> bool:
    return re.fullmatch("auto-[0-9a-f]{32}", key) is not None


def printable(text: str) -> str:
    """Escape control characters, so that a name from a model cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
