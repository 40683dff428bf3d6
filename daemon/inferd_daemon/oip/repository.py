"""Reading a model repository that is laid out for Triton: NAME/VERSION/model.onnx."""

import re
from pathlib import Path
from typing import NamedTuple

from inferd.errors import LoadFailed
from inferd.types import ModelOptions
from inferd_daemon.oip import pbtxt
from inferd_daemon.oip.config import TritonConfig


class Entry(NamedTuple):
    versions: dict[int, Path]
    """Those that its policy serves, highest first."""
    options: ModelOptions
    config: TritonConfig
    ignored: list[str]
    """The settings in its config.pbtxt that have no effect."""


def folders(repository: Path | None) -> list[Path]:
    found = sorted(repository.iterdir()) if repository else []
    return [each for each in found if each.is_dir() and not each.name.startswith(".")]


def read(folder: Path) -> Entry:
    config = pbtxt.parse(path := folder / "config.pbtxt")
    found = {
        int(each.name): each
        for each in folder.iterdir()
        if re.fullmatch("[1-9][0-9]{0,8}", each.name)
    }
    numbers, policy = sorted(found, reverse=True), config.version_policy
    if policy.HasField("specific"):
        numbers = [number for number in numbers if number in policy.specific.versions]
    elif not policy.HasField("all"):
        numbers = numbers[: policy.latest.num_versions or 1]
    if not numbers:
        raise LoadFailed(f"{folder} has no version to serve, such as 1/model.onnx")
    file = config.default_model_filename or "model.onnx"
    absent = {
        f"version {n}, which has no folder" for n in policy.specific.versions if n not in found
    }
    return Entry(
        {number: found[number] / file for number in numbers},
        pbtxt.options(config),
        pbtxt.to_store(config, path),
        sorted(pbtxt.ignored(config) | absent),
    )
