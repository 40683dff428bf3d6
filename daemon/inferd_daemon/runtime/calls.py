"""A request, on its way through the engine."""

import itertools
import os
import queue
from collections.abc import MutableMapping
from time import monotonic_ns
from typing import Any, Protocol

import onnxruntime
from msgspec.structs import replace

from inferd.errors import Error
from inferd.wire.codec import Payload
from inferd.wire.frames import Failure, NotHere, Request, Span, Tensor, Value
from inferd_daemon.ipc.counters import Row
from inferd_daemon.ipc.records import Batch
from inferd_daemon.runtime.runner import Runner
from inferd_daemon.sinks import Interest

_ID_PREFIX = os.urandom(4).hex()
_numbers = itertools.count(1)


def new_id() -> str:
    return f"{_ID_PREFIX}-{next(_numbers)}"


class CallSession(Protocol):
    """What a trace reads of the session that a call belongs to."""

    id: str
    steps: int
    interests: MutableMapping[Any, Interest | None]


class Caller:
    """The far end of a lane."""

    __slots__ = ("call", "gone", "name", "options", "unswept_ns", "wake")

    def __init__(self, name: str) -> None:
        self.name = name
        self.gone = False
        self.call: Call | None = None
        """The one that is waiting or running."""
        self.options = onnxruntime.RunOptions()
        """For its ordinary runs."""
        self.unswept_ns = 0
        """How long its thread has run models since the profiler last swept up."""
        self.wake = queue.SimpleQueue[bool]()
        """True ends its call's wait, and False only asks it to look at the queue."""

    def sleep(self, timeout_ns: int) -> bool:
        """Whether the wait is over. A timeout of zero is none."""
        try:
            return self.wake.get(timeout=timeout_ns / 1e9 or None)
        except queue.Empty:
            return False


class Call:
    feed: dict[str, Any]
    names: list[str]
    """The outputs to compute."""
    session: CallSession | None = None
    keep: set[str] | None = None
    """In a session, those of them that stay on the device."""

    row: Row | None = None
    """Where it is counted."""
    watch: object = None
    """Set if the call is traced. The dispatcher only passes it on to its `probe`."""
    queued_ns = turn_ns = 0
    """When it began to wait, and when its turn came."""
    run_ns: tuple[int, int] | None = None
    turn: "Slot | None" = None
    refusal: Error | None = None
    """Why it was taken out of the queue."""

    batch_key: object = None
    """Calls with the same may run together. None for a call that may not."""
    rows = 0
    batch: Batch | None = None
    results: list[Any] | None = None
    """Its part of a batch's outputs."""

    def __init__(self, request: Request, caller: Caller, runner: Runner, arrival_ns: int) -> None:
        self.request, self.caller, self.runner = request, caller, runner
        self.arrival_ns = arrival_ns

    def prepare(self, payload: memoryview) -> None:
        """Check the request against the model."""
        signature = self.runner.signature
        self.feed = signature.feed(self.request.inputs, payload)
        self.names = signature.output_names(self.request.outputs)

    def encode(self, values: list[Any], payload: Payload) -> dict[str, Value]:
        return self.runner.encode(self.names, values, payload)

    def commit(self) -> None:
        """The last that can fail before it is answered."""

    def without_model(self) -> NotHere | Failure:
        """Its answer if the model's weights prove to be damaged."""
        return NotHere()

    def inputs(self) -> dict[str, Value]:
        """For a trace, where a list should have the type that it was converted to."""
        inputs, taken = self.request.inputs.copy(), self.runner.signature.inputs
        for name, value in inputs.items():
            if type(value) is Tensor and value.untyped and name in taken:
                inputs[name] = replace(value, dtype=taken[name].code or value.dtype)
        return inputs

    def input_size(self) -> int:
        """The bytes in its tensors: a cheap stand-in for their shapes."""
        size = 0
        for value in self.request.inputs.values():
            if type(value) is Tensor:
                size += value.data.size if isinstance(value.data, Span) else len(value.data)
        return size


class Slot:
    """One run, for one call or for several. The first call's thread makes it."""

    __slots__ = ("calls", "is_typical", "options", "runner", "start_ns", "stopped")

    def __init__(self, calls: list[Call], runner: Runner) -> None:
        self.calls, self.runner, self.options = calls, runner, calls[0].caller.options
        self.start_ns = monotonic_ns()
        self.stopped: Error | None = None
        self.is_typical = True
        """Whether its time says how long the model takes: it neither failed nor was profiled."""

    def use(self, options: onnxruntime.RunOptions) -> None:
        """Run with other options than the caller's usual ones."""
        self.options, self.is_typical = options, False
        if self.stopped:
            options.terminate = True

    def stop(self, why: Error) -> None:
        """onnxruntime notices between two operators."""
        self.stopped = why
        self.options.terminate = True
