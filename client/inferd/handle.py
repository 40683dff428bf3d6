"""A tensor that stays in the engine."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from inferd.errors import InvalidArgument
from inferd.types import format_shape
from inferd.wire import dtypes
from inferd.wire.frames import Held


class Handle:
    """Serves as an input in the session that made it. Dropping it releases the tensor."""

    def __init__(self, held: Held, session_id: str, drop: Callable[[int], None]) -> None:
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

    def _within(self, session_id: str) -> Held:
        if self._session_id != session_id:
            raise InvalidArgument(f"{self!r} belongs to another session")
        if not self._drop:
            raise InvalidArgument(f"{self!r} can no longer be used")
        return Held(self._held.id)
