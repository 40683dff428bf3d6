"""How a model takes text, from the files that transformers and sentence-transformers save."""

from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar, get_args

import msgspec
from msgspec import Struct

from inferd import names
from inferd.errors import InvalidArgument, LoadFailed
from inferd.files import decode_text
from inferd.sources import LocalFile, Source, local_file
from inferd.types import Pooling, TextModel

T = TypeVar("T")

_TOKENIZER = "tokenizer.json"
_NO_LIMIT = 10**9
"""transformers writes a far larger number for a tokenizer that has none."""
_POOLINGS: dict[str, Pooling] = {
    "mean": "mean",
    "mean_tokens": "mean",
    "cls": "cls",
    "cls_token": "cls",
    "max": "max",
    "max_tokens": "max",
    "lasttoken": "last",
}
"""By their names in sentence-transformers: as a mode, and after `pooling_mode_` as a switch."""
_TENSORS = "to serve it for tensors only, name its .onnx file"
_ASK = (
    "its files do not say how to pool its tokens; load it with --pooling mean, cls or last, or as "
    "a folder that sentence-transformers saved"
)


class _Module(Struct):
    type: str
    path: str = ""


class _ModelConfig(Struct):
    architectures: list[str] | None = None
    max_position_embeddings: int | None = None
    id2label: dict[str, Any] | None = None
    num_labels: int | None = None
    pad_token_id: int | None = None


class _TokenizerConfig(Struct):
    model_max_length: float | None = None
    truncation_side: str = "right"


class _TransformerConfig(Struct):
    max_seq_length: int | None = None
    do_lower_case: bool = False
    transformer_task: str = "feature-extraction"
    processing_kwargs: dict[str, Any] | None = None
    tokenizer_args: dict[str, Any] | None = None


class _PipelineConfig(Struct):
    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None
    truncate_dim: int | None = None


class _Files:
    def __init__(self, find: Callable[[str], Path | None], label: str) -> None:
        self._find, self._label = find, label

    def path(self, folder: str, name: str) -> Path | None:
        return self._find(names.file_name(str(PurePosixPath(folder, name))))

    def read(self, folder: str, name: str, kind: type[T], default: T) -> T:
        if not (path := self.path(folder, name)):
            return default
        try:
            return msgspec.json.decode(decode_text(path.read_bytes()), type=kind)
        except OSError as error:
            raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
        except (msgspec.MsgspecError, UnicodeError) as error:
            raise LoadFailed(f"{PurePosixPath(folder, name)} of {self._label}: {error}") from None

    def refusal(self, what: str) -> LoadFailed:
        return LoadFailed(f"{self._label} has {what}, which inferd does not implement; {_TENSORS}")


def describe(source: Source, pooling: Pooling | None) -> tuple[TextModel | None, list[LocalFile]]:
    """What makes a source a text model, and its tokenizer's file. A single file needs `pooling`."""
    if pooling is not None and pooling not in get_args(Pooling):
        raise InvalidArgument(f"pooling is mean, cls, last or max, not {pooling!r:.40}")
    files = _Files(source.find or (lambda _: None), source.description)
    if not (source.is_whole or pooling):
        return None, []
    modules = files.read("", "modules.json", list[_Module], [])
    kinds = [each.type.removeprefix("sentence_transformers.") for each in modules]
    kinds = [
        k if k == m.type else k.rpartition(".")[2] for k, m in zip(kinds, modules, strict=True)
    ]
    for kind, known in zip(
        kinds, ["Transformer", "Pooling", "Normalize", *kinds[3:]], strict=False
    ):
        if kind != known or len(kinds) > 3:
            raise files.refusal(f"the module {kind if kind != known else kinds[3]}")
    home = modules[0].path if modules else ""
    if not (path := files.path(home, _TOKENIZER)):
        if pooling:
            raise InvalidArgument(f"--pooling needs a {_TOKENIZER} beside {source.description}")
        return None, []

    config = files.read(home, "config.json", _ModelConfig, _ModelConfig())
    architecture = (config.architectures or ["Model"])[0]
    labels = len(config.id2label or ()) or config.num_labels
    reranks = not pooling and architecture.endswith("ForSequenceClassification") and labels == 1
    if not (reranks or pooling or modules or architecture.endswith(("Model", "ForMaskedLM"))):
        return None, []
    prompt = _prompt(files)
    if len(modules) > 1 and not pooling:
        pooling = _pooling(files, modules[1].path, prompt)
    if not (pooling or reranks):
        if source.description.startswith("hf://"):
            raise InvalidArgument(f"{source.description}: {_ASK}; or, {_TENSORS}")
        return TextModel(task="embed", problem=_ASK), []

    own = files.read(home, "sentence_bert_config.json", _TransformerConfig, _TransformerConfig())
    if own.transformer_task not in ("feature-extraction", "sequence-classification"):
        raise files.refusal(f"the task {own.transformer_task}")
    if own.processing_kwargs or own.tokenizer_args:
        raise files.refusal("arguments for its tokenizer in sentence_bert_config.json")
    cutting = files.read(home, "tokenizer_config.json", _TokenizerConfig, _TokenizerConfig())
    limits = [own.max_seq_length or cutting.model_max_length, config.max_position_embeddings]
    if not (limit := min((n for n in limits if n and 0 < n < _NO_LIMIT), default=0)):
        problem = "its files give no length limit; add model_max_length to tokenizer_config.json"
        return TextModel(task="rerank" if reranks else "embed", problem=problem), []
    tokenizer = local_file(_TOKENIZER, path)
    text = TextModel(
        task="rerank" if reranks else "embed",
        tokenizer=tokenizer.file,
        max_tokens=int(limit),
        pooling=pooling,
        normalize=not reranks and ("Normalize" in kinds or len(modules) < 2),
        lowercase=own.do_lower_case,
        prompt=prompt,
        keeps_end=cutting.truncation_side == "left",
        pad_id=max(config.pad_token_id or 0, 0),
    )
    return text, [tokenizer]


def _prompt(files: _Files) -> str:
    config = files.read("", "config_sentence_transformers.json", _PipelineConfig, _PipelineConfig())
    if config.truncate_dim:
        raise files.refusal("truncate_dim")
    return config.prompts.get(config.default_prompt_name or "", "")


def _pooling(files: _Files, folder: str, prompt: str) -> Pooling | None:
    config = files.read(folder, "config.json", dict[str, Any], {})
    switches = (key for key, is_on in config.items() if key.startswith("pooling_mode_") and is_on)
    modes = config.get("pooling_mode") or [key.removeprefix("pooling_mode_") for key in switches]
    mode = " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode and mode not in _POOLINGS:
        raise files.refusal(f"the pooling {mode}")
    if prompt and not config.get("include_prompt", True):
        raise files.refusal("a pooling that leaves out the prompt")
    return _POOLINGS.get(mode)
