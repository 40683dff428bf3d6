"""Reading a model that a client sent, before onnxruntime does."""

import re
import shutil
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from google.protobuf.message import DecodeError
from onnx import ModelProto, NodeProto

from inferd import names
from inferd.analysis.graph import onnx_models
from inferd.errors import InvalidArgument, LoadFailed
from inferd.files import replacing
from inferd_daemon.ipc.artifacts import Metadata, Recipe
from inferd_daemon.ipc.children import scratch_folder
from inferd_daemon.ipc.tasks import MODEL_FILE, Source
from inferd_daemon.runtime import loading

_RANDOM = ("Random", "Bernoulli", "Multinomial")


def read_source(source: Source, recipe: Recipe) -> ModelProto:
    """Parse a model, and refuse it if onnxruntime would open a file that was not sent with it."""
    is_ort = loading.is_ort_format(source.path)
    data = _converted(source, recipe) if is_ort else Path(source.path).read_bytes()
    try:
        model = ModelProto.FromString(data)
    except DecodeError:
        model = ModelProto()
    if not model.HasField("graph"):
        raise LoadFailed(f"{source.label} is not an ONNX model, or is cut short")
    sent = set(source.side_files)
    for location in onnx_models.side_files(model):
        if names.file_name(location) not in sent:
            raise LoadFailed(f"{source.label} keeps data in {location}, which was not sent with it")
    _check_dimensions(model, recipe)
    unlink_nested_data(model, Path(source.path).parent)
    return model


def unlink_nested_data(model: ModelProto, folder: Path) -> None:
    """Put a copy in the place of each hard link that holds data of a subgraph or of a node.

    ONNX's checker sees those tensors, unlike the main graph's weights, and refuses such a link.
    """
    main = Counter(onnx_models.locations(model.graph.initializer))
    for location in Counter(onnx_models.locations(onnx_models.tensors(model))) - main:
        if (path := folder / names.file_name(location)).stat().st_nlink > 1:
            with replacing(path) as copy:
                shutil.copyfile(path, copy)


def has_context(model: ModelProto) -> bool:
    """Whether it holds a provider's compiled code, which cannot be compiled again."""
    return any(node.op_type == "EPContext" for node in onnx_models.every_node(model))


def draws_random_numbers(node: NodeProto) -> bool:
    """Dropout counts if it has a third input, which can switch training on."""
    return node.op_type.startswith(_RANDOM) or (node.op_type == "Dropout" and any(node.input[2:]))


def metadata(model: ModelProto) -> Metadata:
    return Metadata(
        properties={_text(entry.key): _text(entry.value) for entry in model.metadata_props},
        producer=_text(model.producer_name),
        graph_name=_text(model.graph.name),
        domain=_text(model.domain),
        description=_text(model.doc_string),
        graph_description=_text(model.graph.doc_string),
        model_version=model.model_version if model.HasField("model_version") else None,
    )


def _text(field: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="replace")


def complaint(error: Exception, source: Source) -> str:
    """onnxruntime's message, with the files under the names that their owner knows."""
    text = re.sub(
        rf"Load model from {re.escape(source.path)} (failed:)?", "", loading.reason(error)
    )
    return text.replace(source.path, source.label).replace(f"{Path(source.path).parent}/", "")


def _converted(source: Source, recipe: Recipe) -> bytes:
    """A model in the ORT format, as ONNX. Only onnxruntime reads that format."""
    recipe = loading.on_cpu(recipe)
    options = loading.ort_options(recipe, optimized=True)
    with TemporaryDirectory(dir=scratch_folder()) as folder:
        options.optimized_model_filepath = str(path := Path(folder, MODEL_FILE))
        try:
            loading.open_ort_session(source.path, recipe, options)
        except Exception as error:
            reason = complaint(error, source)
            raise LoadFailed(f"onnxruntime cannot load {source.label}: {reason}") from None
        return path.read_bytes()


def _check_dimensions(model: ModelProto, recipe: Recipe) -> None:
    shapes = (value.type.tensor_type.shape for value in model.graph.input)
    known = sorted({d.dim_param for shape in shapes for d in shape.dim if d.dim_param})
    for name in recipe.options.dimensions.keys() - known:
        has = f"it has {', '.join(known)}" if known else "it has no named dimensions"
        raise InvalidArgument(f"the model has no dimension {name!r} to fix; {has}")
