"""Starting and ending child processes, which never outlive the daemon, and pools of workers."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import xxhash
from msgspec import msgpack

from inferd import version
from inferd.errors import Unavailable
from inferd_daemon import ipc
from inferd_daemon.ipc.channel import LENGTH, Outcome, frame
from inferd_daemon.ipc.children import SCRATCH_VARIABLE, OnStage, Stage

_LINGER_SECONDS = 5.0
"""Starting a worker takes longer than a small task, so it waits a little for the next."""


def _code_on_disk() -> list[bytes]:
    """Hash the code that the daemon and its children must agree on, to notice an upgrade."""
    files = [Path(version.__file__), *sorted(Path(ipc.__file__).parent.glob("*.py"))]
    return [xxhash.xxh3_128_digest(file.read_bytes()) for file in files if file.exists()]


_CODE_AT_START = _code_on_disk()


def _oom_kills() -> str:
    """How many processes the kernel has killed for want of memory."""
    with suppress(OSError):
        return Path("/proc/vmstat").read_text().partition("oom_kill ")[2].partition("\n")[0]
    return ""


class ChildSettings(NamedTuple):
    """What all of a daemon's children have in common."""

    folder: Path
    """The working folder, so that whatever a library writes unasked lands in a known place."""
    log_level: str
    environment: Mapping[str, str] = MappingProxyType({})


class Child:
    def __init__(self, process: subprocess.Popen[bytes], channel: "AsyncChannel") -> None:
        self._process = process
        self.pid = process.pid
        self.channel = channel
        self._was_killed_by_us = False
        self._oom_kills = _oom_kills()

    @classmethod
    async def start(
        cls, module: str, child_settings: ChildSettings, fds: Sequence[int] = ()
    ) -> Self:
        """Run a module, whose first act is to call `join_parent`."""
        if _code_on_disk() != _CODE_AT_START:
            raise Unavailable("inferd was upgraded under the running daemon; restart the daemon")
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = [str(theirs.fileno()), str(os.getpid()), child_settings.log_level]
            channel = await AsyncChannel.open(ours)
            folder = child_settings.folder.absolute()
            try:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", module, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=sys.stderr,
                    cwd=folder if folder.exists() else "/",  # Cached models need no state folder.
                    env={**os.environ, **child_settings.environment, SCRATCH_VARIABLE: str(folder)},
                    pass_fds=[theirs.fileno(), *fds],
                    start_new_session=True,  # Ctrl-C is for the daemon, which then drains.
                )
            except OSError:
                channel.close()
                raise
        return cls(process, channel)

    def kill(self) -> None:
        self._was_killed_by_us = True
        self._process.kill()

    def note_alive(self) -> None:
        """No kill by the kernel up to now was this process's."""
        if self._process.poll() is None:
            self._oom_kills = _oom_kills()

    def was_killed_from_outside(self) -> bool:
        """Once it has ended: whether someone killed it, and not the daemon or the OOM killer."""
        is_killed = self._process.returncode == -signal.SIGKILL
        return is_killed and not self._was_killed_by_us and _oom_kills() == self._oom_kills

    async def end(self, patience: float = 0) -> str:
        """Kill it, unless it ends by itself within so many seconds, and say how it ended."""
        self.channel.close()
        try:
            if patience:
                with suppress(subprocess.TimeoutExpired):
                    await asyncio.to_thread(self._process.wait, patience)
        finally:
            self._process.kill()
        status = await asyncio.shield(asyncio.to_thread(self._process.wait))
        if status >= 0:
            return f"exited with status {status}"
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"


class AsyncChannel:
    """The daemon's end of a channel. Messages arrive in the order of the calls to `send`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, sock: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=sock))

    def send(self, message: object) -> None:
        """A message to a dead child is dropped: `receive` is where its death is noticed."""
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def receive(self, kind: Any) -> Any:
        """The next message. Raises EOFError once the child is gone."""
        try:
            (size,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            return msgpack.decode(await self._reader.readexactly(size), type=kind)
        except ConnectionError:
            raise EOFError from None

    def close(self) -> None:
        self._writer.close()


class WorkerDied(Exception):
    """A worker died. The message says how, as in `was killed by signal 9 (Killed)`."""


class Workers:
    """A pool of at most `size` children, one task each. Cancelling a task kills its worker."""

    def __init__(
        self,
        module: str,
        child_settings: ChildSettings,
        size: int,
        group: asyncio.TaskGroup,
        *,
        linger: bool = True,
    ) -> None:
        self._start = partial(Child.start, module, child_settings)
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
                while isinstance(message := await child.channel.receive(Stage | Outcome), Stage):
                    on_stage(message.name)
            except EOFError:
                raise WorkerDied(await child.end()) from None
            except BaseException:
                await child.end()
                raise
            if self._lingers:
                self._idle[child] = self._group.create_task(self._linger(child))
            else:
                await child.end()
            return message.unwrap(result)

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
