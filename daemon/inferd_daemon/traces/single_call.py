"""The trace of one call that asked for it. It does not take the place of `trace start`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from inferd.types import CaptureOptions
from inferd_daemon.traces.recordings import Recording, Recordings


class SingleCalls:
    def __init__(self, recordings: Recordings, scratch: Path) -> None:
        self._recordings, self._scratch = recordings, scratch

    @asynccontextmanager
    async def recording(self) -> AsyncIterator[Recording]:
        """It sees only the request that carries its id."""
        recording = self._recordings.prepare(self._scratch)
        try:
            await self._recordings.start(recording, CaptureOptions(), private=True)
            yield recording
        finally:
            await self._recordings.flush(recording, stop=True)
            await recording.discard()

    async def finish(self, recording: Recording) -> bytes:
        await self._recordings.flush(recording, stop=True)
        await self._recordings.write(recording, path := recording.folder / "trace.json")
        return await asyncio.to_thread(path.read_bytes)
