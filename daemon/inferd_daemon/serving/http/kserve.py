"""KServe v2 REST, with Triton's binary tensors, translated to the messages of its gRPC form."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from inferd.errors import Error, InvalidArgument
from inferd_daemon.ipc import payloads
from inferd_daemon.serving.guard import KSERVE
from inferd_daemon.serving.http import json_tensors
from inferd_daemon.serving.http.front import (
    BINARY,
    Answer,
    Call,
    Endpoint,
    as_json,
    decode,
    offloaded,
)
from inferd_daemon.serving.kserve import protocol_pb2 as pb
from inferd_daemon.serving.kserve.service import GRPCInferenceService

_LONGEST_SHAPE = 4096
_HEADER_SIZE = "inference-header-content-length"
_PARAMETERS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}

Parameters = dict[str, bool | int | float | str | None]


class _Input(Struct):
    name: str
    datatype: str
    raw_shape: Raw = field(name="shape")
    parameters: Parameters | None = None
    data: Raw = Raw()

    @property
    def shape(self) -> list[int]:
        if len(self.raw_shape) > _LONGEST_SHAPE:
            raise InvalidArgument("its shape has too many dimensions")
        return decode(bytes(self.raw_shape), list[int])


class _Output(Struct):
    name: str
    parameters: Parameters | None = None


class _Inference(Struct):
    inputs: list[_Input]
    id: str | None = None
    parameters: Parameters | None = None
    outputs: list[_Output] | None = None


class _Options(Struct):
    """Of an index, a load or an unload."""

    ready: bool = False
    parameters: dict[str, Any] = {}


class KServeRoutes:
    def __init__(self, service: GRPCInferenceService, is_ready: Callable[[], bool]) -> None:
        self._service, self._is_ready = service, is_ready
        of_models = [
            ("POST", "/infer", "ModelInfer", self._infer),
            ("GET", "/ready", "ModelReady", self._model_ready),
            ("GET", "/config", "ModelConfig", self._config),
            ("GET", "/stats", "ModelStatistics", self._statistics),
            ("GET", "", "ModelMetadata", self._metadata),
        ]
        table = [
            ("GET", "/v2/models/stats", "ModelStatistics", self._statistics),
            *(
                (method, f"/v2/models/{{name}}{version}{path}", rpc, handle)
                for version in ("", "/versions/{version}")
                for method, path, rpc, handle in of_models
            ),
            ("GET", "/v2", "ServerMetadata", self._server),
            ("GET", "/v2/health/live", "", self._live),
            ("GET", "/v2/health/ready", "", self._ready),
            ("POST", "/v2/repository/index", "RepositoryIndex", self._index),
            ("POST", "/v2/repository/models/{name}/load", "RepositoryModelLoad", self._load),
            ("POST", "/v2/repository/models/{name}/unload", "RepositoryModelUnload", self._unload),
        ]
        self.routes = [
            Endpoint(method, path, KSERVE + rpc if rpc else None, handle, _error, takes_binary=True)
            for method, path, rpc, handle in table
        ]

    async def _live(self, call: Call) -> Answer:
        return as_json({"live": True})

    async def _ready(self, call: Call) -> Answer:
        """Anybody may ask, so it does not give the reason, which may name a model."""
        is_ready = self._is_ready()
        return as_json({"ready": is_ready}, 200 if is_ready else 503)

    async def _server(self, call: Call) -> Answer:
        response = await self._service.ServerMetadata(None, None)
        response.extensions.append("binary_tensor_data")
        return as_json(_plain(response))

    async def _model_ready(self, call: Call) -> Answer:
        response = await self._service.ModelReady(pb.ModelReadyRequest(**call.path), None)
        answer = {"name": call.path["name"], "ready": response.ready}
        return as_json(answer, 200 if response.ready else 400)

    async def _metadata(self, call: Call) -> Answer:
        request = pb.ModelMetadataRequest(**call.path)
        return as_json(_plain(await self._service.ModelMetadata(request, None)))

    async def _config(self, call: Call) -> Answer:
        request = pb.ModelConfigRequest(**call.path)
        return as_json(_plain((await self._service.ModelConfig(request, None)).config))

    async def _statistics(self, call: Call) -> Answer:
        request = pb.ModelStatisticsRequest(**call.path)
        return as_json(_plain(await self._service.ModelStatistics(request, None)))

    async def _index(self, call: Call) -> Answer:
        request = pb.RepositoryIndexRequest(ready=decode(call.body or b"{}", _Options).ready)
        return as_json(_plain(await self._service.RepositoryIndex(request, None))["models"])

    async def _load(self, call: Call) -> Answer:
        names = decode(call.body or b"{}", _Options).parameters
        given = {name: pb.ModelRepositoryParameter() for name in names}
        request = pb.RepositoryModelLoadRequest(model_name=call.path["name"], parameters=given)
        await self._service.RepositoryModelLoad(request, None)
        return as_json({"name": call.path["name"], "load": True})

    async def _unload(self, call: Call) -> Answer:
        request = pb.RepositoryModelUnloadRequest(model_name=call.path["name"])
        await self._service.RepositoryModelUnload(request, None)
        return as_json({"name": call.path["name"], "unload": True})

    async def _infer(self, call: Call) -> Answer:
        given = call.headers.get(_HEADER_SIZE, "0")
        if not (given.isascii() and given.isdecimal() and len(given) < 12) or int(given) > len(
            call.body
        ):
            raise InvalidArgument(f"{_HEADER_SIZE} is not a length within the body: {given!r:.40}")
        size, body = int(given) or len(call.body), memoryview(call.body)
        asked, contents = await offloaded(size, partial(_read, body[:size], body[size:]))
        response, outputs = await self._service.infer(_message(asked, call), contents, _copy)
        is_binary = _are_binary(asked, [each.name for each in response.outputs])
        size = sum(
            sum(map(len, own)) for own, raw in zip(outputs, is_binary, strict=True) if not raw
        )
        # A number takes about five times as much as text.
        return await offloaded(5 * size, partial(_answer, response, outputs, is_binary))


def _error(error: Error) -> object:
    return {"error": str(error)}


def _read(header: memoryview, binary: memoryview) -> tuple[_Inference, list[Any]]:
    """The request, and the raw bytes of each input."""
    asked, contents = decode(header, _Inference, b":"), list[Any]()
    for each in asked.inputs:
        size = (each.parameters or {}).get("binary_data_size")
        try:
            if "shared_memory_region" in (each.parameters or {}):
                contents.append(b"")  # The service says that this is not served.
            elif size is None:
                contents.append(json_tensors.read(each.data, each.datatype, each.shape))
            elif len(each.data):
                raise InvalidArgument("give either data or binary_data_size, not both")
            elif type(size) is not int or not 0 <= size <= len(binary):
                raise InvalidArgument(
                    f"binary_data_size must be from 0 to the {len(binary):,} bytes that are left"
                )
            else:
                contents.append(binary[:size])
                binary = binary[size:]
        except InvalidArgument as error:
            raise InvalidArgument(f"input {each.name!r}: {error}") from None
    if len(binary):
        raise InvalidArgument(f"the body has {len(binary):,} bytes that no input claims")
    return asked, contents


def _message(asked: _Inference, call: Call) -> pb.ModelInferRequest:
    name, version = call.path["name"], call.path.get("version", "")
    try:
        message = pb.ModelInferRequest(model_name=name, model_version=version, id=asked.id)
        _fill(message, asked.parameters)
        for each in asked.inputs:
            added = message.inputs.add(name=each.name, datatype=each.datatype, shape=each.shape)
            _fill(added, each.parameters)
        for wanted in asked.outputs or ():
            _fill(message.outputs.add(name=wanted.name), wanted.parameters)
    except ValueError as error:
        raise InvalidArgument(f"a number in the request is out of range: {error}") from None
    return message


def _fill(message: Any, parameters: Parameters | None) -> None:
    for name, value in (parameters or {}).items():
        if value is not None:
            setattr(message.parameters[name], _PARAMETERS[type(value)], value)


async def _copy(content: bytes | memoryview) -> list[bytes]:
    return [chunk async for chunk in payloads.chunks_of(content)]


def _are_binary(asked: _Inference, names: list[str]) -> list[bool]:
    usual = (asked.parameters or {}).get("binary_data_output", False)
    own = {e.name: (e.parameters or {}).get("binary_data", usual) for e in asked.outputs or ()}
    return [bool(own.get(name, usual)) for name in names]


def _answer(response: Any, outputs: list[list[bytes]], is_binary: list[bool]) -> Answer:
    head = {"model_name": response.model_name, "model_version": response.model_version}
    head |= {"id": response.id} if response.id else {}
    parts, binary = [msgspec.json.encode(head)[:-1], b',"outputs":['], list[bytes]()
    for number, (each, chunks) in enumerate(zip(response.outputs, outputs, strict=True)):
        fields = {"name": each.name, "datatype": each.datatype, "shape": list(each.shape)}
        parts += [b"," * bool(number), msgspec.json.encode(fields)[:-1]]
        if is_binary[number]:
            parts.append(b',"parameters":{"binary_data_size":%d}}' % sum(map(len, chunks)))
            binary += chunks
        else:
            parts += [b',"data":[', *json_tensors.write(chunks, each.datatype, each.shape), b"]}"]
    parts.append(b"]}")
    if not any(is_binary):
        return Answer(parts)
    headers = {"content-type": BINARY, _HEADER_SIZE: str(sum(map(len, parts)))}
    return Answer([*parts, *binary], 200, headers)


def _plain(message: Any) -> dict[str, Any]:
    """As Triton writes a message. Protobuf's own JSON would put 64-bit numbers in quotes."""

    def value(each: Any, item: Any) -> Any:
        if each.enum_type:
            return each.enum_type.values_by_number[item].name
        return _plain(item) if each.message_type else item

    found: dict[str, Any] = {}
    for each in message.DESCRIPTOR.fields:
        items, kind = getattr(message, each.name), each.message_type
        if kind and kind.GetOptions().map_entry:
            found[each.name] = {
                key: value(kind.fields_by_name["value"], items[key]) for key in items
            }
        elif each.is_repeated:
            found[each.name] = [value(each, item) for item in items]
        elif not each.has_presence or message.HasField(each.name):
            found[each.name] = value(each, items)
    return found
