"""Compiling a model for the cache."""

import gzip
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from onnx import ModelProto

from inferd.analysis.graph import onnx_models
from inferd.analysis.graph.onnx_models import from_onnx
from inferd.analysis.graph.scopes import Scope, read_scopes, with_scopes
from inferd.errors import Error, LoadFailed, ResourceExhausted
from inferd.inputs.random import random_inputs
from inferd.types import ValueSpec
from inferd.units import format_size
from inferd_daemon import memory
from inferd_daemon.compiler import reading, saving
from inferd_daemon.compiler.batching import screening
from inferd_daemon.compiler.signatures import Declared, Interface, check_warmup_shapes
from inferd_daemon.devices import cuda
from inferd_daemon.ipc.artifacts import Description, Metadata
from inferd_daemon.ipc.children import OnStage
from inferd_daemon.ipc.tasks import MODEL_FILE, Build, Built
from inferd_daemon.runtime import loading, providers, trimming
from inferd_daemon.runtime.binding import can_bind
from inferd_daemon.storage import disk

_MAPPED_FROM = 1024
"""Smaller weights, such as shapes, stay in the graph."""
_MIN_MODEL_MEMORY = 256 << 10
"""The least that a model takes, with its threads. Reused memory can make it measure less."""


class _NotSaved(Exception):
    """The model will be served from its source. The message says why."""


class _Original(NamedTuple):
    """What a build remembers of the source, whose weights may take gigabytes."""

    declared: Declared
    interface: Interface
    graph: bytes
    has_context: bool
    batching_objection: str
    scopes: dict[str, Scope]
    metadata: Metadata
    is_seeded: bool
    is_random: bool


def build(task: Build, on_stage: OnStage) -> Built:
    """Save the model compiled, and prove that it loads; or failing that, that its source does."""
    original = _read(task)
    built = _build(task, original, on_stage)
    description = replace(
        built.description,
        batching=screening.screen(original.batching_objection, built.description, task.recipe),
        precompiled=task.source.precompiled or original.has_context,
        metadata=original.metadata,
        is_seeded=original.is_seeded,
        is_random=original.is_random,
    )
    return replace(built, description=description)


def _read(task: Build) -> _Original:
    model = reading.read_source(task.source, task.recipe)
    if task.recipe.options.cuda_graph:
        _check_flow_for_cuda_graph(model)
    scopes = read_scopes(model.graph)
    random = list(filter(reading.draws_random_numbers, onnx_models.every_node(model)))
    return _Original(
        declared=Declared.of(model),
        interface=Interface.of(model, task.recipe.options),
        graph=_summary(model, scopes),
        has_context=reading.has_context(model),
        batching_objection=screening.graph_objection(model),
        scopes=scopes,
        metadata=reading.metadata(model),
        is_seeded=any(each.name == "seed" for node in random for each in node.attribute),
        is_random=bool(random),
    )


def _build(task: Build, original: _Original, on_stage: OnStage) -> Built:
    reason, provider = "", task.recipe.provider.name
    if not original.has_context:
        try:
            on_stage("compiling")
            if provider == "tensorrt":
                return _build_for_tensorrt(task, original)
            return _build_saved(task, original, on_stage, prepack=provider == "cpu")
        except Error:
            raise
        except Exception as error:
            if loading.is_out_of_memory(error) and task.recipe.provider.device != "cpu":
                raise ResourceExhausted(
                    f"compiling {task.source.label} ran out of memory"
                ) from None
            reason = _why_not_saved(error, task)
    on_stage("checking")
    files = _source_files(task)
    try:
        description = _describe(task, original, files)
    except Error:
        raise
    except Exception as error:
        complaint = reading.complaint(error, task.source)
        kind = ResourceExhausted if loading.is_out_of_memory(error) else LoadFailed
        raise kind(f"onnxruntime cannot load {task.source.label}: {complaint}") from None
    return Built(replace(description, uncompiled_reason=reason), original.graph, {})


def _build_saved(task: Build, original: _Original, on_stage: OnStage, *, prepack: bool) -> Built:
    try:
        files, graph = _save(task, original, prepack=prepack)
        on_stage("checking")
        return Built(_describe(task, original, files), graph, _seal(task, files))
    except (Error, _NotSaved):
        raise
    except Exception:
        if not prepack:
            raise
    # Prepacked, the weights of some kernels, such as QLinearConv's for int8, are written cut short.
    for file in Path(task.folder).iterdir():
        file.unlink()
    return _build_saved(task, original, on_stage, prepack=False)


