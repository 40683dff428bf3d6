"""Rewriting a model's graph, with onnxruntime's own tools. Each form is one ONNX file."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path

import onnx
from msgspec.structs import replace
from onnx import ModelProto, helper

from inferd.analysis.graph import onnx_models
from inferd_daemon.compiler import layers, saving
from inferd_daemon.compiler.signatures import FREE_INITIALIZERS
from inferd_daemon.compiler.tuning.options import FOLD_WEIGHTS
from inferd_daemon.ipc.artifacts import Recipe
from inferd_daemon.ipc.tasks import Source
from inferd_daemon.runtime import loading

_ATTENTION = ("Attention", "MultiHeadAttention")
_ABOUT = ("producer_name", "producer_version", "domain", "model_version", "doc_string")


@contextmanager
def tools_confined(folder: Path) -> Iterator[None]:
    """The tools print advice, and make temporary files that a kill would leave behind."""
    tempfile.tempdir = str(folder)
    logging.disable(logging.CRITICAL)
    try:
        with redirect_stdout(StringIO()):
            yield
    finally:
        tempfile.tempdir = None
        logging.disable(logging.NOTSET)


def simplified(source: Source, recipe: Recipe, path: Path, *, in_float: bool) -> ModelProto:
    """The source in standard operators, with its constants folded and its weights inside.

    With `in_float`, weights that are dequantized on each run are folded too.
    """
    recipe = loading.on_cpu(recipe)
    config = {FOLD_WEIGHTS: "1"} if in_float else {}
    options = replace(recipe.options, optimization="basic", config=config, dimensions={})
    saving.save_optimized(
        source, replace(recipe, options=options), path, saving.NOTHING_EXTERNAL, prepack=False
    )
    model = ModelProto.FromString(path.read_bytes())
    path.unlink()
    onnx_models.name_nodes(model.graph)
    used = {name for node in model.graph.node for name in layers.reads(node)}
    if model.ir_version < FREE_INITIALIZERS:
        model.ir_version, weights = FREE_INITIALIZERS, layers.weights(model.graph)
        listed = {each.name for each in model.graph.input}
        saving.drop_values(model.graph.input, (listed - used) | (listed & set(weights)))
    return model


def fused(model: ModelProto) -> ModelProto | None:
    """With each attention as one node, or None if it has none that the tool knows."""
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    if not any(node.op_type == "Softmax" for node in model.graph.node):
        return None
    for family in "bert", "bart", "clip":
        options = FusionOptions(family)
        if family != "clip":
            options.use_raw_attention_mask()  # The default assumes that padding comes last.
        try:
            made: ModelProto = optimize_by_fusion(copy_of(model), family, 0, 0, options).model
        except Exception:  # Each family's patterns assume much of a graph.
            continue
        if _attentions(made) > _attentions(model):
            return made
    return None


def in_float16(model: ModelProto) -> ModelProto:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    made: ModelProto = convert_float_to_float16(copy_of(model), keep_io_types=True)
    return made


def copy_of(model: ModelProto) -> ModelProto:
    (copy := ModelProto()).CopyFrom(model)
    return copy


def finished(model: ModelProto, original: ModelProto) -> ModelProto:
    """Put right what the tools leave, and give a form its original's signature and metadata."""
    graph, weights = model.graph, layers.weights(original.graph)
    domains = {node.domain for node in onnx_models.every_node(model)}
    if "com.microsoft" in domains - {each.domain for each in model.opset_import}:
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    nodes = [onnx.NodeProto.FromString(n.SerializeToString()) for n in layers.in_order(graph)]
    del graph.node[:], graph.input[:], graph.output[:], model.metadata_props[:]
    graph.node.extend(nodes)
    graph.input.extend(each for each in original.graph.input if each.name not in weights)
    graph.output.extend(original.graph.output)
    graph.name, graph.doc_string = original.graph.name, original.graph.doc_string
    model.metadata_props.extend(original.metadata_props)
    for field in _ABOUT:
        model.ClearField(field)
        if original.HasField(field):
            setattr(model, field, getattr(original, field))
    onnx_models.name_nodes(graph)
    return model


def _attentions(model: ModelProto) -> int:
    return sum(node.op_type in _ATTENTION for node in model.graph.node)
