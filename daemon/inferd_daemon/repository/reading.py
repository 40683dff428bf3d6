"""Reading one model's folder in a repository, with its config.pbtxt.

Each setting is honoured, refused, or reported as having no effect.
"""

import difflib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import text_format
from google.protobuf.message import Message

from inferd.errors import LoadFailed
from inferd.files import decode_text
from inferd.types import ModelOptions
from inferd_daemon.repository import model_config_pb2 as pb
from inferd_daemon.repository.config import (
    BACKEND,
    CONFIG_TYPES,
    FREE,
    PLATFORM,
    TensorConfig,
    TritonConfig,
    can_reshape,
)

_THREADS = "intra_op_thread_count"
_HONOURED = {
    *("name", "platform", "backend", "runtime", "default_model_filename", "max_batch_size"),
    *("version_policy", "latest", "num_versions", "all", "specific", "versions"),
    *("input", "output", "data_type", "dims", "reshape", "shape"),
    *("optional", "format", "label_filename", "parameters"),
    *("instance_group", "kind", "gpus", "dynamic_batching"),
    *("model_operations", "model_repository_agents", "model_transaction_policy"),  # When empty.
}
_REFUSED = {
    "sequence_batching": "keep state between calls in one of inferd's sessions",
    "ensemble_scheduling": "call its models one after another, or merge them into one file",
    "batch_input": "have clients send that tensor as a plain input",
    "batch_output": "have the model give that output a row for each row of its input",
    "allow_ragged_batch": "take it out, and have clients send the shape that the model takes",
    "is_shape_tensor": "take it out, since it is for TensorRT's plans",
    "is_non_linear_format_io": "take it out, since it is for TensorRT's plans",
    "decoupled": "take it out, since an ONNX model gives one answer to each call",
    "cc_model_filenames": "name the one file to serve in default_model_filename",
    "op_library_filename": "serve the model from the daemon's config file, with custom_ops",
    "agents": "put the files into the repository as the agents would leave them",
}
"""The keys that change what a model takes or gives, each with what to do instead."""
_BACKEND_PARAMETERS = (
    *(_THREADS, "inter_op_thread_count", "execution_mode"),
    *("enable_mem_arena", "enable_mem_pattern", "memory.enable_memory_arena_shrinkage"),
    *("cudnn_conv_algo_search", "gpu_mem_limit", "arena_extend_strategy"),
    *("do_copy_in_default_stream", "session.use_device_allocator_for_initializers"),
)
"""The parameters that Triton passes to onnxruntime. Any other is for clients to read."""


class Entry(NamedTuple):
    versions: dict[int, Path]
    """The versions that the version policy serves, highest first."""
    options: ModelOptions
    config: TritonConfig
    ignored: list[str]
    """The settings in its config.pbtxt that have no effect."""


def read(folder: Path) -> Entry:
    config = parse(path := folder / "config.pbtxt")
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
    if not found and (folder / "model.onnx").exists() and folder.name.isdigit():
        raise LoadFailed(f"{folder} is a version; name the folder above {folder.parent} instead")
    if not numbers:
        raise LoadFailed(f"{folder} has no version to serve, such as 1/model.onnx")
    file = config.default_model_filename or "model.onnx"
    absent = {
        f"version {n}, which has no folder" for n in policy.specific.versions if n not in found
    }
    return Entry(
        {number: found[number] / file for number in numbers},
        options(config),
        to_store(config, path),
        sorted(ignored(config) | absent),
    )


def parse(path: Path) -> pb.ModelConfig:
    """Parse a config.pbtxt. A file that is absent counts as empty."""
    config = pb.ModelConfig()
    try:
        text_format.Parse(_text(path) if path.exists() else "", config)
    except (text_format.ParseError, ValueError, RecursionError) as error:
        _refuse_unserved(path, config)  # The parser stops inside a block that is refused anyway.
        raise LoadFailed(f"cannot read {path}: {_explain(str(error))}") from None
    _refuse_unserved(path, config)
    if config.name not in ("", path.parent.name):
        raise LoadFailed(
            f"{path} has the name {config.name!r}, but its folder is {path.parent.name!r}; "
            "make them the same"
        )
    return config


