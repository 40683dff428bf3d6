"""GRPCInferenceService: the Open Inference Protocol, as Triton's and KServe's clients speak it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from inferd.errors import DeadlineExceeded, Error, InvalidArgument, NotFound
from inferd.types import Model
from inferd.version import __version__
from inferd_daemon.ipc import payloads
from inferd_daemon.ipc.channel import explain
from inferd_daemon.ipc.limits import MAX_ID
from inferd_daemon.repository.config import TritonConfig
from inferd_daemon.services import Services
from inferd_daemon.serving.grpc.streams import CallStreams
from inferd_daemon.serving.guard import (
    caller,
    check_offered,
    check_version,
    is_offered,
    sign,
)
from inferd_daemon.serving.kserve import descriptions, parameters, protocol_pb2_grpc
from inferd_daemon.serving.kserve import protocol_pb2 as pb
from inferd_daemon.serving.kserve.loading import Repository

T = TypeVar("T")
Copy: TypeAlias = Callable[[bytes | memoryview], Awaitable[T]]

_EXTENSIONS = ["classification", "model_configuration"]
_OF_ONE_DAEMON = ["model_repository", "statistics"]
_STREAM_WINDOW = 32
_STREAM_INFER = "/inference.GRPCInferenceService/ModelStreamInfer"


class GRPCInferenceService(protocol_pb2_grpc.GRPCInferenceServiceServicer):
    def __init__(self, services: Services, streams: CallStreams) -> None:
        self._services, self._streams = services, streams
        self._control = Repository(services.catalog, services.preloader, services.warmer)

    async def ServerLive(self, request: Any, context: Any) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    async def ServerReady(self, request: Any, context: Any) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=self._services.ready)

    async def ServerMetadata(self, request: Any, context: Any) -> pb.ServerMetadataResponse:
        extensions = _EXTENSIONS + ([] if caller.get().is_balanced else _OF_ONE_DAEMON)
        return pb.ServerMetadataResponse(name="inferd", version=__version__, extensions=extensions)

    async def ModelReady(self, request: Any, context: Any) -> pb.ModelReadyResponse:
        try:
            return pb.ModelReadyResponse(ready=not self._model(request).set_aside)
        except Error:
            return pb.ModelReadyResponse(ready=False)

    async def ModelMetadata(self, request: Any, context: Any) -> pb.ModelMetadataResponse:
        return descriptions.metadata(*self._described(request))

    async def ModelConfig(self, request: Any, context: Any) -> pb.ModelConfigResponse:
        return pb.ModelConfigResponse(config=descriptions.config(*self._described(request)))

    async def ModelStatistics(self, request: Any, context: Any) -> pb.ModelStatisticsResponse:
        number, catalog = parameters.version_number(request.version), self._services.catalog
        if request.name:
            check_offered(catalog, request.name)
            catalog.registration(request.name).version(number)
        return pb.ModelStatisticsResponse(
            model_stats=[
                descriptions.statistics(usage, catalog.get(usage.model))
                for usage in self._services.routes.usage()
                if request.name in ("", usage.model) and number in (0, usage.version)
                if usage.model in catalog and is_offered(catalog, usage.model)
            ]
        )

    async def ModelInfer(
        self, message: pb.ModelInferRequest, context: Any
    ) -> pb.ModelInferResponse:
        response, contents = await self.infer(message, message.raw_input_contents, _as_bytes)
        response.raw_output_contents.extend(contents)
        return response

    async def infer(
        self, message: pb.ModelInferRequest, raw: Sequence[Any], copy: Copy[T]
    ) -> tuple[pb.ModelInferResponse, list[T]]:
        """The tensors' bytes stay outside the messages. `copy` takes an output's from the lane."""
        name, version = message.model_name, parameters.version_number(message.model_version)
        self._check(name, version)
        try:
            async with asyncio.timeout(
                parameters.number(message.parameters, "timeout") / 1e6 or None
            ):
                while True:  # A swap during the call may bring another config. It then runs again.
                    config = self._services.catalog.registration(name).version(version).triton
                    try:
                        response, contents = await self._infer(message, raw, copy, config)
                    except InvalidArgument:
                        if self._still_has(config, name, version):
                            raise
                    else:
                        if self._still_has(config, name, int(response.model_version)):
                            return response, contents
        except TimeoutError:
            raise DeadlineExceeded("the call's timeout passed") from None

    async def ModelStreamInfer(
        self, messages: AsyncIterator[pb.ModelInferRequest], context: Any
    ) -> None:
        """Calls run side by side, and are answered in order. One that fails ends only itself."""
        room = asyncio.Semaphore(_STREAM_WINDOW - 1)

        async def answer(message: pb.ModelInferRequest, before: asyncio.Task[None] | None) -> None:
            try:
                with self._streams.activity.working():
                    response = await self._answer_in_stream(message, context)
                    if before:
                        await before
                    await context.write(response)
            finally:
                room.release()
                if before:
                    before.cancel()

        last = None
        try:
            async for message in self._streams.messages(aiter(messages), _STREAM_INFER):
                last = asyncio.create_task(answer(message, last))
                await room.acquire()
        except Error:
            if last:  # Those that were taken up are still answered.
                await last
            raise
        else:
            if last:
                await last
        finally:
            if last:  # Each cancels the one before it in turn.
                last.cancel()

    async def RepositoryIndex(self, request: Any, context: Any) -> pb.RepositoryIndexResponse:
        return pb.RepositoryIndexResponse(
            models=[
                {
                    "name": name,
                    "version": str(version or ""),
                    "state": "UNAVAILABLE" if problem else "READY",
                    "reason": problem,
                }
                for name, version, problem in self._control.index(self._repository)
                if not (problem and request.ready) and is_offered(self._services.catalog, name)
            ]
        )

    async def RepositoryModelLoad(self, request: Any, context: Any) -> Any:
        if request.parameters:
            raise InvalidArgument(
                "a load takes no config or files in this protocol; use `infer-ctl model load`"
            )
        await self._control.load(name := _model_name(request), self._repository)
        return pb.RepositoryModelLoadResponse(model_name=name, isLoaded=True)

    async def RepositoryModelUnload(self, request: Any, context: Any) -> Any:
        await self._control.unload(name := _model_name(request))
        return pb.RepositoryModelUnloadResponse(model_name=name, isUnloaded=True)

    @property
    def _repository(self) -> Path | None:
        return self._services.settings.model_repository

    def _model(self, request: Any) -> Model:
        self._check(request.name, version := parameters.version_number(request.version))
        return self._services.catalog.get(request.name, version)

    def _described(self, request: Any) -> tuple[Model, TritonConfig]:
        model = self._model(request)
        return model, self._services.catalog.registration(model.name).version(model.version).triton

    def _still_has(self, config: TritonConfig, name: str, version: int) -> bool:
        try:
            return self._services.catalog.registration(name).version(version).triton == config
        except NotFound:  # It has been removed since, which leaves the call's outcome as it is.
            return True

    async def _infer(
        self, message: pb.ModelInferRequest, raw: Sequence[Any], copy: Copy[T], config: TritonConfig
    ) -> tuple[pb.ModelInferResponse, list[T]]:
        from inferd_daemon.serving.kserve import tensors  # Most daemons never need numpy.

        request, payload = tensors.to_request(message, raw, config)
        request.request_id = message.id[:MAX_ID]
        sign(request)
        has_rows = False
        if parameters.class_counts(message):  # Only a classification needs to know.
            model = self._services.catalog.get(request.model, request.version)
            has_rows = descriptions.max_batch_size(model, config) > 0
        run = self._services.inference.run(request, payloads.paced(payload.chunks()), profile=False)
        async with run as (reply, outputs):
            response, contents = tensors.to_response(message, reply, outputs, config, has_rows)
            return response, [await copy(each) for each in contents]

    def _check(self, name: str, version: int) -> None:
        check_offered(self._services.catalog, name)
        self._control.check_loaded(name)
        if version and not self._services.preloader.numbers_versions(name):
            check_version(version)

    async def _answer_in_stream(
        self, message: pb.ModelInferRequest, context: Any
    ) -> pb.ModelStreamInferResponse:
        try:
            response = pb.ModelStreamInferResponse(
                infer_response=await self.ModelInfer(message, context)
            )
        except Exception as exception:
            response = pb.ModelStreamInferResponse(
                error_message=str(explain(exception)), infer_response={"id": message.id}
            )
        response.infer_response.parameters["triton_final_response"].bool_param = True
        return response


def _model_name(request: pb.RepositoryModelLoadRequest | pb.RepositoryModelUnloadRequest) -> str:
    """KServe's client puts it in the field where Triton's would name a repository."""
    return request.model_name or request.repository_name


async def _as_bytes(content: bytes | memoryview) -> bytes:
    return bytes(content)