def _save(task: Build, original: _Original, *, prepack: bool) -> tuple[list[Path], bytes]:
    """Save the model. Return its files, the ONNX file first, and the summary of its graph."""
    if not task.folder:
        raise _NotSaved("the cache's folder cannot be written")
    source, recipe, path = task.source, task.recipe, Path(task.folder, MODEL_FILE)
    if recipe.provider.compiles:
        embed = recipe.options.config.get("ep.context_embed_mode") == "1"
        saving.save_compiled(source, recipe, path, _MAPPED_FROM, embed=embed)
    else:
        saving.save_optimized(source, recipe, path, _MAPPED_FROM, prepack=prepack)
    model = saving.tidy(path, original.interface)
    files = [path, *(file for file in path.parent.rglob("*") if file.is_file() and file != path)]
    if (size := sum(file.stat().st_size for file in files)) > task.max_size:
        raise _NotSaved(
            f"compiled, it takes {format_size(size)}, "
            f"and cache_size is {format_size(task.max_size)}"
        )
    return files, _summary(model, original.scopes)


def _build_for_tensorrt(task: Build, original: _Original) -> Built:
    """TensorRT builds only once it knows the shapes, so run the model and keep its caches."""
    if not task.folder:
        raise _NotSaved("the cache's folder cannot be written")
    (folder := Path(task.folder, providers.TENSORRT_FOLDER)).mkdir()
    caching = replace(task, recipe=providers.with_tensorrt_caches(task.recipe, folder))
    description = _describe(caching, original, _source_files(task), run=True)
    return Built(description, original.graph, _seal(task, list(folder.iterdir())))


def _source_files(task: Build) -> list[Path]:
    path = Path(task.source.path)
    return [path, *(path.parent / name for name in task.source.side_files)]


def _describe(
    task: Build, original: _Original, files: list[Path], *, run: bool = False
) -> Description:
    """Load the model as an engine will, and see what that takes. The ONNX file is the first."""
    recipe, path = task.recipe, str(files[0])
    options = loading.ort_options(
        recipe, optimized=task.source.precompiled or path != task.source.path
    )
    options.add_session_config_entry(saving.RECORD_ASSIGNMENT, "1")
    on_gpu = recipe.provider.device == "cuda"
    before = _memory_taken(on_gpu)
    ort_session = loading.open_ort_session(path, recipe, options)
    if path != task.source.path and (difference := original.interface.difference(ort_session)):
        raise _NotSaved(difference)
    inputs = original.declared.inputs(ort_session)
    check_warmup_shapes(recipe.options, inputs)
    if run:
        with suppress(Exception):  # As in any warm-up, the model may not like made-up inputs.
            ort_session.run(None, random_inputs(inputs, shapes=recipe.options.warmup_shapes))
    added, stored = _memory_taken(on_gpu) - before, sum(file.stat().st_size for file in files)
    description = Description(
        inputs=inputs,
        outputs=original.declared.outputs(ort_session),
        # A GPU's figure includes other processes, which may have freed memory meanwhile.
        memory=max(added, stored, _MIN_MODEL_MEMORY)
        if on_gpu
        else stored + max(added, _MIN_MODEL_MEMORY),
        session_memory=max(added, _MIN_MODEL_MEMORY),
        cpu_nodes=saving.nodes_left_on_cpu(ort_session, recipe.provider),
    )
    if recipe.options.trim_padding:
        trimming.check_model(recipe.options.trim_padding, description, original.is_random)
    if recipe.options.cuda_graph:
        _check_values_for_cuda_graph(description)
    return description


def _memory_taken(on_gpu: bool) -> int:
    """The memory in use, plus an unknown constant: only differences mean anything."""
    memory.give_back()
    return -cuda.context().free_memory() if on_gpu else memory.private()


def _seal(task: Build, files: list[Path]) -> dict[str, str]:
    for file in files:
        file.chmod(0o400)
        disk.sync(file)
    return {str(file.relative_to(task.folder)): disk.checksum(file) for file in files}


def _why_not_saved(error: Exception, task: Build) -> str:
    if isinstance(error, _NotSaved):
        return str(error)
    folder = Path(task.folder)
    if folder.exists() and shutil.disk_usage(folder).free < 1 << 20:
        return "the cache's disk is full"  # onnxruntime does not say why a write failed.
    return reading.complaint(error, task.source).replace(f"{folder}/", "")


def _summary(model: ModelProto, scopes: dict[str, Scope]) -> bytes:
    graph = with_scopes(from_onnx(model.graph), scopes) if scopes else from_onnx(model.graph)
    return gzip.compress(msgspec.json.encode(graph), compresslevel=3, mtime=0)


def _check_flow_for_cuda_graph(model: ModelProto) -> None:
    for node in onnx_models.every_node(model):
        if any(onnx_models.subgraphs(node)):
            raise LoadFailed(f"a CUDA graph cannot hold control flow, such as this {node.op_type}")


def _check_values_for_cuda_graph(description: Description) -> None:
    if not can_bind(description) or any(spec.has_default for spec in description.inputs):
        raise LoadFailed("a CUDA graph takes and gives only tensors of numbers, with no defaults")
    for spec in (*description.inputs, *description.outputs):
        if not _is_fixed(spec):
            raise LoadFailed(
                f"a CUDA graph needs fixed shapes, but {spec.name!r} is {spec.describe()}; "
                "fix its dimensions with `--set`"
            )


def _is_fixed(spec: ValueSpec) -> bool:
    return spec.shape is not None and all(isinstance(size, int) and size for size in spec.shape)
