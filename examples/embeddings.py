"""Rank texts by their meaning, with MiniLM.

python examples/embeddings.py "How do I bake bread?"
"""

import sys

import inferd

TEXTS = [
    "The night train to Vienna leaves from platform four.",
    "Knead the dough, let it rise, and put it in a hot oven.",
    "A kitten was asleep on the warm laptop.",
    "The central bank raised its interest rate again.",
]


def main() -> None:
    question = " ".join(sys.argv[1:]) or "How do I bake bread?"
    with inferd.embedded() as client:  # Write inferd.connect() to use a running daemon.
        client.load("hf://Xenova/all-MiniLM-L6-v2", name="minilm", pooling="mean", if_absent=True)
        vectors = client.embed("minilm", [question, *TEXTS])  # Of length 1, so @ gives cosines.
    for score, text in sorted(zip(vectors[1:] @ vectors[0], TEXTS, strict=True), reverse=True):
        print(f"{score:5.2f}  {text}")


if __name__ == "__main__":
    main()
