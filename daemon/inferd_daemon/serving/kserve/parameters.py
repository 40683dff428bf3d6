"""Reading a request's version and parameters, and refusing the features that are not served."""

from typing import Any

from inferd.errors import InvalidArgument
from inferd_daemon.serving.kserve import protocol_pb2 as pb


def version_number(text: str) -> int:
    if text and not (text.isascii() and text.isdecimal() and len(text) < 10 and int(text)):
        raise InvalidArgument(f"a version is a number from 1, not {text!r:.40}")
    return int(text or 0)


def number(parameters: Any, name: str) -> int:
    """An integer parameter, or zero if it is absent."""
    if (value := _parameter(parameters, name)) is None:
        return 0
    if type(value) is not int or value < 0:
        raise InvalidArgument(f"the parameter {name} is an integer from 0, not {value!r:.40}")
    return value


def class_counts(message: pb.ModelInferRequest) -> dict[str, int]:
    """For each output that the call wants classified, how many classes it wants."""
    counts: dict[str, int] = {}
    for wanted in message.outputs:
        count = number(wanted.parameters, "classification")
        if counts.setdefault(wanted.name, count) != count:
            raise InvalidArgument(
                f"output {wanted.name!r} is asked for twice, in different forms; ask for it once"
            )
    return {name: count for name, count in counts.items() if count}


def refuse_shared_memory(parameters: Any) -> None:
    if "shared_memory_region" in parameters:
        raise InvalidArgument("Triton's shared memory is not served; inferd's library has its own")


def refuse_sequences(parameters: Any) -> None:
    """An id of 0 or "" means that a call is in no sequence."""
    for name in ("sequence_id", "sequence_start", "sequence_end"):
        if _parameter(parameters, name):
            raise InvalidArgument(
                f"the call has {name}, but Triton's sequences are not served, so no state would be "
                "kept; leave it out, or use a session of inferd's library"
            )


def _parameter(parameters: Any, name: str) -> Any:
    kind = parameters[name].WhichOneof("parameter_choice") if name in parameters else None
    return getattr(parameters[name], kind) if kind else None
