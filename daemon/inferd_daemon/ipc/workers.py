"""Children that do one heavy task at a time: compiling a model, or writing a trace."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

from msgspec import Struct

from inferd_daemon.ipc.child import Child, Nursery, join_parent
from inferd_daemon.ipc.outcomes import Outcome, attempt

_LINGER_SECONDS = 5.0
"""Starting a worker takes longer than a small task, so it waits a little for the next."""

OnStage: TypeAlias = Callable[[str], None]


class _Stage(Struct, tag=True):
    name: str


class WorkerDied(Exception):
    """The message says how, as in `was killed by signal 9 (Killed)`."""


class Workers:
    """At most `size` tasks run at once. Cancelling a task kills its worker."""

    def __init__(
        self,
        module: str,
        nursery: Nursery,
        size: int,
        group: asyncio.TaskGroup,
        *,
        linger: bool = True,
    ) -> None:
        self._start = partial(Child.start, module, nursery)
        self._room = asyncio.Semaphore(size)
        self._group, self._lingers = group, linger
        self._idle: dict[Child, asyncio.Task[None]] = {}

    async def close(self) -> None:
        while child := self._take_idle():
            await child.end()

    async def run(self, task: object, result: Any, on_stage: OnStage = lambda _: None) -> Any:
        async with self._room:
            child = self._take_idle() or await self._start()
            try:
                child.channel.send(task)
                while isinstance(said := await child.channel.receive(_Stage | Outcome), _Stage):
                    on_stage(said.name)
            except EOFError:
                raise WorkerDied(await child.end()) from None
            except BaseException:
                await child.end()
                raise
            if self._lingers:
                self._idle[child] = self._group.create_task(self._linger(child))
            else:
                await child.end()
            return said.unwrap(result)

    def _take_idle(self) -> Child | None:
        if not self._idle:
            return None
        child, lingering = self._idle.popitem()
        lingering.cancel()
        return child

    async def _linger(self, child: Child) -> None:
        await asyncio.sleep(_LINGER_SECONDS)
        del self._idle[child]
        await child.end()


def work(role: str, tasks: Any, perform: Callable[[Any, OnStage], object]) -> None:
    """In a worker: perform the daemon's tasks until it hangs up."""
    channel = join_parent(role)
    with suppress(EOFError):
        while True:
            task = channel.receive(tasks)
            channel.send(attempt(partial(perform, task, lambda name: channel.send(_Stage(name)))))
