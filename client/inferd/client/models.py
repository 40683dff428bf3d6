"""The calls that load and manage models."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from inferd import errors, names, sources
from inferd.client import arguments
from inferd.client.arguments import Duration
from inferd.client.base import Base, OnProgress, follow, ignore, upload_missing
from inferd.forks import no_fork
from inferd.sources import LocalFile
from inferd.transport.waiting import Deadline, deadline_after
from inferd.types import Model, ModelOptions, Pooling, TextModel
from inferd.v1 import models_pb2
from inferd.wire.messages import build, read


class ModelCalls(Base):
    async def load(
        self,
        source: sources.ModelSource,
        name: str | None = None,
        *,
        device: str | None = None,
        options: ModelOptions | Mapping[str, Any] | None = None,
        pooling: Pooling | None = None,
        pin: bool | None = None,
        keep_alive: Duration | None = None,
        if_absent: bool = False,
        temporary: bool = False,
        progress: OnProgress | None = None,
        timeout: float | None = None,
    ) -> Model:
        """Serve a file, a folder, `hf://OWNER/REPO[/FILE]` or bytes, and return once it is warm.

        A folder or a whole repository brings its tokenizer, for `embed` and `rerank`. Give
        `pooling` if its files do not say how to pool.

        The name defaults to the file's. New content or options under a name in use become its next
        version. `device` is short for that option. The timeout starts once the files are here.

        With `if_absent`, it returns the model that has this name as it is, or else loads it. An
        application should load so, or its start would undo an operator's swap or rollback.

        A `temporary` model is not stored, and is removed once every client that loaded it so has
        closed or died. It replaces no other model.
        """
        if name is not None:
            names.check_model_name(name)
        settings = {"options": arguments.model_options(options, device), "pinned": pin}
        keep_seconds, report = arguments.seconds(keep_alive), progress or ignore
        if if_absent:
            name = name or sources.default_name(source)
            with suppress(errors.NotFound):  # This only saves the files' trip: the daemon decides.
                if not (present := await self.model(name, timeout=timeout)).temporary:
                    return present

        def find() -> tuple[sources.Source, TextModel | None, list[LocalFile]]:
            with no_fork:
                from inferd.sources.text import describe

            return (found := sources.resolve(source)), *describe(found, pooling)

        found, text, more = await self._channel.waiter.offload(find)
        files, deadline = [*found.files, *more], deadline_after(timeout)
        await upload_missing(self._channel, files, report, deadline)
        request = build(
            models_pb2.LoadModelRequest,
            name=name or found.default_name,
            files=[local.file for local in found.files],
            source=found.description,
            keep_alive=keep_seconds,
            if_absent=if_absent,
            text=text,
            **settings,
        )
        return await self._load(request, files, report, deadline, temporary=temporary)

    async def model(
        self, name: str, *, version: int | None = None, timeout: float | None = None
    ) -> Model:
        """Describe one model, by its current version or by another."""
        request = build(models_pb2.GetModelRequest, name=name, version=version)
        response = await self._call(request, timeout)
        return read(response.model, Model)

    async def models(self, *, timeout: float | None = None) -> list[Model]:
        """Describe every model, in order of name."""
        request = models_pb2.ListModelsRequest()
        response = await self._call(request, timeout)
        return [read(model, Model) for model in response.models]

    async def update(
        self,
        name: str,
        *,
        pin: bool | None = None,
        keep_alive: Duration | None = None,
        reinstate: bool = False,
        trim_padding: str | None = None,
        programs: str | Sequence[str] = (),
        timeout: float | None = None,
    ) -> Model:
        """Change how long a model stays in memory. A keep-alive of 0 means the daemon's.

        `reinstate` serves it again after it was set aside for killing its engine.
        `trim_padding` makes a version with that option, or if empty without it. For a shared model,
        that version is only for the `programs`.
        """
        seconds = arguments.seconds(keep_alive)
        request = build(
            models_pb2.UpdateModelRequest,
            name=name,
            pinned=pin,
            keep_alive=seconds,
            reinstate=reinstate,
            trim_padding=trim_padding,
            programs=arguments.names(programs, "programs"),
        )
        response = await self._call(request, timeout)
        return read(response.model, Model)

    async def rollback(
        self, name: str, version: int | None = None, *, timeout: float | None = None
    ) -> Model:
        """Serve an earlier version: by default, the one that the current version replaced."""
        request = build(models_pb2.RollbackModelRequest, name=name, version=version)
        response = await self._call_once(request, timeout)
        return read(response.model, Model)

    async def unload(self, name: str, *, timeout: float | None = None) -> None:
        """Free a model's memory. The next call loads it again."""
        request = build(models_pb2.UnloadModelRequest, name=name)
        await self._call(request, timeout)

    async def remove(self, name: str, *, timeout: float | None = None) -> None:
        """Forget a model, and delete the files that no other model uses."""
        request = build(models_pb2.RemoveModelRequest, name=name)
        await self._call_once(request, timeout)
        self._channel.drop((Model, name))

    async def _load(
        self,
        request: models_pb2.LoadModelRequest,
        uploaded: list[LocalFile],
        progress: OnProgress,
        deadline: Deadline,
        *,
        temporary: bool,
    ) -> Model:
        channel, receive = self._channel, partial(follow, Model, progress)

        async def attempt() -> Model:
            if temporary:
                lease = models_pb2.LeaseModelRequest(load=request)
                return await channel.lease(lease, receive, lambda m: (Model, m.name), deadline)
            return await channel.stream(lambda: [request], receive, deadline)

        try:
            return await attempt()
        except errors.NotFound:  # Removing another model took a file that the daemon had just now.
            await upload_missing(channel, uploaded, progress, deadline)
            return await attempt()
