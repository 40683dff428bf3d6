"""One engine for each device."""

import asyncio
import socket
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, AsyncExitStack
from typing import TypeAlias

from inferd.errors import Error, FailedPrecondition
from inferd.types import AUTO, Device, kind_of
from inferd_daemon.devices import cuda, nvml, selection
from inferd_daemon.devices.cpu import usable_cores
from inferd_daemon.ipc.commands import EngineSettings
from inferd_daemon.logs import log
from inferd_daemon.supervisor.engine import Engine, Observer
from inferd_daemon.supervisor.processes import ChildSettings, WorkerDied, Workers

Listen: TypeAlias = Callable[[str], AbstractContextManager[socket.socket]]
"""Opens the socket on which a device's engine accepts lanes."""


class Engines:
    """With `auto` among the devices, any other that a model names gets its engine when needed."""

    def __init__(
        self,
        wanted: Sequence[str],
        settings_for: Callable[[str, int], EngineSettings],
        listen: Listen,
        child_settings: ChildSettings,
        group: asyncio.TaskGroup,
    ) -> None:
        self._wanted, self._settings_for = wanted, settings_for
        self._listen, self._child_settings, self._group = listen, child_settings, group
        self._engines: dict[str, Engine] = {}
        self._gpus: dict[str, cuda.Listed] = {}
        self._starting: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._stack = AsyncExitStack()
        self.observers: list[Observer] = []
        self.automatic: list[Engine] = []
        """The engines that `auto` may place a model on, accelerators first."""
        self.absent: dict[str, str] = {}
        """Why each device that `auto` looked for is not among them."""

    def __iter__(self) -> Iterator[Engine]:
        return iter(list(dict.fromkeys([*self.automatic, *self._engines.values()])))

    def __len__(self) -> int:
        return len(self._engines)

    @property
    def first(self) -> Engine:
        """The best engine that works, for whatever names no device."""
        return next((each for each in self.automatic if not each.problem), self.automatic[0])

    def for_lane(self, device: str) -> Engine:
        """With no device, the client is guessing where a model is, which must not wake a GPU."""
        running = (each for each in self if each.pid)
        cpu = self._engines.get("cpu")  # A GPU's engine might exit before the client connects.
        return self._engines.get(device) or cpu or next(running, self.first)

    async def start(self) -> None:
        """A named device must start. One that `auto` found is left out if it fails."""
        named = [device for device in self._wanted if device != AUTO]
        found = [*await self._look_for_gpus(), "cpu"] if AUTO in self._wanted else []
        devices = sorted(dict.fromkeys([*named, *found]), key=lambda device: device == "cpu")
        outcomes = await asyncio.gather(*map(self._start, devices), return_exceptions=True)
        for device, outcome in zip(devices, outcomes, strict=True):
            if isinstance(outcome, Engine):
                self.automatic.append(outcome)
            elif device in (*named, "cpu") or not isinstance(outcome, Error):
                raise outcome
            else:
                self.absent[device] = str(outcome).partition(": ")[2]
                log.warning("device not used", device=device, reason=self.absent[device])

    async def close(self) -> None:
        await self._stack.aclose()

    def reconfigure(self, settings_for: Callable[[str, int], EngineSettings]) -> None:
        self._settings_for = settings_for
        for engine in self:
            engine.reconfigure(settings_for(engine.device, engine.settings.listener_fd))

    async def get(self, device: str) -> Engine:
        if device not in self._engines and AUTO not in self._wanted:
            raise FailedPrecondition(
                f"the daemon was started for {', '.join(self._engines)} only; "
                f"add `--device {device}` to its flags"
            )
        async with self._starting[device]:
            return self._engines.get(device) or await self._start(device)

    async def describe(self) -> list[Device]:
        own = {engine.pid for engine in self if engine.pid}
        devices = []
        for name in dict.fromkeys([*(engine.device for engine in self), *self.absent]):
            engine, listed = self._engines.get(name), self._gpus.get(name)
            gpu = (engine.hello.gpu if engine else None) or listed
            devices.append(
                Device(
                    device=name,
                    name=engine.hello.name if engine else listed.name if listed else "",
                    problem=engine.problem if engine else self.absent[name],
                    cpu=engine.hello.cpu if engine and name == "cpu" else None,
                    gpu=engine.hello.gpu if engine else None,
                    reading=await asyncio.to_thread(nvml.read, gpu.uuid, own) if gpu else None,
                )
            )
        return devices

    async def _look_for_gpus(self) -> list[str]:
        try:
            cuda.check_driver()
            survey = Workers(
                "inferd_daemon.devices.survey", self._child_settings, 1, self._group, linger=False
            )
            listed = await survey.run(None, list[cuda.Listed])
            self._gpus = {f"cuda:{ordinal}": gpu for ordinal, gpu in enumerate(listed)}
        except Error as error:
            self.absent["cuda"] = str(error)
        except WorkerDied as death:
            self.absent["cuda"] = f"the process that lists the GPUs {death}"
        if self._gpus:
            return list(self._gpus)
        if problem := selection.why_not_webgpu():
            self.absent["webgpu"] = problem
        return [] if problem else ["webgpu"]

    async def _start(self, device: str) -> Engine:
        child_settings = self._child_settings._replace(
            environment=selection.environment_for(device)
        )
        # A compiler on an accelerator holds a context, so there is one, and only while it works.
        on_cpu = kind_of(device) == "cpu"
        size = min(max(usable_cores() // 4, 2), 4) if on_cpu else 1
        compilers = Workers(
            "inferd_daemon.compiler", child_settings, size, self._group, linger=on_cpu
        )
        async with AsyncExitStack() as stack:
            listener = stack.enter_context(self._listen(device))
            settings = self._settings_for(device, listener.fileno())
            engine = Engine(
                settings, listener.getsockname(), child_settings, compilers, self.observers
            )
            try:
                await stack.enter_async_context(engine.running(self._group))
            except Error as error:
                raise FailedPrecondition(f"cannot use {device}: {error}") from None
            stack.push_async_callback(compilers.close)
            self._stack.push_async_exit(stack.pop_all())
        self._engines[device] = engine
        if device in self._gpus and device in self.absent:  # It has been put right.
            del self.absent[device]
            self.automatic.insert(0, engine)
        return engine
