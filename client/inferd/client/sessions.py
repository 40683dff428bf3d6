"""Sessions: calls whose tensors stay in the engine, and the handles of those tensors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from inferd.client.arguments import build_request, names
from inferd.client.base import Base
from inferd.errors import InvalidArgument
from inferd.transport.sessions import SessionConnection
from inferd.transport.waiting import deadline_after
from inferd.types import Priority, SessionInfo, format_shape
from inferd.v1 import sessions_pb2
from inferd.wire import dtypes
from inferd.wire.codec import Payload, encode
from inferd.wire.frames import Request, Step, Tensor, TensorRef
from inferd.wire.messages import read


class Handle:
    """Serves as an input in the session that made it. Dropping it releases the tensor."""

    def __init__(self, held: TensorRef, session_id: str, drop: Callable[[int], None]) -> None:
        self._held, self._session_id = held, session_id
        self._drop: Callable[[int], None] | None = drop

    @property
    def shape(self) -> tuple[int, ...]:
        return self._held.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtypes.to_numpy(self._held.dtype)

    def __repr__(self) -> str:
        tensor = dtypes.NAMES[self._held.dtype] + format_shape(self.shape)
        return f"<inferd.Handle {tensor}{'' if self._drop else ', released'}>"

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a handle serves only in its session, where `read` gives its array")

    def __reduce__(self) -> NoReturn:
        raise TypeError("a handle cannot be copied or pickled")

    def __del__(self) -> None:
        if drop := self._disarm():
            drop(self._held.id)

    def _disarm(self) -> Callable[[int], None] | None:
        drop, self._drop = self._drop, None
        return drop

    def _within(self, session_id: str) -> TensorRef:
        if self._session_id != session_id:
            raise InvalidArgument(f"{self!r} belongs to another session")
        if not self._drop:
            raise InvalidArgument(f"{self!r} can no longer be used")
        return TensorRef(self._held.id)


class Session:
    """Made by `Client.session`. It takes one call at a time, and others wait their turn."""

    def __init__(self, steps: SessionConnection) -> None:
        self._steps = steps
        self.id = steps.id
        """What traces and `infer-ctl top` call it."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def infer(
        self,
        model: str,
        inputs: Mapping[str, object],
        *,
        keep: Sequence[str] = (),
        outputs: Sequence[str] | None = None,
        version: int | None = None,
        priority: Priority = "normal",
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """As `Client.infer`. Inputs may be handles, and the outputs in `keep` come back as such.

        In `keep`, a `*` stands for any text. An output that the session carries comes back only
        if `keep` or `outputs` names it.
        """
        deadline = deadline_after(timeout)
        inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs  # To keep its handles.
        request, payload = build_request(
            _named(model), self._held(inputs), outputs, version, priority
        )
        step = Step("infer", request, names(keep, "keep"))
        return self._handles((await self._steps.take(step, payload, deadline))[0])

    async def pin(
        self, model: str, *, version: int | None = None, timeout: float | None = None
    ) -> int:
        """Pin a model's version now, and not when it is first run. Returns its number."""
        request, payload = build_request(_named(model), {}, None, version)
        return (await self._steps.take(Step("pin", request), payload, deadline_after(timeout)))[1]

    async def upload(self, tensor: object, *, timeout: float | None = None) -> Handle:
        """Send a tensor once, for any number of calls."""
        if isinstance(value := encode(tensor, payload := Payload()), Tensor) and value.untyped:
            raise InvalidArgument("upload a numpy array: no model says what type a list should be")
        step = Step("upload", Request("", {"": value}, payload.size))
        outputs, _ = await self._steps.take(step, payload, deadline_after(timeout))
        return Handle(outputs[""], self.id, self._steps.drop)

    async def read(self, handle: Handle, *, timeout: float | None = None) -> NDArray[Any]:
        """A copy of the tensor behind a handle."""
        step = Step("read", Request("", {"": _checked(handle)._within(self.id)}))
        outputs, _ = await self._steps.take(step, Payload(), deadline_after(timeout))
        return outputs[""]  # type: ignore[no-any-return]

    async def release(self, *handles: Handle, timeout: float | None = None) -> None:
        """Free tensors now. Dropping the last reference to a handle does so within a moment."""
        for handle in handles:
            if _checked(handle)._drop:
                handle._within(self.id)
        ids = [handle._held.id for handle in handles if handle._disarm()]
        await self._steps.tell("release", deadline_after(timeout), ids)

    async def close(self) -> None:
        """Free all that it keeps, and let go of its versions."""
        await self._steps.close()

    def _held(self, inputs: Mapping[str, object]) -> Mapping[str, object]:
        if not isinstance(inputs, Mapping):
            return inputs  # Which `prepare` refuses.
        return {n: v._within(self.id) if type(v) is Handle else v for n, v in inputs.items()}

    def _handles(self, outputs: dict[str, Any]) -> dict[str, Any]:
        for name, value in outputs.items():
            if type(value) is TensorRef:
                outputs[name] = Handle(value, self.id, self._steps.drop)
        return outputs


class SessionCalls(Base):
    def session(self, carry: Mapping[str, str] | None = None) -> Session:
        """State in the engine that lasts from call to call. Its first call opens it.

        `carry` says which outputs feed which inputs from then on, as `{"present.*": "past.*"}`.
        """
        if not isinstance(carry := carry or {}, Mapping):
            raise InvalidArgument(f"carry is a dict from output to input, not {carry!r:.40}")
        rules = zip(names(carry, "carry"), names(carry.values(), "carry"), strict=True)
        return Session(SessionConnection(self._channel, dict(rules)))

    async def sessions(self, *, timeout: float | None = None) -> list[SessionInfo]:
        """The open sessions of every caller."""
        request = sessions_pb2.ListSessionsRequest()
        found: Iterable[Any] = (await self._call(request, timeout)).sessions
        return [read(each, SessionInfo) for each in found]


def _named(model: str) -> str:
    if isinstance(model, str) and not model:
        raise InvalidArgument("give the model's name")
    return model


def _checked(handle: object) -> Handle:
    if not isinstance(handle, Handle):
        raise InvalidArgument(f"give a handle, not {type(handle).__name__}")
    return handle
