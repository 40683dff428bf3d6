"""Streaming the stages of a long call."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any, TypeVar

from inferd.types import Progress
from inferd_daemon.ipc.workers import OnStage

T = TypeVar("T")


async def with_progress(
    work: Callable[[OnStage], Coroutine[Any, Any, T]],
) -> AsyncGenerator[Progress | T]:
    """Yield each stage that the work reports, then its result. Closing this cancels the work."""
    stages: asyncio.Queue[str | None] = asyncio.Queue()
    task = asyncio.create_task(work(stages.put_nowait))
    task.add_done_callback(lambda _: stages.put_nowait(None))
    try:
        while (stage := await stages.get()) is not None:
            yield Progress(stage)
        yield task.result()
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
