"""Rank texts by their meaning, with MiniLM and its own tokenizer.

pip install "tokenizers>=1"
python examples/embeddings.py "How do I bake bread?"
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import CompiledTokenizer, Padding, Tokenizer, Truncation

import inferd

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
TEXTS = [
    "The night train to Vienna leaves from platform four.",
    "Knead the dough, let it rise, and put it in a hot oven.",
    "A kitten was asleep on the warm laptop.",
    "The central bank raised its interest rate again.",
]


def embed(
    client: inferd.Client, tokenizer: CompiledTokenizer, texts: list[str]
) -> NDArray[np.float32]:
    """A row of unit length for each text, so that a dot product is a cosine."""
    encoded = tokenizer.encode_batch(texts, padding=Padding(), truncation=Truncation(256))
    ids = np.array([each.ids for each in encoded], np.int64)
    mask = np.array([each.attention_mask for each in encoded], np.int64)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    tokens = client.infer("minilm", inputs)["last_hidden_state"]
    pooled = (tokens * mask[..., None]).sum(axis=1, dtype=np.float32)  # Without the padding.
    return np.asarray(pooled / np.linalg.norm(pooled, axis=1, keepdims=True))


def main() -> None:
    question = " ".join(sys.argv[1:]) or "How do I bake bread?"
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    with inferd.embedded() as client:  # Write inferd.connect() to use a running daemon.
        client.load(f"hf://{REPOSITORY}/onnx/model.onnx", name="minilm", if_absent=True)
        vectors = embed(client, tokenizer, [question, *TEXTS])
    for score, text in sorted(zip(vectors[1:] @ vectors[0], TEXTS, strict=True), reverse=True):
        print(f"{score:5.2f}  {text}")


if __name__ == "__main__":
    main()
