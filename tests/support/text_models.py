"""Folders as sentence-transformers saves them, with a tiny model and a tokenizer of letters."""

import json
import string

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import small_models

LIMIT = 24
_WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *string.ascii_lowercase]
_INPUTS = ", ".join(
    f"int64[b,n] {each}" for each in ("input_ids", "attention_mask", "token_type_ids")
)
_TOKENS = """
    shape = Shape(input_ids)  length = Gather(shape, step)  places = Range(start, length, step)
    words = Gather(table, input_ids)  at = Gather(table, places)
    kinds = Gather(table, token_type_ids)
    placed = Mul(words, at)  own = Add(placed, kinds)
    floats = Cast<to = 1>(attention_mask)  weights = Unsqueeze(floats, two)
    kept = Mul(own, weights)  context = ReduceSum(kept, one)
"""


def tokenizer():
    made = Tokenizer(models.WordLevel({word: n for n, word in enumerate(_WORDS)}, "[UNK]"))
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    made.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return made


def encoder(seed=0, *, mixes_rows=False):
    """Each token's vector depends on its place, and on all the tokens that the mask keeps."""
    last = "most = ReduceMax<keepdims = 0>(own)  last_hidden_state = Div(own, most)"
    last = last if mixes_rows else "last_hidden_state = Add(own, context)"
    return _model(f"float[b,n,8] last_hidden_state) {{ {_TOKENS} {last} }}", seed)


def cross_encoder():
    last = "flat = Squeeze(context, one)  logits = ReduceMean(flat, one)"
    return _model(f"float[b,1] logits) {{ {_TOKENS} {last} }}", 0)


def folder(path, model=None, pooling="mean_tokens", modules=("Pooling", "Normalize"), **files):
    """A keyword is a JSON file by its stem, in place of the usual one. None leaves it out."""
    listed = [
        {"path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(["Transformer", *modules])
    ]
    usual = {
        "config": {"architectures": ["BertModel"], "max_position_embeddings": 30},
        "modules": listed if modules else None,
        "1_Pooling/config": {f"pooling_mode_{pooling}": True} if modules else None,
        "sentence_bert_config": {"max_seq_length": LIMIT},
    }
    for name in ("onnx", "1_Pooling"):
        (path / name).mkdir(parents=True, exist_ok=True)
    for name, content in (usual | files).items():
        if content is not None:
            (path / f"{name}.json").write_text(json.dumps(content))
    (path / "onnx/model.onnx").write_bytes(model or encoder())
    (saved := tokenizer()).enable_padding(length=30)  # As on the hub, where they are ignored.
    saved.enable_truncation(5)
    saved.save(str(path / "tokenizer.json"))
    return path


def reranker(path):
    config = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
    return folder(path, cross_encoder(), modules=(), config=config)


def outputs(model, texts, reader=None, limit=LIMIT, direction="right"):
    """For each text or pair alone, by the library's own truncation and by onnxruntime itself."""
    (reader := reader or tokenizer()).enable_truncation(limit, direction=direction)
    reader.no_padding()
    session = small_models.open_session(model)
    for each in reader.encode_batch(texts):
        rows = each.ids, each.attention_mask, each.type_ids
        names = "input_ids", "attention_mask", "token_type_ids"
        yield session.run(None, {n: np.array([row]) for n, row in zip(names, rows, strict=True)})[
            0
        ][0]


def vectors(model, texts, **options):
    means = np.array([each.mean(axis=0) for each in outputs(model, texts, **options)])
    return means / np.linalg.norm(means, axis=1, keepdims=True)


def words(count, first=0):
    return " ".join(string.ascii_lowercase[(first + n * n) % 26] for n in range(count))


def _model(rest, seed):
    table = np.random.default_rng(seed).standard_normal((30, 8), np.float32)
    weights = {"table": table, "start": 0, "step": 1, "one": [1], "two": [2]}
    return small_models.model(f"({_INPUTS}) => ({rest}", weights)
