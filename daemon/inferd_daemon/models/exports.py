"""Compiling a model into files for a client."""

import asyncio
from pathlib import Path

from msgspec import Struct

from inferd import names
from inferd.errors import InvalidArgument
from inferd.types import CompiledModel, File, ModelOptions
from inferd_daemon.ipc.children import OnStage
from inferd_daemon.ipc.tasks import Export
from inferd_daemon.models import stamps
from inferd_daemon.models.builds import Builder
from inferd_daemon.models.leftovers import Leftovers
from inferd_daemon.models.options import check_config_entries
from inferd_daemon.models.planning import Planner
from inferd_daemon.storage.blobs import check_files, file_of

_MAX_NAME = 200


class Compile(Struct, frozen=True):
    files: tuple[File, ...]
    output_name: str
    embed_context: bool
    options: ModelOptions = ModelOptions()
    external_threshold: int | None = None


class Exporter:
    def __init__(self, planner: Planner, builder: Builder, leftovers: Leftovers) -> None:
        self._planner, self._builder, self._leftovers = planner, builder, leftovers

    async def export(self, request: Compile, folder: Path, on_stage: OnStage) -> CompiledModel:
        """Write the files into an empty folder."""
        check_files(request.files)
        name = request.output_name
        if (
            not name
            or "/" in name
            or len(name.encode()) > _MAX_NAME
            or names.file_name(name) != name
        ):
            raise InvalidArgument(
                f"{name!r:.80} is not a plain file name of up to {_MAX_NAME} bytes"
            )
        if name.lower().endswith(".ort"):
            raise InvalidArgument(f"{name} would be taken for the ORT format; end it in .onnx")
        with self._leftovers.protecting(request.files):
            plan = await self._planner.plan(request.files, request.options)
            check_config_entries(request.options)
            if request.options.trim_padding:
                raise InvalidArgument(
                    "trim_padding is no part of a file; give it when you load one"
                )
            if plan.precompiled:
                raise InvalidArgument(
                    f"{request.files[0].name} is compiled already; compile its source instead"
                )
            source = await self._builder.stage(plan.files, plan.precompiled)
            path = str(folder / name)
            task = Export(
                source, plan.recipe, path, request.embed_context, request.external_threshold
            )
            on_stage("waiting for the compiler")
            side_files = await self._builder.compile(plan, task, list[str], on_stage)
        built_for = stamps.BuiltFor(stamps.FORMAT_VERSION, plan.machine, plan.recipe.options)
        stamps.append(folder / name, built_for)
        files = [await asyncio.to_thread(file_of, folder, each) for each in (name, *side_files)]
        return CompiledModel(tuple(files), plan.machine)
