"""What each step of a session does."""

from typing import Any

from inferd.errors import InvalidArgument, StateLost, state_lost
from inferd.wire import dtypes
from inferd.wire.codec import Payload
from inferd.wire.frames import Failure, Step, TensorRef, Value
from inferd_daemon.engine.residency.cache import Resident
from inferd_daemon.engine.sessions import state
from inferd_daemon.engine.sessions.state import Key, Session, new_handle
from inferd_daemon.ipc.counters import Work
from inferd_daemon.runtime.binding import StoredTensor
from inferd_daemon.runtime.calls import Call, Caller


class StepCall(Call):
    """A run in a session. If it fails, the session keeps what it had."""

    session: Session
    work = Work.STEP

    def __init__(
        self, step: Step, caller: Caller, session: Session, resident: Resident, arrival_ns: int
    ) -> None:
        assert resident.runner
        super().__init__(step.request, caller, resident.runner, arrival_ns)
        self.session, self._resident, self._patterns = session, resident, step.keep
        session.steps += 1
        self._fed: dict[str, StoredTensor] = {}
        self._made: dict[Key, StoredTensor] = {}

    def check_inputs(self, payload: memoryview) -> None:
        request, signature, tensors = self.request, self.runner.signature, self.session.tensors
        fed = {name: tensors[name] for name in signature.inputs if name in tensors}
        for name, value in request.inputs.items():
            if type(value) is TensorRef:
                fed[name] = self.session.find(value)
            else:
                fed.pop(name, None)
        if self._resident in self.session.have_run:
            self._check_carry(signature.inputs.keys() - fed.keys() - request.inputs.keys())
        self._fed, self.feed = fed, signature.feed(request.inputs, payload, fed)

        self._carried = self.session.carried(self._resident)
        wanted = state.expand(self._patterns, signature.outputs)
        self._handles = signature.output_names(wanted) if wanted else []
        self.keep = {*self._handles, *self._carried.values()}
        for name in self.keep:
            if signature.outputs[name].type not in dtypes.CODES:
                raise InvalidArgument(
                    f"a session keeps only tensors, and output {name!r} of model "
                    f"{request.model!r} is {signature.outputs[name].describe()}"
                )
        left_out = self._handles if request.outputs else self.keep
        self._returned = [n for n in signature.output_names(request.outputs) if n not in left_out]
        self.names = list(dict.fromkeys([*self._returned, *self._handles, *self._carried.values()]))

    def encode(self, values: list[Any], payload: Payload) -> dict[str, Value]:
        results, specs = dict(zip(self.names, values, strict=True)), self.runner.signature.outputs
        stored = {
            name: StoredTensor(dtypes.CODES[specs[name].type], results[name])
            for name in self.keep or ()
        }
        self._made = {target: stored[output] for target, output in self._carried.items()}
        returned = [
            stored[name].array() if name in stored else results[name] for name in self._returned
        ]
        outputs = self.runner.encode(self._returned, returned, payload)
        for name in self._handles:
            outputs[name] = handle = new_handle(stored[name])
            self._made[handle.id] = stored[name]
        return outputs

    def commit(self) -> None:
        self.session.keep(self._made)
        self.session.have_run.add(self._resident)

    def answer_if_damaged(self) -> Failure:
        self.session.close()
        why = f"the compiled files of model {self.request.model!r} changed while it ran"
        return Failure(StateLost.reason, str(state_lost(why)))

    def input_size(self) -> int:
        return super().input_size() + sum(tensor.size for tensor in self._fed.values())

    def inputs(self) -> dict[str, Value]:
        fed = {name: TensorRef(0, tensor.code, tensor.shape) for name, tensor in self._fed.items()}
        return super().inputs() | fed

    def _check_carry(self, unfed: set[str]) -> None:
        """With a mistyped rule, an input that has a default would silently start afresh."""
        for name in sorted(unfed):
            if rule := self.session.carry.feeds(name):
                cause = f"no output so far fits the rule that carries {rule}"
            elif stray := [
                n for n in self.session.unclaimed() if n in self.session.carried(self._resident)
            ]:
                cause = (
                    f"the session carries an output to {stray[0]!r}, which none of its models takes"
                )
            else:
                continue
            raise InvalidArgument(
                f"nothing feeds input {name!r} of model {self.request.model!r}: {cause}"
            )


def transfer(
    step: Step, session: Session, payload: memoryview, results: Payload
) -> dict[str, Value]:
    """Perform an upload or a read, and return its outputs. Any other step has none here."""
    inputs = step.request.inputs.items()
    if step.action == "read":
        return {name: session.find(value).encode(results) for name, value in inputs}
    if step.action != "upload":
        return {}
    tensors = {name: StoredTensor.uploaded(value, payload) for name, value in inputs}
    handles = {name: new_handle(tensor) for name, tensor in tensors.items()}
    session.keep({handles[name].id: tensor for name, tensor in tensors.items()})
    return dict(handles)
