"""The `profile_dir` setting: a capture for each model from its load, written out as a file."""

import asyncio
from collections.abc import AsyncIterator, Container
from contextlib import asynccontextmanager
from pathlib import Path

from inferd.errors import Error
from inferd.types import CaptureOptions
from inferd_daemon.logs import log
from inferd_daemon.traces.recordings import Recording, Recordings


class ProfileDir:
    """Does nothing if no folder is set. Its failures are logged, and fail nothing else."""

    def __init__(self, folder: Path | None, recordings: Recordings, scratch: Path) -> None:
        self._folder, self._recordings, self._scratch = folder, recordings, scratch
        self._by_model: dict[str, Recording] = {}
        self._saving: set[asyncio.Task[None]] = set()
        self._loading: list[str] = []

    @asynccontextmanager
    async def loading(self, model: str, served: Container[str]) -> AsyncIterator[None]:
        """Wrap a load. A failed first load is never unloaded, so its capture ends here."""
        self._loading.append(model)
        try:
            yield
        finally:
            self._loading.remove(model)
            if model not in served and model not in self._loading:
                await self.save(model, go_on=False)

    async def follow(self, model: str) -> None:
        if self._folder is None or model in self._by_model:
            return
        recording = self._by_model[model] = self._recordings.prepare(self._scratch)
        try:
            await self._recordings.start(recording, CaptureOptions((model,)), profile_loads=True)
        except (Error, OSError) as error:
            self._by_model.pop(model, None)
            log.error("cannot start a profile", model=model, reason=str(error))
        except asyncio.CancelledError:
            self._by_model.pop(model, None)  # So that the next load starts one.
            raise

    async def save(self, model: str, *, go_on: bool) -> None:
        """Write the model's file, and start on the next unless the model is gone."""
        if self._folder and (recording := self._by_model.pop(model, None)):
            path = self._folder / f"{model}-{recording.id}.json"
            self._saving.add(task := asyncio.create_task(self._save(model, recording, path, go_on)))
            task.add_done_callback(self._saving.discard)
            await asyncio.shield(task)  # The file is written even if the caller gives up.

    async def close(self) -> None:
        await asyncio.gather(*self._saving)
        await asyncio.gather(*(self.save(model, go_on=False) for model in list(self._by_model)))

    async def _save(self, model: str, recording: Recording, path: Path, go_on: bool) -> None:
        await self._recordings.flush(recording, stop=True)
        if go_on:
            await self.follow(model)
        try:
            if not recording.is_empty():
                path.parent.mkdir(parents=True, exist_ok=True)
                written = await self._recordings.write(recording, path)
                log.info("profile written", model=model, path=str(path), runs=written.tally.runs)
        except (Error, OSError) as error:
            log.error("cannot write a profile", model=model, path=str(path), reason=str(error))
        await recording.discard()