def ignored(config: pb.ModelConfig) -> set[str]:
    """The settings that have no effect here. None of them can change a shape or a result."""
    keys = set(_keys(config)) - _HONOURED
    for key in config.parameters.keys() - {_THREADS}:
        if key.startswith("session.") or difflib.get_close_matches(
            key, _BACKEND_PARAMETERS, 1, 0.8
        ):
            keys.add(key)
    groups = config.instance_group
    if len(groups) > 1 or any(len(each.gpus) > (each.kind == each.KIND_GPU) for each in groups):
        keys.add("instance_group")  # A model has one device.
    return keys


def options(config: pb.ModelConfig) -> ModelOptions:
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


def to_store(config: pb.ModelConfig, path: Path) -> TritonConfig:
    """The part of a config that is stored with a version, with the labels from their files."""
    inputs = {
        each.name: _tensor(each, path, optional=each.optional, format=each.format)
        for each in config.input
    }
    outputs = {
        each.name: _tensor(
            each,
            path,
            label_filename=each.label_filename,
            labels=_labels(path, each.label_filename) if each.label_filename else (),
        )
        for each in config.output
    }
    if len(inputs) < len(config.input) or len(outputs) < len(config.output):
        raise LoadFailed(f"{path} has two inputs or two outputs of one name; list each once")
    parameters = {key: value.string_value for key, value in config.parameters.items()}
    return TritonConfig(config.max_batch_size, inputs, outputs, parameters)


def _refuse_unserved(path: Path, config: pb.ModelConfig) -> None:
    for kind in (config.platform, config.backend, config.runtime):
        if kind not in ("", PLATFORM, BACKEND, f"libtriton_{BACKEND}.so"):
            raise LoadFailed(f"{path.parent} is a model for {kind!r}, and inferd serves only ONNX")
    for key in _keys(config):
        if key in _REFUSED:
            raise LoadFailed(
                f"{path} has {key}, which inferd does not serve, and without which its answers "
                f"could differ from Triton's; {_REFUSED[key]}"
            )


def _keys(message: Message) -> Iterator[str]:
    """Yield the keys that are set, also inside the blocks that are honoured."""
    for field, value in message.ListFields():
        yield field.name
        if field.name in _HONOURED:
            for item in value if field.is_repeated else [value]:
                if isinstance(item, Message):
                    yield from _keys(item)


def _explain(error: str) -> str:
    """The parser's message, which starts with the line, and for an unknown key the nearest one."""
    found = re.match(r'(\d+):\d+ : .*Message type "(.+)" has no field named "(.*)"', error)
    if not found:
        return f"line {error}" if error[:1].isdigit() else error
    line, block, key = found.groups()
    known = pb.DESCRIPTOR.pool.FindMessageTypeByName(block).fields_by_name
    close = difflib.get_close_matches(key.lower(), list(known), n=1)
    advice = f"did you mean {close[0]!r}?" if close else f"the keys there are {', '.join(known)}"
    return f"line {line}: unknown key {key!r}; {advice}"


def _tensor(given: pb.ModelInput | pb.ModelOutput, path: Path, **more: Any) -> TensorConfig:
    dims = tuple(given.dims)
    reshape = tuple(given.reshape.shape) if given.HasField("reshape") else None
    if any(size < 1 and size != FREE for size in (*dims, *(reshape or ()))):
        raise LoadFailed(f"{path}: each size of {given.name!r} must be at least 1, or -1 for any")
    if reshape is not None and not can_reshape(dims, reshape):
        raise LoadFailed(
            f"{path}: {given.name!r} has the dims {list(dims)} and the reshape {list(reshape)}; "
            "they need as many elements before, between and after each -1"
        )
    types = {pb.DataType.Value(theirs): ours for ours, theirs in CONFIG_TYPES.items()}
    has_dims = dims or reshape is not None
    return TensorConfig(types.get(given.data_type, ""), dims if has_dims else None, reshape, **more)


def _labels(path: Path, name: str) -> tuple[str, ...]:
    """A line for each class. An empty line is a class with no label."""
    if name.startswith("/") or ".." in Path(name).parts or "\0" in name:
        raise LoadFailed(f"{path}: the label_filename {name!r} must lie in the model's folder")
    return tuple(re.split(r"\r\n?|\n", _text(path.parent / name).rstrip("\r\n")))


def _text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes())
    except OSError as error:
        raise LoadFailed(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise LoadFailed(f"cannot read {path}: {error}; save it as UTF-8") from None
