"""The call that looks at the tensors inside a model."""

import mmap
import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from functools import partial
from typing import IO, Any

from msgspec.structs import replace

from inferd import errors, names, sources
from inferd.analysis.intermediates import Intermediates, Selection, Survey
from inferd.client import arguments
from inferd.client.arguments import Size, build_request
from inferd.client.base import OnProgress, follow, ignore
from inferd.client.models import ModelCalls
from inferd.forks import late_import
from inferd.transport.grpc_connections import with_chunks
from inferd.transport.waiting import Deadline, deadline_after
from inferd.types import File, Model, ModelOptions, Progress
from inferd.units import parse_size
from inferd.v1 import intermediates_pb2 as pb
from inferd.wire import codec, dtypes, protos
from inferd.wire.frames import Span, Tensor
from inferd.wire.messages import build

DEFAULT_LIMIT = "256MB"


class IntermediateCalls(ModelCalls):
    async def intermediates(
        self,
        model: sources.ModelSource,
        inputs: Mapping[str, object],
        *,
        tensors: str | Sequence[str] = (),
        limit: Size = DEFAULT_LIMIT,
        version: int | None = None,
        options: ModelOptions | Mapping[str, Any] | None = None,
        progress: OnProgress | None = None,
        timeout: float | None = None,
    ) -> Intermediates:
        """Run a served model or a source once, outside the engine, and return its inner tensors.

        `tensors` are shell patterns over the names of tensors and nodes; by default all are saved
        that fit `limit`. Every tensor is checked for NaN and Inf, saved or not.
        """
        selection = Selection(parse_size(limit), patterns(tensors))
        report, served = progress or ignore, await self._served(model, timeout)
        if served:
            name, files, deadline = served.name, [], deadline_after(timeout)
        elif version is not None:
            raise errors.InvalidArgument("only a served model has versions, and this is a source")
        else:
            source, deadline = await self._upload_model(model, report, timeout)
            name, files = source.default_name, [local.file for local in source.files]
        chosen = None if options is None else over(served, options)
        found = await self._inspect(
            name, version, inputs, selection, report, deadline, files=files, options=chosen
        )
        owned = await self._channel.waiter.offload(
            lambda: {name: array.copy() for name, array in found.values.items()}
        )
        return replace(found, values=owned)

    async def _served(self, model: sources.ModelSource, timeout: float | None) -> Model | None:
        """The model that the daemon serves by this name, or None if `model` is a source."""
        if not isinstance(model, str) or names.model_name_from(model) != model.rstrip("._-"):
            return None
        try:
            return await self.model(model, timeout=timeout)
        except errors.NotFound as error:
            if os.path.exists(model):  # noqa: PTH110 - false, not an error, where it may not be read
                return None
            raise errors.NotFound(f"there is no file {model!r}, and {error}") from None

    async def _inspect(
        self,
        name: str,
        version: int | None,
        inputs: Mapping[str, object],
        selection: Selection,
        progress: OnProgress,
        deadline: Deadline,
        *,
        files: Sequence[File] = (),
        options: ModelOptions | None = None,
    ) -> Intermediates:
        """The arrays are mapped from a nameless file, so they need not fit in memory."""
        request, payload = build_request(name, inputs, None, version)
        head = build(pb.IntermediatesHead, files=files, options=options, selection=selection)
        protos.fill_request(head.call, request)
        parts = partial(with_chunks, pb.GetIntermediatesRequest(head=head), payload)
        try:
            return await self._channel.stream(parts, partial(_receive, progress), deadline)
        except OSError as error:
            folder = late_import("tempfile").gettempdir()
            raise errors.ResourceExhausted(
                f"cannot keep the inner tensors in {folder}: {error.strerror}; "
                "lower the limit, or set TMPDIR"
            ) from None


def patterns(tensors: str | Sequence[str]) -> tuple[str, ...]:
    return (tensors,) if isinstance(tensors, str) else tuple(tensors)


def over(served: Model | None, options: ModelOptions | Mapping[str, Any] | None) -> ModelOptions:
    """A mapping changes some of a served model's options, and `ModelOptions` replace them all."""
    given = arguments.model_options(options)
    if served is None or isinstance(options, ModelOptions):
        return given
    return replace(served.options, **{name: getattr(given, name) for name in options or ()})


async def _receive(
    progress: OnProgress, events: AsyncGenerator[pb.GetIntermediatesResponse]
) -> Intermediates:
    survey = await follow(Survey, progress, events)
    saved = [tensor for tensor in survey.tensors if tensor.fate == "saved"]
    total = max((tensor.offset + tensor.size for tensor in saved), default=0)
    with late_import("tempfile").TemporaryFile() as file:
        async for event in events:
            file.write(event.chunk)
            progress(Progress("receiving", file.tell(), total))
        payload = _mapped(file)
    values = {
        each.name: codec.view(
            Tensor(dtypes.CODES[each.type], each.shape, Span(each.offset, each.size)), payload
        )
        for each in saved
    }
    return Intermediates(survey.tensors, survey.non_finite, survey.non_finite_inputs, values)


def _mapped(file: IO[bytes]) -> memoryview:
    file.flush()
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.tell() else b"")
