"""A request, on its way through the engine."""

from typing import Any

import onnxruntime

from inferd.wire.frames import Request, Span, Tensor


class Caller:
    """The far end of a lane."""

    __slots__ = ("_current", "gone", "name", "options")

    def __init__(self, name: str) -> None:
        self.name = name
        self.gone = False
        self.options = self._current = onnxruntime.RunOptions()
        """For its ordinary runs."""

    def stoppable(self, options: onnxruntime.RunOptions) -> onnxruntime.RunOptions:
        """Make `hang_up` reach a run that has options of its own."""
        self._current = options
        options.terminate = self.gone
        return options

    def hang_up(self) -> None:
        """Stop its run, from any thread: nobody is waiting for the answer any more."""
        self.gone = True
        self.options.terminate = self._current.terminate = True


class Call:
    __slots__ = ("arrival_ns", "caller", "feed", "names", "queue_ns", "request", "run_ns")

    feed: dict[str, Any]
    names: list[str]
    """The outputs to compute."""

    def __init__(self, request: Request, caller: Caller, arrival_ns: int) -> None:
        self.request = request
        self.caller = caller
        self.arrival_ns = arrival_ns
        self.queue_ns: tuple[int, int] | None = None
        self.run_ns: tuple[int, int] | None = None

    def input_size(self) -> int:
        """The bytes in its tensors: a cheap stand-in for their shapes."""
        size = 0
        for value in self.request.inputs.values():
            if type(value) is Tensor:
                size += value.data.size if isinstance(value.data, Span) else len(value.data)
        return size
