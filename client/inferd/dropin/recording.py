"""Recording what a program tells onnxruntime's options, most of which they cannot be asked for."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from inferd.dropin.runtime import ort


class Call(NamedTuple):
    method: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class Snapshot(NamedTuple):
    """A `SessionOptions` as it was at one moment. Unlike that, it can be pickled."""

    attributes: dict[str, Any] = {}  # noqa: RUF012
    """Those that are not at their defaults."""
    calls: tuple[Call, ...] = ()

    def restore(self) -> Any:
        options = ort.SessionOptions()
        for name, value in self.attributes.items():
            setattr(options, name, value)
        for call in self.calls:
            getattr(options, call.method)(*call.arguments, **call.keywords)
        return options


_calls = WeakKeyDictionary[Any, list[Call]]()
_defaults: dict[str, Any] = {}
has_seed = False
"""Whether the program has called `onnxruntime.set_seed`."""


def calls_on(options: Any) -> list[Call] | None:
    """None for options that were made before the recording began, or by onnxruntime itself."""
    return _calls.get(options)


def snapshot(options: Any) -> Snapshot | None:
    """None for options that were not recorded."""
    if options is None:
        return Snapshot()
    if not (ort and isinstance(options, ort.SessionOptions)) or options not in _calls:
        return None
    values = {name: getattr(options, name) for name in _defaults}
    changed = {name: value for name, value in values.items() if value != _defaults[name]}
    return Snapshot(changed, tuple(_calls[options]))


def _record(kind: Any) -> None:
    """Wrap a class's methods in place, which also reaches programs that have imported it."""

    def constructor(real: Callable[..., None]) -> Callable[..., None]:
        def construct(self: Any, *arguments: Any, **keywords: Any) -> None:
            real(self, *arguments, **keywords)
            _calls[self] = []

        return construct

    def method(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(real)
        def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
            result = real(self, *arguments, **keywords)
            if self in _calls:
                _calls[self].append(Call(name, arguments, keywords))
            return result

        return call

    kind.__init__ = constructor(kind.__init__)
    for name in list(vars(kind)):
        if not name.startswith(("_", "get_", "has_")) and callable(real := getattr(kind, name)):
            setattr(kind, name, method(name, real))


def _begin() -> None:
    plain, real_set_seed = ort.SessionOptions(), ort.set_seed
    for name, member in vars(ort.SessionOptions).items():
        if isinstance(member, property):
            _defaults[name] = getattr(plain, name)

    @functools.wraps(real_set_seed)
    def set_seed(seed: int) -> None:
        global has_seed
        real_set_seed(seed)
        has_seed = True

    ort.set_seed = set_seed
    _record(ort.SessionOptions)
    _record(ort.RunOptions)


if ort:
    _begin()
