"""Giving a task to a device's compiler, with room made for it on the device."""

from typing import Any

from inferd.errors import ResourceExhausted
from inferd_daemon.ipc.commands import Reserve
from inferd_daemon.ipc.workers import OnStage
from inferd_daemon.models.recipes import Plan

_COPIES = 2
"""Of the weights, which optimising may hold on the device at once."""


async def run_compiler(plan: Plan, task: object, result: Any, on_stage: OnStage) -> Any:
    """Raises WorkerDied. A task that runs out of device memory is tried again with all of it."""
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
