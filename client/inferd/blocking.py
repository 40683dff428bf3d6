"""Making the library's coroutines block. On the blocking transport they never suspend."""

from collections.abc import AsyncGenerator, Coroutine, Generator
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


def finish(call: Coroutine[Any, Any, T]) -> T:
    try:
        call.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("a call suspended on the blocking transport")


def iterate(items: AsyncGenerator[T]) -> Generator[T]:
    try:
        with suppress(StopAsyncIteration):
            while True:
                yield finish(items.asend(None))
    finally:
        finish(items.aclose())
