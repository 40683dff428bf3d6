"""A call on its way through the scheduler, the caller that makes it, and the slot it runs in."""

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
from inferd_daemon.ipc.counters import Row, Work
from inferd_daemon.ipc.records import Batch
from inferd_daemon.runtime.runner import Runner
from inferd_daemon.sinks import Interest

_ID_PREFIX = os.urandom(4).hex()
_numbers = itertools.count(1)


class Call:
    """One request to one model. Most fields have class defaults, which cost a call nothing."""

    feed: dict[str, Any]
    names: list[str]
    """The outputs to compute."""
    session: "CallSession | None" = None
    keep: set[str] | None = None
    """In a session, the outputs that stay on the device."""

    work = Work.CALL
    is_alone = False
    """Whether it is suspected of a crash, and so runs with nothing beside it."""
    row: Row | None = None
    """The counters that the call is added to."""
    recorder: object = None
    """Set if the call is traced. The dispatcher only passes it on to its `probe`."""
    held_ns = 0
    """How long the daemon kept it before it arrived."""
    queued_ns = slot_ns = 0
    """When the call began to wait, and when it got its slot."""
    behind = ""
    """If it had to wait, the model whose run ended to give it its slot."""
    run_ns: tuple[int, int] | None = None
    slot: "Slot | None" = None
    refusal: Error | None = None
    """Why the call was taken out of the queue, if it was."""

    may_batch = True
    batch_key: object = None
    """Calls with equal keys may be batched. It is None for a call that must run alone."""
    rows = 0
    _size_class = -1
    size = 0
    """Its `input_size`, once that is known. Trimming lowers it."""
    is_trimmed = False
    batch: Batch | None = None
    results: list[Any] | None = None
    """The call's rows of a batch's outputs."""

    def __init__(self, request: Request, caller: "Caller", runner: Runner, arrival_ns: int) -> None:
        self.request, self.caller, self.runner = request, caller, runner
        self.arrival_ns = arrival_ns

    def check_inputs(self, payload: memoryview) -> None:
        """Check the request against the model."""
        signature = self.runner.signature
        self.feed = signature.feed(self.request.inputs, payload)
        self.names = signature.output_names(self.request.outputs)

    def encode(self, values: list[Any], payload: Payload) -> dict[str, Value]:
        return self.runner.encode(self.names, values, payload)

    def commit(self) -> None:
        """Make the effects of the call last. Nothing after this step can fail the call."""

    def answer_if_damaged(self) -> NotHere | Failure:
        """The answer to give if the model's weights prove to be damaged."""
        return NotHere()

    def inputs(self) -> dict[str, Value]:
        """The inputs as a trace shows them: a list has the type that it was converted to."""
        inputs, declared = self.request.inputs.copy(), self.runner.signature.inputs
        for name, value in inputs.items():
            if type(value) is Tensor and value.untyped and name in declared:
                inputs[name] = replace(value, dtype=declared[name].code or value.dtype)
        return inputs

    def input_size(self) -> int:
        """The bytes in its tensors: a cheap stand-in for their shapes."""
        if not (size := self.size):
            for value in self.request.inputs.values():
                if type(value) is Tensor:
                    size += value.data.size if isinstance(value.data, Span) else len(value.data)
            self.size = size
        return size

    def size_class(self) -> int:
        """Calls of one class have inputs of about the same size, and so take about as long."""
        if self._size_class < 0:
            self._size_class = self.input_size().bit_length()
        return self._size_class


class Caller:
    """A source of calls, which makes one at a time on a thread of its own."""

    __slots__ = ("call", "gone", "name", "options", "program", "unswept_ns", "wake")

    def __init__(self, name: str, program: str = "") -> None:
        self.name, self.program = name, program
        """Its process, and the name that the history gives to all processes like it."""
        self.gone = False
        self.call: Call | None = None
        """The call that is waiting or running."""
        self.options = onnxruntime.RunOptions()
        """The options for its unprofiled runs."""
        self.unswept_ns = 0
        """How long its thread has run models since the last `run_profiling.sweep`."""
        self.wake = queue.SimpleQueue[bool]()
        """True ends the call's wait. False only asks it to look at the queue again."""

    def sleep(self, timeout_ns: int) -> bool:
        """Wait to be woken, and return whether the wait is over. A timeout of 0 means no limit."""
        try:
            return self.wake.get(timeout=timeout_ns / 1e9 or None)
        except queue.Empty:
            return False


class Slot:
    """The right to make one run, for a call or a batch. The first call's thread makes the run."""

    __slots__ = ("calls", "cell", "is_typical", "options", "runner", "start_ns", "stopped")

    def __init__(self, calls: list[Call], runner: Runner, cell: int) -> None:
        self.cell = cell
        """Where in `WorkInProgress` the run is noted."""
        self.calls, self.runner, self.options = calls, runner, calls[0].caller.options
        self.start_ns = monotonic_ns()
        self.stopped: Error | None = None
        self.is_typical = True
        """False if the run failed or was profiled, so that its time is not representative."""

    def use(self, options: onnxruntime.RunOptions) -> None:
        """Run with other options than the caller's usual ones."""
        self.options, self.is_typical = options, False
        if self.stopped:
            options.terminate = True

    def stop(self, why: Error) -> None:
        """Ask the run to stop, which onnxruntime does between two operators."""
        self.stopped = why
        self.options.terminate = True


def new_id() -> str:
    return f"{_ID_PREFIX}-{next(_numbers)}"


class CallSession(Protocol):
    """What a trace reads of the session that a call belongs to."""

    id: str
    steps: int
    interests: MutableMapping[Any, Interest | None]
