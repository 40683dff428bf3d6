"""Two text-to-speech models, and what they are asked to say."""

import json
from dataclasses import dataclass

import numpy as np

from workloads import Workload, download


@dataclass(frozen=True)
class Phrase:
    title: str
    phonemes: str


WORD = Phrase('"Hello."', "həlˈoʊ.")  # noqa: RUF001
SENTENCE = Phrase(
    "a sentence",  # "The next train to the airport leaves in ten minutes."
    "ðə nˈɛkst tɹˈeɪn tə ðɪ ˈɛɹpɔːɹt lˈiːvz ɪn tˈɛn mˈɪnɪts.",  # noqa: RUF001
)


def piper(phrase: Phrase) -> Workload:
    """With both noise scales at 0, its random operators leave no mark on the audio."""
    repository = "rhasspy/piper-voices"
    file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    ids = json.loads(download(repository, f"{file}.json").read_bytes())["phoneme_id_map"]
    symbols = "_".join(f"^{phrase.phonemes}$")  # Start and end marks, and a pad between any two.
    tokens = np.array([[id for symbol in symbols for id in ids[symbol]]], np.int64)
    feed = {
        "input": tokens,
        "input_lengths": np.array([tokens.size], np.int64),
        "scales": np.array([0, 1, 0], np.float32),
    }
    title = f"piper, {phrase.title} ({tokens.size} tokens)"
    return Workload(title, download(repository, file), feed)


def kokoro(phrase: Phrase) -> Workload:
    """It has no random operators. A style of zeros stands in for a voice file."""
    repository = "onnx-community/Kokoro-82M-v1.0-ONNX"
    ids = json.loads(download(repository, "tokenizer.json").read_bytes())["model"]["vocab"]
    tokens = np.array([[ids[symbol] for symbol in f"${phrase.phonemes}$"]], np.int64)
    feed = {
        "input_ids": tokens,
        "style": np.zeros((1, 256), np.float32),
        "speed": np.ones(1, np.float32),
    }
    title = f"Kokoro-82M, {phrase.title} ({tokens.size} tokens)"
    return Workload(title, download(repository, "onnx/model.onnx"), feed)
