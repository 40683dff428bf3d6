"""Compiling a model for the cache."""

import gzip
import shutil
from pathlib import Path

import msgspec
import onnxruntime
from onnx import ModelProto

from inferd.analysis.onnx_graph import from_onnx, name_nodes
from inferd.errors import Error, LoadFailed
from inferd.units import format_size
from inferd_daemon import disk, memory
from inferd_daemon.compiler import reading, saving
from inferd_daemon.compiler.signatures import Declared, check_warmup_shapes
from inferd_daemon.engine import sessions
from inferd_daemon.ipc.artifacts import Description
from inferd_daemon.ipc.tasks import MODEL_FILE, Build, Built
from inferd_daemon.ipc.workers import OnStage

_MAPPED_FROM = 1024
"""Smaller weights, such as shapes, stay in the graph."""
_SESSION_SIZE = 256 << 10
"""The least that a session takes, with its threads. Less can be measured where memory is reused."""


class _NotSaved(Exception):
    """The message says why."""


def build(task: Build, on_stage: OnStage) -> Built:
    """Save the model compiled, and prove that it loads; or failing that, that its source does."""
    source = reading.read_source(task.source, task.recipe)
    declared, graph, is_final = Declared.of(source), _summary(source), reading.has_context(source)
    del source  # Its weights may take gigabytes.

    reason = ""
    if not is_final:
        try:
            on_stage("compiling")
            files, compiled_graph = _save(task)
            on_stage("checking")
            description = _describe(task, declared, files[0], files)
            return Built(description, compiled_graph, _seal(task, files))
        except Error:
            raise
        except Exception as error:
            reason = _why_not_saved(error, task)
    on_stage("checking")
    path = Path(task.source.path)
    files = [path, *(path.parent / name for name in task.source.side_files)]
    try:
        description = _describe(task, declared, path, files)
    except Error:
        raise
    except Exception as error:
        complaint = reading.complaint(error, task.source)
        raise LoadFailed(f"onnxruntime cannot load {task.source.label}: {complaint}") from None
    return Built(msgspec.structs.replace(description, uncompiled_reason=reason), graph, {})


def _save(task: Build) -> tuple[list[Path], bytes]:
    """The files, with the ONNX file first, and the summary of the graph."""
    if not task.folder:
        raise _NotSaved("the cache's folder cannot be written")
    source, recipe, path = task.source, task.recipe, Path(task.folder, MODEL_FILE)
    if recipe.provider.compiles:
        embed = recipe.options.config.get("ep.context_embed_mode") == "1"
        saving.save_compiled(source, recipe, path, _MAPPED_FROM, embed=embed)
    else:
        saving.save_optimized(
            source, recipe, path, _MAPPED_FROM, prepack=recipe.provider.name == "cpu"
        )
    model = reading.read_graph(path)
    if not reading.has_context(model):  # A provider finds its code by its nodes' names.
        name_nodes(model.graph)
        path.write_bytes(model.SerializeToString())
    files = [path, *(file for file in path.parent.rglob("*") if file.is_file() and file != path)]
    if (size := sum(file.stat().st_size for file in files)) > task.max_size:
        raise _NotSaved(
            f"compiled, it takes {format_size(size)}, "
            f"and cache_size is {format_size(task.max_size)}"
        )
    return files, _summary(model)


def _describe(task: Build, declared: Declared, path: Path, files: list[Path]) -> Description:
    """Load the model as an engine will, and see what that takes."""
    optimized = task.source.precompiled or str(path) != task.source.path
    options = sessions.session_options(task.recipe, optimized=optimized)
    memory.give_back()
    before = memory.private()
    session: onnxruntime.InferenceSession = sessions.open_session(str(path), task.recipe, options)
    memory.give_back()
    added = max(memory.private() - before, _SESSION_SIZE)
    inputs = declared.inputs(session)
    check_warmup_shapes(task.recipe.options, inputs)
    return Description(
        inputs=inputs,
        outputs=declared.outputs(session),
        memory=sum(file.stat().st_size for file in files) + added,
    )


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


def _summary(model: ModelProto) -> bytes:
    return gzip.compress(msgspec.json.encode(from_onnx(model.graph)), compresslevel=3, mtime=0)
