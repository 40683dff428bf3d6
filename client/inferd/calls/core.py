"""The calls that a client offers."""

import io
import os
import weakref
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any

from inferd import errors, names, sources
from inferd.analysis.trace import Trace
from inferd.calls import arguments, inference
from inferd.calls.arguments import Duration, Size
from inferd.calls.connection import Connection, deadline_after
from inferd.calls.lanes import LanePool
from inferd.calls.uploads import OnProgress, upload_missing
from inferd.types import Capture, CaptureOptions, Model, ModelOptions, Progress, Status
from inferd.v1 import models_pb2, status_pb2, traces_pb2
from inferd.wire.messages import build, read

_CLIENTS: "weakref.WeakSet[Calls]" = weakref.WeakSet()


class Calls:
    """Every call takes `timeout`, in seconds, and within it waits for a daemon that restarts."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lanes = LanePool(connection)
        _CLIENTS.add(self)

    async def close(self) -> None:
        """Close the connection and its lanes."""
        self._lanes.close()
        await self._connection.close()

    async def status(self, *, timeout: float | None = None) -> Status:
        """The daemon at a glance."""
        method, request = self._connection.status.GetStatus, status_pb2.GetStatusRequest()
        return read((await self._call(method, request, timeout)).status, Status)

    async def infer(
        self,
        model: str,
        inputs: Mapping[str, object],
        *,
        outputs: Sequence[str] | None = None,
        version: int | None = None,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """Run a model, and return its outputs by name: all of them, or those in `outputs`.

        A tensor is a numpy array, a sequence a list, a map a dict and an absent optional None.
        Nested lists of numbers are converted to the type that the model takes, if they fit it.
        """
        deadline = None if timeout is None else deadline_after(timeout)
        request, payload = inference.prepare(model, inputs, outputs, version)
        connection, pool = self._connection, self._lanes
        if lane := pool.take_idle() or await pool.acquire(deadline):
            result = await inference.by_lane(connection, pool, lane, request, payload, deadline)
            if result is not None:
                return result
        return await inference.by_grpc(connection, request, payload, deadline)

    async def load(
        self,
        source: sources.ModelSource,
        name: str | None = None,
        *,
        options: ModelOptions | Mapping[str, Any] | None = None,
        pin: bool | None = None,
        keep_alive: Duration | None = None,
        progress: OnProgress | None = None,
        timeout: float | None = None,
    ) -> Model:
        """Serve a file, a folder, `hf://OWNER/REPO/FILE` or bytes, and return once it is warm.

        The name defaults to the file's. New content or options under a name in use become its next
        version. The timeout starts once the files are on this machine.
        """
        if name is not None:
            names.check_model_name(name)
        settings = {"options": arguments.model_options(options), "pinned": pin}
        keep_seconds, report = arguments.seconds(keep_alive), progress or (lambda _: None)
        connection = self._connection
        found = await connection.transport.offload(lambda: sources.resolve(source))
        deadline = deadline_after(timeout)
        await upload_missing(connection, found.files, report, deadline)
        request = build(
            models_pb2.LoadModelRequest,
            name=name or found.default_name,
            files=[local.file for local in found.files],
            source=found.description,
            keep_alive=keep_seconds,
            **settings,
        )

        async def follow(events: AsyncGenerator[models_pb2.LoadModelResponse]) -> Model:
            async for event in events:
                if event.HasField("model"):
                    return read(event.model, Model)
                report(read(event.progress, Progress))
            raise errors.Internal("the daemon ended the load without a model")

        return await connection.stream(
            connection.models.LoadModel, lambda: request, follow, deadline
        )

    async def model(self, name: str, *, timeout: float | None = None) -> Model:
        """Describe one model."""
        request = build(models_pb2.GetModelRequest, name=name)
        response = await self._call(self._connection.models.GetModel, request, timeout)
        return read(response.model, Model)

    async def models(self, *, timeout: float | None = None) -> list[Model]:
        """Describe every model, in order of name."""
        request = models_pb2.ListModelsRequest()
        response = await self._call(self._connection.models.ListModels, request, timeout)
        return [read(model, Model) for model in response.models]

    async def update(
        self,
        name: str,
        *,
        pin: bool | None = None,
        keep_alive: Duration | None = None,
        timeout: float | None = None,
    ) -> Model:
        """Change how long a model stays in memory. A keep-alive of 0 means the daemon's."""
        seconds = arguments.seconds(keep_alive)
        request = build(models_pb2.UpdateModelRequest, name=name, pinned=pin, keep_alive=seconds)
        response = await self._call(self._connection.models.UpdateModel, request, timeout)
        return read(response.model, Model)

    async def rollback(
        self, name: str, version: int | None = None, *, timeout: float | None = None
    ) -> Model:
        """Serve an earlier version: by default, the one that the current version replaced."""
        request = build(models_pb2.RollbackModelRequest, name=name, version=version)
        response = await self._call_once(self._connection.models.RollbackModel, request, timeout)
        return read(response.model, Model)

    async def unload(self, name: str, *, timeout: float | None = None) -> None:
        """Free a model's memory. The next call loads it again."""
        request = build(models_pb2.UnloadModelRequest, name=name)
        await self._call(self._connection.models.UnloadModel, request, timeout)

    async def remove(self, name: str, *, timeout: float | None = None) -> None:
        """Forget a model, and delete the files that no other model uses."""
        request = build(models_pb2.RemoveModelRequest, name=name)
        await self._call_once(self._connection.models.RemoveModel, request, timeout)

    async def start_trace(
        self,
        model: str | Sequence[str] | None = None,
        *,
        duration: Duration | None = None,
        runs: int | None = None,
        sample: int | None = None,
        slower_than: Duration | None = None,
        keep_inputs: bool = False,
        max_size: Size | None = None,
        timeout: float | None = None,
    ) -> Capture:
        """Start tracing one model, several, or by default all. One capture runs at a time.

        It ends after `duration` or `runs`, if given, and keeps the newest requests that fit in
        `max_size`. `sample=N` records one request in N. `slower_than` records every request that
        took so long, and times the operators of only one in `sample`, by default 100.
        """
        options = CaptureOptions(
            models=arguments.model_names(model),
            max_size=arguments.size(max_size),
            duration=arguments.seconds(duration),
            runs=runs,
            sample=sample,
            slower_than=arguments.seconds(slower_than),
            keep_inputs=keep_inputs,
        )
        request = build(traces_pb2.StartTraceRequest, options=options)
        response = await self._call_once(self._connection.traces.StartTrace, request, timeout)
        return read(response.capture, Capture)

    async def stop_trace(self, id: str | None = None, *, timeout: float | None = None) -> Capture:
        """End the running capture, or the one with that id, and return once it is stored."""
        request = build(traces_pb2.StopTraceRequest, id=id)
        response = await self._call_once(self._connection.traces.StopTrace, request, timeout)
        return read(response.capture, Capture)

    async def traces(self, *, timeout: float | None = None) -> list[Capture]:
        """The stored traces and the running capture, oldest first."""
        request = traces_pb2.ListTracesRequest()
        response = await self._call(self._connection.traces.ListTraces, request, timeout)
        return [read(capture, Capture) for capture in response.captures]

    async def pull_trace(
        self, id: str, path: str | os.PathLike[str] | None = None, *, timeout: float | None = None
    ) -> Trace:
        """Fetch a trace, and save it if a path is given."""

        async def join(parts: AsyncGenerator[traces_pb2.PullTraceResponse]) -> bytes:
            data = io.BytesIO()
            async for part in parts:
                data.write(part.chunk)
            return data.getvalue()

        connection, request = self._connection, build(traces_pb2.PullTraceRequest, id=id)
        method, deadline = connection.traces.PullTrace, deadline_after(timeout)
        trace = Trace(await connection.stream(method, lambda: request, join, deadline))
        if path is not None:
            await connection.transport.offload(lambda: trace.save(path))
        return trace

    async def remove_trace(self, id: str, *, timeout: float | None = None) -> None:
        """Delete a stored trace."""
        request = build(traces_pb2.RemoveTraceRequest, id=id)
        await self._call_once(self._connection.traces.RemoveTrace, request, timeout)

    async def _call(self, method: Any, request: Any, timeout: float | None) -> Any:
        return await self._connection.call(method, request, deadline_after(timeout))

    async def _call_once(self, method: Any, request: Any, timeout: float | None) -> Any:
        return await self._connection.call_once(method, request, deadline_after(timeout))


def _disown_after_fork() -> None:
    """A child that used its parent's lanes or channel would read answers meant for the parent."""
    for client in _CLIENTS:
        client._lanes.close_in_child()
        client._connection.abandon(
            "this client was opened before a fork; connect again in the child, "
            "and start children with multiprocessing's 'spawn' or 'forkserver' method"
        )


os.register_at_fork(after_in_child=_disown_after_fork)
