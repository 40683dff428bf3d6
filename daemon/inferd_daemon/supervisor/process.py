"""One life of an engine."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any, Self

from inferd.errors import EngineCrashed
from inferd_daemon.ipc.child import Child, Nursery
from inferd_daemon.ipc.commands import Command, EngineSettings, Hello, Notice, Order, Ping
from inferd_daemon.ipc.outcomes import Outcome

_STEPS = 6


class EngineProcess:
    def __init__(self, child: Child, hello: Hello) -> None:
        self._child = child
        self.pid, self.hello = child.pid, hello
        self._ids = itertools.count(1)
        self._awaited: dict[int, asyncio.Future[Outcome]] = {}

    @classmethod
    async def start(cls, settings: EngineSettings, nursery: Nursery) -> Self:
        fds = [settings.listener_fd, settings.counters_fd]
        child = await Child.start("inferd_daemon.engine", nursery, fds)
        try:
            child.channel.send(settings)
            return cls(child, (await child.channel.receive(Outcome)).unwrap(Hello))
        except EOFError:
            raise EngineCrashed(f"the engine {await child.end(patience=2)} as it started") from None
        except BaseException:
            await child.end()
            raise

    def tell(self, command: Command) -> None:
        """Send a command whose outcome does not matter."""
        self._child.channel.send(Order(0, command))

    async def ask(self, command: Command, result: Any) -> Any:
        order = Order(next(self._ids), command)
        self._awaited[order.id] = outcome = asyncio.get_running_loop().create_future()
        self._child.channel.send(order)
        try:
            return (await outcome).unwrap(result)
        finally:
            del self._awaited[order.id]

    async def answers_within(self, seconds: float) -> bool:
        """Counted in short steps, so that a time when the daemon too stood still does not count."""
        ping = asyncio.create_task(self.ask(Ping(), None))
        try:
            for _ in range(_STEPS):
                if (await asyncio.wait([ping], timeout=seconds / _STEPS))[0]:
                    ping.result()
                    return True
            return False
        finally:
            ping.cancel()

    def kill(self) -> None:
        self._child.kill()

    async def listen(self, on_notice: Callable[[Notice], None]) -> None:
        """Pass on what the engine says, until it dies."""
        while True:
            try:
                said = await self._child.channel.receive(Outcome | Notice)
            except EOFError:
                return
            if not isinstance(said, Outcome):
                on_notice(said)
            elif (outcome := self._awaited.get(said.id)) and not outcome.done():
                outcome.set_result(said)

    async def end(self) -> str:
        """Make sure that it is dead, fail whoever waits for it, and say how it ended."""
        how = await self._child.end()
        for outcome in self._awaited.values():
            if not outcome.done():
                outcome.set_exception(EngineCrashed(f"the engine {how}"))
        return how
