"""Supervising one device's engine, which is started again whenever it dies or hangs.

Only the end of a process frees its CUDA context. So a GPU's engine that has no warm model is ended,
and is then *idle* until something is asked of it.
"""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from operator import methodcaller
from typing import Any, Self

from inferd.errors import EngineCrashed, Error, FailedPrecondition, Unavailable
from inferd_daemon.ipc.channel import Outcome
from inferd_daemon.ipc.commands import (
    Command,
    EngineSettings,
    Hello,
    Notice,
    Order,
    Ping,
    Reconfigure,
    Retire,
    StateChanged,
)
from inferd_daemon.ipc.limits import grace_period
from inferd_daemon.logs import log
from inferd_daemon.supervisor.processes import Child, ChildSettings, Workers

_PING_STEPS = 6
_IDLE_CHECK_SECONDS = 0.5
_ATTEMPTS = 5
_PATIENCE_SECONDS = 30.0
_SHORT_LIFE_SECONDS = 1.0
_FIRST_DELAY, _LONGEST_DELAY = 0.05, 5.0


class Observer:
    """Receives engines' events. An engine stores nothing, so observers must brief each new one."""

    def engine_started(self, engine: "Engine") -> None:
        """Commands sent from here reach the engine before any other."""

    def engine_died(self, engine: "Engine", how: str) -> None:
        pass

    def engine_failed_to_start(self, engine: "Engine") -> None:
        pass

    def engine_said(self, engine: "Engine", notice: Notice) -> None:
        pass


