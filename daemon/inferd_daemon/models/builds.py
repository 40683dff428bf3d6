"""Getting an artifact from the cache, or else from a device's compiler."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from inferd.errors import LoadFailed, ResourceExhausted
from inferd.types import Batching, File, Progress
from inferd_daemon.ipc.artifacts import Artifact, Description
from inferd_daemon.ipc.children import OnStage
from inferd_daemon.ipc.commands import Reserve
from inferd_daemon.ipc.tasks import MODEL_FILE, Build, Built, Probe, Source
from inferd_daemon.logs import log
from inferd_daemon.models.planning import CompilePlan
from inferd_daemon.storage.blobs import Blobs, content_digest
from inferd_daemon.storage.cache import DiskCache, Found, Manifest
from inferd_daemon.supervisor.processes import WorkerDied

_COPIES = 2
"""How many copies of the weights optimising may hold on the device at once."""
_ATTEMPTS = 3


class Obtained(NamedTuple):
    artifact: Artifact
    compile_ns: tuple[int, int] | None
    """When the compiler began and ended. None for a hit in the cache."""


class _Shared:
    """The lookup or compile of one cache key, and the loads that wait for it."""

    task: asyncio.Task[Obtained]

    def __init__(self) -> None:
        self.listeners: list[OnStage] = []
        self.stage: str | Progress = ""

    def report(self, stage: str | Progress) -> None:
        if stage == self.stage:
            return
        self.stage = stage
        for listener in self.listeners:
            listener(stage)


class Builder:
    def __init__(self, blobs: Blobs, cache: DiskCache) -> None:
        self._blobs, self._cache = blobs, cache
        self._shared: dict[str, _Shared] = {}

    async def obtain(self, plan: CompilePlan, origin: str, on_stage: OnStage) -> Obtained:
        """Callers with the same key share one compile, which stops when the last one gives up."""
        if not (shared := self._shared.get(plan.key)):
            shared = self._shared[plan.key] = _Shared()
            shared.task = asyncio.create_task(self._obtain(plan, origin, shared.report))
        elif shared.stage:
            on_stage(shared.stage)
        shared.listeners.append(on_stage)
        try:
            obtained = await asyncio.shield(shared.task)
            return obtained._replace(artifact=replace(obtained.artifact, tuning=plan.tuning))
        finally:
            shared.listeners.remove(on_stage)
            if not shared.listeners:
                del self._shared[plan.key]
                if shared.task.cancel():
                    with suppress(asyncio.CancelledError):
                        await asyncio.wait([shared.task])

    async def stage(self, files: Sequence[File], precompiled: bool) -> Source:
        path = await asyncio.to_thread(self._blobs.stage, files)
        return Source(str(path), files[0].name, tuple(file.name for file in files[1:]), precompiled)

    async def compile(self, plan: CompilePlan, task: Struct, result: Any, on_stage: OnStage) -> Any:
        label = plan.files[0].name
        try:
            return await run_compiler(plan, task, result, on_stage)
        except WorkerDied as death:
            raise LoadFailed(
                f"the compiler {death} while it worked on {label}; the model may be faulty, "
                "or too large for the machine's memory"
            ) from None

    async def _obtain(self, plan: CompilePlan, origin: str, on_stage: OnStage) -> Obtained:
        if found := await asyncio.to_thread(self._cache.find, plan.key):
            return Obtained(await self._artifact(plan, found.manifest.built, found), None)
        on_stage("waiting for the compiler")
        start_ns = time.monotonic_ns()
        built, found = await self._build(plan, origin, on_stage)
        end_ns = time.monotonic_ns()
        log.info(
            "model compiled" if found else "model not compiled",
            source=origin,
            key=plan.key,
            seconds=round((end_ns - start_ns) / 1e9, 3),
            **({} if found else {"reason": built.description.uncompiled_reason}),
        )
        return Obtained(await self._artifact(plan, built, found), (start_ns, end_ns))

    async def _build(
        self, plan: CompilePlan, origin: str, on_stage: OnStage
    ) -> tuple[Built, Found | None]:
        source = await self.stage(plan.files, plan.precompiled)
        for _ in range(_ATTEMPTS):
            with self._cache.workspace() as folder:
                task = Build(source, plan.recipe, str(folder or ""), self._cache.max_size)
                built = await self._build_and_probe(plan, task, on_stage)
                if folder and not folder.exists():
                    continue  # The cache was deleted meanwhile.
                if not folder or built.description.uncompiled_reason:
                    return built, None  # Not cached, since the reason may pass.
                manifest = _manifest(plan, origin, built)
                if found := await asyncio.to_thread(self._cache.publish, folder, manifest):
                    return found.manifest.built, found
        uncached = replace(task, folder="")
        return await self._build_and_probe(plan, uncached, on_stage), None

    async def _build_and_probe(self, plan: CompilePlan, task: Build, on_stage: OnStage) -> Built:
        """Compile, then test batching in a separate task, whose inputs may kill the compiler."""
        built: Built = await self.compile(plan, task, Built, on_stage)
        if built.description.batching.reason:
            return built
        saved = MODEL_FILE in built.checksums
        path = f"{task.folder}/{MODEL_FILE}" if saved else task.source.path
        probe = Probe(task.source, task.recipe, built.description, path, saved or plan.precompiled)
        on_stage("checking")
        try:
            description = await run_compiler(plan, probe, Description, on_stage)
        except WorkerDied as death:
            batching = Batching(False, f"the process that probed it with made-up rows {death}")
            description = replace(built.description, batching=batching)
        return replace(built, description=description)

    async def _artifact(self, plan: CompilePlan, built: Built, found: Found | None) -> Artifact:
        cached = found if MODEL_FILE in built.checksums else None
        if cached:
            path = str(cached.folder / MODEL_FILE)
        else:
            path = (await self.stage(plan.files, plan.precompiled)).path
        return Artifact(
            key=plan.key,
            digest=content_digest(plan.files),
            path=path,
            optimized=cached is not None or plan.precompiled,
            recipe=plan.recipe,
            description=built.description,
            graph=built.graph,
            seals=found.seals if found else {},
        )


async def run_compiler(plan: CompilePlan, task: object, result: Any, on_stage: OnStage) -> Any:
    """Run a task in the compiler, with device memory reserved for it. May raise WorkerDied.

    A task that runs out of device memory is tried again with the whole budget.
    """
    engine = plan.engine
    if engine.device == "cpu":
        return await engine.compilers.run(task, result, on_stage)
    needed = engine.hello.context_size + _COPIES * sum(file.size for file in plan.files)
    async with engine.compiling:
        try:
            await engine.ask_again(Reserve(needed))
            try:
                return await engine.compilers.run(task, result, on_stage)
            except ResourceExhausted:
                await engine.ask_again(Reserve(engine.memory_budget))
                return await engine.compilers.run(task, result, on_stage)
        finally:
            engine.tell(Reserve(0))


def _manifest(plan: CompilePlan, origin: str, built: Built) -> Manifest:
    return Manifest(
        key=plan.key,
        source=origin,
        digest=content_digest(plan.files),
        options=plan.options,
        provider=plan.machine.provider,
        runtime_version=plan.machine.runtime_version,
        create_time=datetime.now(UTC),
        built=built,
    )
