"""Reading a model repository that is laid out for Triton: NAME/VERSION/model.onnx."""

import re
from pathlib import Path
from typing import NamedTuple

from google.protobuf import text_format

from inferd.errors import LoadFailed
from inferd.files import decode_text
from inferd.types import ModelOptions
from inferd_daemon.oip import protocol_pb2 as pb
from inferd_daemon.oip.descriptions import BACKEND, PLATFORM

_THREADS = "intra_op_thread_count"
_HONOURED = {
    *("name", "platform", "backend", "default_model_filename", "max_batch_size"),
    *("version_policy", "latest", "num_versions", "all", "specific", "versions"),
    *("input", "output", "data_type", "dims", "optional", "dynamic_batching"),
    *("instance_group", "kind", "gpus", "parameters", "key", "value", "string_value"),
}
_COMMENTS_AND_TEXT = re.compile(r"""#.*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""")
_BARE_LIST = re.compile(rf"({_COMMENTS_AND_TEXT.pattern})|(?<=\w)(\s*)(?=\[)")


class Entry(NamedTuple):
    versions: dict[int, Path]
    """Those that its policy serves, highest first."""
    options: ModelOptions
    ignored: list[str]
    """The keys in its config.pbtxt that have no effect."""


def folders(repository: Path | None) -> list[Path]:
    found = sorted(repository.iterdir()) if repository else []
    return [each for each in found if each.is_dir() and not each.name.startswith(".")]


def read(folder: Path) -> Entry:
    config, ignored = _config(folder / "config.pbtxt")
    kind = next(
        (k for k in (config.platform, config.backend) if k not in ("", PLATFORM, BACKEND)), ""
    )
    if kind:
        raise LoadFailed(f"{folder} is a model for {kind!r}, and inferd serves only ONNX")
    if "sequence_batching" in ignored:
        raise LoadFailed(f"{folder} needs sequence_batching, without which its answers are wrong")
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
    return Entry({number: found[number] / file for number in numbers}, _options(config), ignored)


def _config(path: Path) -> tuple[pb.ModelConfig, list[str]]:
    try:
        text = decode_text(path.read_bytes()) if path.exists() else ""
        # Python's parser skips an unknown list only if it has the colon that others do without.
        text = _BARE_LIST.sub(lambda found: found[1] or ":" + found[2].removeprefix(" "), text)
        config = text_format.Parse(text, pb.ModelConfig(), allow_unknown_field=True)
    except (text_format.ParseError, ValueError, RecursionError) as error:
        raise LoadFailed(f"cannot read {path}: {error}") from None
    keys = re.findall(r"\b([a-z_0-9]+)\s*[:{\[<]", _COMMENTS_AND_TEXT.sub("", text))
    ignored = (set(keys) - _HONOURED) | (config.parameters.keys() - {_THREADS})
    return config, sorted(ignored)


def _options(config: pb.ModelConfig) -> ModelOptions:
    threads = config.parameters[_THREADS].string_value if _THREADS in config.parameters else "0"
    if not re.fullmatch("[0-9]{1,9}", threads):
        raise LoadFailed(f"{_THREADS} is a number, not {threads!r:.40}")
    device = "auto"
    for group in config.instance_group[:1]:
        if group.kind == group.KIND_CPU:
            device = "cpu"
        elif group.kind == group.KIND_GPU:
            device = f"cuda:{group.gpus[0] if group.gpus else 0}"
    return ModelOptions(threads=int(threads), max_batch=config.max_batch_size, device=device)
