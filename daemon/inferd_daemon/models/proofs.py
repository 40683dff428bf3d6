"""Proving, one shape at a time, that calls may be batched, where that is not proved for all."""

import asyncio

from inferd.errors import Error
from inferd.types import format_shape
from inferd_daemon.ipc.artifacts import Artifact, RowShapes
from inferd_daemon.ipc.commands import Notice, ProofWanted
from inferd_daemon.ipc.limits import MAX_PROOFS
from inferd_daemon.ipc.tasks import Prove
from inferd_daemon.logs import log
from inferd_daemon.models.builds import Builder
from inferd_daemon.models.catalog import Catalog
from inferd_daemon.models.routes import Routes
from inferd_daemon.supervisor.engine import Engine, Observer
from inferd_daemon.supervisor.processes import WorkerDied

_LONGEST_SECONDS = 60


class Prover(Observer):
    """Makes one proof at a time, in a compiler. No call waits for it."""

    def __init__(self, catalog: Catalog, routes: Routes, builder: Builder) -> None:
        self._catalog, self._routes, self._builder = catalog, routes, builder
        self._wanted = asyncio.Queue[tuple[Engine, ProofWanted, Artifact]]()

    def engine_said(self, engine: Engine, notice: Notice) -> None:
        if not isinstance(notice, ProofWanted):
            return
        tried = self._routes.tried_shapes(notice.name, notice.version)
        artifact = self._routes.artifact(notice.name, notice.version)
        if artifact and notice.shapes not in tried and len(tried) < MAX_PROOFS:
            tried.add(notice.shapes)
            self._wanted.put_nowait((engine, notice, artifact))

    async def run(self) -> None:
        while True:
            engine, wanted, artifact = await self._wanted.get()
            try:
                objection = await self._objection(engine, wanted, artifact)
            except (Error, OSError, WorkerDied) as error:  # TimeoutError is an OSError.
                objection = f"the proof did not finish: {str(error) or 'it took too long'}"
            if not objection:
                self._routes.add_proof(wanted.name, wanted.version, artifact.key, wanted.shapes)
            log.info(
                "shape not batched" if objection else "shape batched",
                model=wanted.name,
                version=wanted.version,
                shapes=_describe(wanted.shapes),
                **({"reason": objection} if objection else {}),
            )

    async def _objection(self, engine: Engine, wanted: ProofWanted, artifact: Artifact) -> str:
        version = self._catalog.registration(wanted.name).version(wanted.version)
        files = {each.digest: each.files for each in (version, *version.forms)}.get(artifact.digest)
        if not files:
            return "the version has been replaced"
        source = await self._builder.stage(files, artifact.description.precompiled)
        task = Prove(source, artifact.recipe, artifact.description, wanted.shapes)
        async with asyncio.timeout(_LONGEST_SECONDS):  # It runs on the CPU, whatever the device.
            return str(await engine.compilers.run(task, str))


def _describe(shapes: RowShapes) -> str:
    return " ".join(format_shape(("n", *shape)) for shape in shapes)
