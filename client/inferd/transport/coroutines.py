"""Making the library's coroutines block. On the blocking transport they never suspend."""

import functools
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from contextlib import suppress
from typing import Any, Concatenate, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def finish(call: Coroutine[Any, Any, T]) -> T:
    try:
        call.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("a call suspended on the blocking transport")


def blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """A method for a class whose `_calls` is the object that has the coroutine."""

    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(method(self._calls, *args, **kwargs))

    return call


def iterate(items: AsyncGenerator[T]) -> Generator[T]:
    try:
        with suppress(StopAsyncIteration):
            while True:
                yield finish(items.asend(None))
    finally:
        finish(items.aclose())
