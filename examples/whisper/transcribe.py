"""Transcribe English with Whisper in a session, and show where the time went.

`make whisper` exports the model and runs this. After that:

python examples/whisper/transcribe.py build/whisper [speech.wav]
"""

import argparse
import json
import os
import subprocess
import sys
import wave
from collections.abc import Callable, Iterator
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import audio
import numpy as np
from tokenizers import Tokenizer

import inferd

MODELS = {"encoder": "encoder_model.onnx", "decoder": "decoder_model_merged.onnx"}
CARRY = {"present.*.decoder.*": "past_key_values.*.decoder.*"}
PROMPT = [50258, 50259, 50359, 50363]  # Start, English, transcribe, no timestamps.
END, MOST_TOKENS = 50257, 200

Infer = Callable[..., dict[str, Any]]


def encode(infer: Infer, features: np.ndarray) -> Any:
    """The encoder's output stays in the engine, and this is a handle to it."""
    (heard,) = infer("encoder", {"input_features": features}, keep=["last_hidden_state"]).values()
    return heard


def decode(infer: Infer, heard: Any, empty_cache: dict[str, np.ndarray]) -> Iterator[int]:
    """Greedily, and without end."""
    feed = {"encoder_hidden_states": heard, "use_cache_branch": np.array([False])}
    first = feed | empty_cache | {"input_ids": np.array([PROMPT])}
    outputs = infer("decoder", first, keep=["present.*.encoder.*"], outputs=["logits"])
    # The attention to the audio is computed once. The decoder's own cache is carried.
    feed |= {
        n.replace("present", "past_key_values"): v for n, v in outputs.items() if n != "logits"
    }
    feed["use_cache_branch"] = np.array([True])
    while True:
        yield (token := int(outputs["logits"][0, -1].argmax()))
        outputs = infer("decoder", feed | {"input_ids": np.array([[token]])}, outputs=["logits"])


def transcribe(infer: Infer, features: np.ndarray, folder: Path) -> list[int]:
    tokens = decode(infer, encode(infer, features), empty_cache(folder))
    return list(takewhile(lambda token: token != END, islice(tokens, MOST_TOKENS)))


def empty_cache(folder: Path) -> dict[str, np.ndarray]:
    config = json.loads((folder / "config.json").read_bytes())
    heads = config["decoder_attention_heads"]
    return {
        f"past_key_values.{layer}.{side}.{kind}": np.zeros(
            (1, heads, 0, config["d_model"] // heads), np.float32
        )
        for layer in range(config["decoder_layers"])
        for side in ("decoder", "encoder")
        for kind in ("key", "value")
    }


def carrying(run: Infer) -> Infer:
    """Does what a session does, for a `run(model, inputs)` that returns every output."""
    cache: dict[str, np.ndarray] = {}

    def infer(model: str, inputs: dict[str, Any], **_: object) -> dict[str, Any]:
        outputs = run(model, cache | inputs if model == "decoder" else inputs)
        for name in [name for name in outputs if ".decoder." in name]:
            cache[name.replace("present", "past_key_values")] = outputs.pop(name)
        return outputs

    return infer


def in_process(folder: Path) -> Infer:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.set_default_logger_severity(3)
    models = {name: onnxruntime.InferenceSession(folder / file) for name, file in MODELS.items()}
    names = {name: [each.name for each in model.get_outputs()] for name, model in models.items()}
    return lambda name, feed: dict(zip(names[name], models[name].run(None, feed), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description="Transcribe English with Whisper in a session.")
    parser.add_argument("folder", type=Path, help="the exported model, as `make whisper` makes it")
    parser.add_argument("speech", type=Path, nargs="?", help="a WAV file; by default piper speaks")
    folder, speech = vars(parser.parse_args()).values()
    try:
        with inferd.embedded() as client:  # Write inferd.connect() to use a running daemon.
            features = audio.log_mel(audio.read(speech) if speech else audio.speak(client))
            for name, file in MODELS.items():
                client.load(folder / file, name, if_absent=True)
            with client.trace() as capture, client.session(CARRY) as session:
                tokens = transcribe(session.infer, features, folder)
            trace = client.pull_trace(capture.id, folder / "trace.json")
    except inferd.Error as error:
        sys.exit(str(error))
    except (OSError, EOFError, wave.Error) as error:
        sys.exit(f"cannot read the speech or the model: {error}")
    print(Tokenizer.from_file(str(folder / "tokenizer.json")).decode(tokens).strip())
    if tokens != (expected := transcribe(carrying(in_process(folder)), features, folder)):
        sys.exit(f"onnxruntime in process gives {expected}, and the daemon {tokens}")
    print(f"onnxruntime in process gives the same {len(tokens)} tokens.\n", flush=True)
    command = Path(sys.executable).with_name("infer-ctl")
    subprocess.run([command, "trace", "report", str(trace.path), "--top", "3"], check=True)


if __name__ == "__main__":
    main()
