"""Reading a model that a client sent, before onnxruntime does."""

import re
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto

from inferd import names
from inferd.analysis import walk
from inferd.errors import InvalidArgument, LoadFailed
from inferd_daemon.engine import runtime
from inferd_daemon.ipc.artifacts import Recipe
from inferd_daemon.ipc.tasks import Source

_LFS_POINTER = b"version https://git-lfs"
_ORT_MAGIC = b"ORTM"


def read_source(source: Source, recipe: Recipe) -> ModelProto:
    """Parse it, and refuse it if onnxruntime would open a file that was not sent with it."""
    data = Path(source.path).read_bytes()
    if data.startswith(_LFS_POINTER):
        raise LoadFailed(f"{source.label} is a Git LFS pointer, not a model; run `git lfs pull`")
    if data[4:8] == _ORT_MAGIC:
        raise LoadFailed(f"{source.label} is in the ORT format; load the .onnx file it came from")
    try:
        model = ModelProto.FromString(data)
    except DecodeError:
        model = ModelProto()
    if not model.HasField("graph"):
        raise LoadFailed(f"{source.label} is not an ONNX model, or is cut short")
    for location in walk.side_files(model):
        if names.file_name(location) not in source.side_files:
            raise LoadFailed(f"{source.label} keeps data in {location}, which was not sent with it")
    _check_dimensions(model, recipe)
    return model


def read_graph(path: Path) -> ModelProto:
    """Parse a model that onnxruntime wrote, leaving its external data on disk."""
    return ModelProto.FromString(path.read_bytes())


def has_context(model: ModelProto) -> bool:
    """Whether it holds a provider's compiled code, which cannot be compiled again."""
    return any(node.op_type == "EPContext" for node in model.graph.node)


def complaint(error: Exception, source: Source) -> str:
    """onnxruntime's message, with the files under the names that their owner knows."""
    text = re.sub(
        rf"Load model from {re.escape(source.path)} (failed:)?", "", runtime.reason(error)
    )
    return text.replace(source.path, source.label).replace(f"{Path(source.path).parent}/", "")


def _check_dimensions(model: ModelProto, recipe: Recipe) -> None:
    shapes = (value.type.tensor_type.shape for value in model.graph.input)
    known = sorted({d.dim_param for shape in shapes for d in shape.dim if d.dim_param})
    for name in recipe.options.dimensions.keys() - known:
        has = f"it has {', '.join(known)}" if known else "it has no named dimensions"
        raise InvalidArgument(f"the model has no dimension {name!r} to fix; {has}")