class Engine:
    hello: Hello

    def __init__(
        self,
        settings: EngineSettings,
        socket_path: str,
        child_settings: ChildSettings,
        compilers: Workers,
        observers: list[Observer],
    ) -> None:
        self.settings, self.device, self.socket_path = settings, settings.device, socket_path
        self.restarts = 0
        self.was_killed = False
        """Whether its last death came from outside, so that no model is to blame."""
        self.died_at_work = False
        """Set by an observer. Such an engine can start, so callers need not wait for the next."""
        self.problem = ""
        """Why the engine fails to restart, as on a lost GPU. The attempts go on."""
        self._is_outdated = False
        self.memory_used = 0
        self.compilers, self._observers = compilers, observers
        self.compiling = asyncio.Lock()
        """Locked while some of the device's memory is reserved for the compiler."""
        self._child_settings = child_settings
        self._process: EngineProcess | None = None
        self._changed = asyncio.Event()
        self.is_idle = False
        self._is_retiring = False
        self._wanted = asyncio.Event()
        """Set to start an idle engine."""
        self._requests = 0
        self._last_use = time.monotonic()

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @property
    def memory_budget(self) -> int:
        return self.settings.memory_budget or self.hello.usual_budget

    def reconfigure(self, settings: EngineSettings) -> None:
        self.settings = settings
        self.tell(Reconfigure(settings))

    @asynccontextmanager
    async def running(self, group: asyncio.TaskGroup) -> AsyncIterator[None]:
        """Keep the engine running. A failed first start raises, and later ones are retried."""
        process = await EngineProcess.start(self.settings, self._child_settings)
        self._adopt(process)
        supervision = group.create_task(self._supervise(process))
        try:
            yield
        finally:
            supervision.cancel()
            await asyncio.wait([supervision])

    def tell(self, command: Command) -> None:
        """Send a command if the engine is up. If not, its successor hears from the observers."""
        if self._process:
            self._process.tell(command)

    async def ask(self, command: Command, result: Any = None) -> Any:
        """Wait for the engine, and for its answer. Raises EngineCrashed if it dies first."""
        self._requests += 1
        try:
            return await (await self._running_process()).ask(command, result)
        finally:
            self._requests -= 1
            self._last_use = time.monotonic()

    async def ask_if_up(self, command: Command, result: Any = None) -> Any:
        """Ask about what a running engine holds. One that is down or dies holds nothing: None."""
        with suppress(EngineCrashed):
            return await self._process.ask(command, result) if self._process else None
        return None

    async def ask_again(self, command: Command, result: Any = None) -> Any:
        """Like `ask`, but retried after a crash, so only for a command that cannot cause one."""
        for _ in range(_ATTEMPTS - 1):
            with suppress(EngineCrashed):
                return await self.ask(command, result)
        return await self.ask(command, result)

    async def retire_if_unused(self, *, at_once: bool = False) -> None:
        """End the engine if it holds nothing, and nothing has needed it for its idle timeout."""
        timeout, process = self.settings.idle_timeout, self._process
        is_due = timeout and (at_once or time.monotonic() - self._last_use > timeout)
        is_busy = self.memory_used or self._requests or self.compiling.locked() or self._is_retiring
        if is_busy or not (process and is_due):
            return
        self._is_retiring = True
        try:
            if await self.ask_if_up(Retire(), bool) and self._process is process:
                self._wanted.clear()
                self._process, self.is_idle = None, True
                await process.end()
        finally:
            self._is_retiring = False
            self._wake_waiters()

    async def _running_process(self) -> "EngineProcess":
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                while self._process is None or self._is_retiring:
                    if self._is_outdated:
                        raise Unavailable(self.problem)
                    if self.problem and self.device != "cpu":
                        raise FailedPrecondition(f"cannot use {self.device}: {self.problem}")
                    self._wanted.set()
                    await self._changed.wait()
        except TimeoutError:
            raise Unavailable(
                f"the {self.device} engine does not start: {self.problem or 'see the log'}"
            ) from None
        return self._process

    async def _supervise(self, process: "EngineProcess") -> None:
        delay = 0.0
        while True:
            born, how = time.monotonic(), await self._attend(process)
            if self.is_idle:
                log.info("engine stopped, since it is idle", device=self.device, pid=process.pid)
                await self._wanted.wait()
                process = await self._start_again(0.0)
            else:
                log.error("the engine died", device=self.device, pid=process.pid, cause=how)
                self.was_killed = process.was_killed_from_outside()
                self._announce(methodcaller("engine_died", self, how))
                died_young = time.monotonic() - born < _SHORT_LIFE_SECONDS
                delay = _longer(delay) if died_young and not self.died_at_work else 0.0
                process = await self._start_again(delay)
                self.restarts += 1
            self._adopt(process)

    async def _attend(self, process: "EngineProcess") -> str:
        """Listen to a process and watch it for as long as it lives. Say how it ended."""
        try:
            async with asyncio.TaskGroup() as group:
                watchers = [group.create_task(self._check_liveness(process))]
                if self.device != "cpu":
                    watchers.append(group.create_task(self._check_use()))
                await process.listen(self._notify)
                for watcher in watchers:
                    watcher.cancel()
        except Exception:  # An engine that is no longer watched is replaced.
            log.exception("cannot supervise the engine", device=self.device)
            process.kill()
        finally:
            self._process, self.memory_used = None, 0
            how = await process.end()
        return how

    async def _check_use(self) -> None:
        while True:
            await asyncio.sleep(_IDLE_CHECK_SECONDS)
            await self.retire_if_unused()

    async def _check_liveness(self, process: "EngineProcess") -> None:
        """Kill an engine that stops answering pings, or its callers would wait for ever."""
        with suppress(EngineCrashed):
            while True:
                patience = grace_period(self.settings.max_run_time)
                await asyncio.sleep(patience / 6)
                if not await process.answers_within(patience):
                    log.error("the engine does not answer", device=self.device, seconds=patience)
                    process.kill()

    async def _start_again(self, delay: float) -> "EngineProcess":
        while True:
            await asyncio.sleep(delay)
            try:
                return await EngineProcess.start(self.settings, self._child_settings)
            except (Error, OSError) as error:
                self.problem, self._is_outdated = str(error), isinstance(error, Unavailable)
                self.is_idle = False
                self._wake_waiters()
                self._announce(methodcaller("engine_failed_to_start", self))
                log.error("cannot start the engine", device=self.device, reason=self.problem)
                delay = _longer(delay)

    def _adopt(self, process: "EngineProcess") -> None:
        self._process, self.hello, self.problem = process, process.hello, ""
        self._is_outdated = self.is_idle = False
        log.info(
            "engine started", device=self.device, pid=process.pid, profiler=self.hello.profiler
        )
        self.tell(Reconfigure(self.settings))  # A reload may have come as it started.
        self._announce(methodcaller("engine_started", self))
        self._wake_waiters()

    def _wake_waiters(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _notify(self, notice: Notice) -> None:
        if isinstance(notice, StateChanged):
            self.memory_used, self._last_use = notice.memory_used, time.monotonic()
        self._announce(methodcaller("engine_said", self, notice))

    def _announce(self, tell: Callable[[Observer], object]) -> None:
        for observer in self._observers:
            try:
                tell(observer)
            except Exception:
                log.exception("cannot act on an engine's event", device=self.device)


class EngineProcess:
    def __init__(self, child: Child, hello: Hello) -> None:
        self._child = child
        self.pid, self.hello = child.pid, hello
        self._ids = itertools.count(1)
        self._awaited: dict[int, asyncio.Future[Outcome]] = {}

    @classmethod
    async def start(cls, settings: EngineSettings, child_settings: ChildSettings) -> Self:
        fds = [settings.listener_fd, settings.counters_fd]
        child = await Child.start("inferd_daemon.engine", child_settings, fds)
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
        """Ping the engine. The wait is in steps, so a pause of the whole daemon does not count."""
        self._child.note_alive()
        ping = asyncio.create_task(self.ask(Ping(), None))
        try:
            for _ in range(_PING_STEPS):
                if (await asyncio.wait([ping], timeout=seconds / _PING_STEPS))[0]:
                    ping.result()
                    return True
            return False
        finally:
            ping.cancel()

    def kill(self) -> None:
        self._child.kill()

    def was_killed_from_outside(self) -> bool:
        return self._child.was_killed_from_outside()

    async def listen(self, on_notice: Callable[[Notice], None]) -> None:
        """Pass on what the engine says, until it dies."""
        while True:
            try:
                message = await self._child.channel.receive(Outcome | Notice)
            except EOFError:
                return
            if not isinstance(message, Outcome):
                on_notice(message)
            elif (outcome := self._awaited.get(message.id)) and not outcome.done():
                outcome.set_result(message)

    async def end(self) -> str:
        """Make sure that it is dead, fail whoever waits for it, and say how it ended."""
        how = await self._child.end()
        for outcome in self._awaited.values():
            if not outcome.done():
                outcome.set_exception(EngineCrashed(f"the engine {how}"))
        return how


def _longer(delay: float) -> float:
    return min(max(2 * delay, _FIRST_DELAY), _LONGEST_DELAY)
