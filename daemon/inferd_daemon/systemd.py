"""Notifications to systemd, for a unit of Type=notify. Outside one, nothing is sent."""

import asyncio
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from inferd.types import Status

_USUAL_SECONDS = 5.0


class Notifier:
    def __init__(self) -> None:
        # Taken out of the environment, since the children must not speak for the daemon.
        path, watchdog = (os.environ.pop(name, "") for name in ("NOTIFY_SOCKET", "WATCHDOG_USEC"))
        self._path = "\0" + path[1:] if path.startswith("@") else path
        self._period = min(int(watchdog) / 4e6, _USUAL_SECONDS) if watchdog else _USUAL_SECONDS
        self._stopping = False
        self.remark = ""
        """Added to the status line."""

    def send(self, **fields: object) -> None:
        if self._path:
            text = "\n".join(f"{key}={' '.join(str(v).split())}" for key, v in fields.items())
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock, suppress(OSError):
                sock.sendto(text.encode(errors="replace"), socket.MSG_DONTWAIT, self._path)

    def ready(self, status: Status) -> None:
        self.send(READY=1, STATUS=self._status_text(status))

    def update(self, status: Status) -> None:
        self.send(STATUS=self._status_text(status))

    def reloading(self) -> None:
        self.send(RELOADING=1, MONOTONIC_USEC=time.monotonic_ns() // 1000, STATUS="Reloading")

    def stopping(self, seconds: float) -> None:
        self._stopping = True
        self.send(STOPPING=1, STATUS="Finishing calls", EXTEND_TIMEOUT_USEC=int(seconds * 1e6))

    async def run_watchdog(self, status: Callable[[], Status]) -> None:
        """Ping the watchdog until cancelled, so that systemd notices a stuck event loop."""
        while self._path:
            self.send(WATCHDOG=1, STATUS=self._status_text(status()))
            await asyncio.sleep(self._period)

    def _status_text(self, status: Status) -> str:
        down = [engine.device for engine in status.engines if not (engine.pid or engine.idle)]
        state = "Serving" if status.ready else "Loading models"
        state = f"Restarting the engine for {', '.join(down)}" if down else state
        state = f"Not ready: {status.problems[0]}" if status.problems else state
        state = "Finishing calls" if self._stopping else state
        waiting = status.jobs.queued + status.jobs.running
        line = (
            f"{state}; models: {status.models} ({status.warm_models} warm); jobs to do: {waiting}"
        )
        full = [f"the disk of {disk.name}_dir is full" for disk in status.disks if disk.warning]
        return "; ".join(filter(None, [line, *full, self.remark]))
