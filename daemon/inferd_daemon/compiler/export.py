"""Compiling a model into files that its owner takes away."""

from pathlib import Path

from inferd import names
from inferd.analysis.graph import onnx_models
from inferd.errors import Error, InvalidArgument, LoadFailed
from inferd_daemon.compiler import reading, saving
from inferd_daemon.compiler.signatures import Interface
from inferd_daemon.ipc.children import OnStage
from inferd_daemon.ipc.tasks import Export
from inferd_daemon.runtime import loading


def export(task: Export, on_stage: OnStage) -> list[str]:
    """Write the files, prove that they load, and give the names of the side files."""
    source, recipe, path = task.source, task.recipe, Path(task.path)
    original = reading.read_source(source, recipe)
    if reading.has_context(original):
        raise InvalidArgument(f"{source.label} is compiled already; compile its source instead")
    interface = Interface.of(original, recipe.options)
    del original  # Its weights may take gigabytes.
    # With no threshold at all, onnxruntime would go on pointing at the source's external data.
    threshold = (
        saving.NOTHING_EXTERNAL if task.external_threshold is None else task.external_threshold
    )
    try:
        on_stage("compiling")
        if recipe.provider.compiles:
            saving.save_compiled(source, recipe, path, threshold, embed=task.embed_context)
        else:
            saving.save_optimized(source, recipe, path, threshold, prepack=False)
        on_stage("checking")
        model = saving.tidy(path, interface)
        options = loading.ort_options(recipe, optimized=True)
        options.add_session_config_entry(saving.RECORD_ASSIGNMENT, "1")
        ort_session = loading.open_ort_session(task.path, recipe, options)
        saving.nodes_left_on_cpu(ort_session, recipe.provider)  # Refuses what a load would.
        if difference := interface.difference(ort_session):
            raise LoadFailed(f"cannot compile {source.label}: {difference}; load it as it is")
    except Error:
        raise
    except Exception as error:
        complaint = reading.complaint(error, source).replace(f"{path.parent}/", "")
        if task.external_threshold is None and _size(source.path) >= 1 << 31:
            complaint = (
                "an ONNX file holds at most 2 GB; give a threshold for external initializers"
            )
        raise LoadFailed(f"cannot compile {source.label}: {complaint}") from None
    return [names.file_name(location) for location in onnx_models.side_files(model)]


def _size(model: str) -> int:
    return sum(file.stat().st_size for file in Path(model).parent.rglob("*"))
