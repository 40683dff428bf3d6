"""What every group of calls builds on."""

from typing import Any

from inferd import sources
from inferd.calls.connection import Connection, deadline_after
from inferd.calls.progress import OnProgress
from inferd.calls.uploads import upload_missing


class Base:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def _call(self, method: Any, request: Any, timeout: float | None) -> Any:
        return await self._connection.call(method, request, deadline_after(timeout))

    async def _call_once(self, method: Any, request: Any, timeout: float | None) -> Any:
        return await self._connection.call_once(method, request, deadline_after(timeout))

    async def _send(
        self, source: sources.ModelSource, progress: OnProgress, timeout: float | None
    ) -> tuple[sources.Source, float | None]:
        """See that the daemon has a model's files. The deadline runs from when they are found."""
        found = await self._connection.transport.offload(lambda: sources.resolve(source))
        deadline = deadline_after(timeout)
        await upload_missing(self._connection, found.files, progress, deadline)
        return found, deadline
