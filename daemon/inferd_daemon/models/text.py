"""Whether a model's signature fits the way that it is said to take text."""

from inferd.types import TextModel, ValueSpec
from inferd_daemon.ipc.artifacts import Description

_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_OF_TOKENS = ("last_hidden_state", "token_embeddings")


def output_of(text: TextModel, description: Description) -> ValueSpec | None:
    """The output that has a vector for each token, or a score for each pair."""
    floats = [each for each in description.outputs if each.type.startswith(("float", "bfloat"))]
    if text.task == "rerank":
        found = [each for each in floats if each.shape is None or each.shape[1:] in ((), (1,))]
    else:
        found = [each for each in floats if each.name in _OF_TOKENS][:1] or [
            each for each in floats if len(each.shape or ()) == 3 and each.name != "logits"
        ]
    return found[0] if len(found) == 1 else None


def problem_of(text: TextModel, description: Description) -> str:
    """Why the model cannot be run on text, or empty if it can."""
    if text.problem:
        return text.problem
    for spec in description.inputs:
        if spec.required and spec.name not in _INPUTS:
            return f"it needs the input {spec.name!r}, which no tokenizer gives"
        if spec.name in _INPUTS and spec.shape is not None:
            is_free = len(spec.shape) == 2 and not isinstance(spec.shape[1], int)
            if not is_free or (isinstance(spec.shape[0], int) and spec.shape[0] != 1):
                return f"its {spec.name} is {spec.describe()}; export it with a free length"
    if all(spec.name != "input_ids" for spec in description.inputs):
        return "it has no input 'input_ids'"
    if not output_of(text, description):
        outputs = [spec.name for spec in description.outputs]
        wanted = "one score for each pair" if text.task == "rerank" else "a vector for each token"
        cure = "; a reranker takes no --pooling" * (text.task != "rerank" and "logits" in outputs)
        return f"it has no output that is clearly {wanted}{cure}"
    return ""
