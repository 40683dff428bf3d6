"""Writes the models and the inputs of the tuning benchmark into a folder. It needs PyTorch.

Each model gets `model.onnx`, the inputs that it is tuned on, and others that it is measured on.
"""

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

import numpy as np
from huggingface_hub import hf_hub_download
from optimum.exporters.onnx import main_export
from piper import PiperVoice, SynthesisConfig
from scipy.signal import resample_poly
from skimage import data
from transformers import AutoImageProcessor, AutoTokenizer, WhisperFeatureExtractor

_MINILM, _RESNET, _WHISPER = "Xenova/all-MiniLM-L6-v2", "microsoft/resnet-50", "openai/whisper-tiny"
_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def sentences() -> list[str]:
    """Those of the manual that have no markup, in a fixed random order."""
    pages = sorted(Path(__file__).parents[1].glob("docs/*.md"))
    text = " ".join(" ".join(page.read_text().split()) for page in pages)
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z ,':;]{25,}\.", text)))
    return np.random.default_rng(0).permutation(found).tolist()


def images(count: int) -> Iterable[np.ndarray]:
    """Crops of the colour photographs of objects that come with scikit-image."""
    photos = data.astronaut(), data.cat(), data.coffee(), data.rocket(), data.stereo_motorcycle()[0]
    random = np.random.default_rng(0)
    for number in range(count):
        photo = photos[number % len(photos)]
        side = int(min(photo.shape[:2]) * random.uniform(0.75, 1))
        top, left = (random.integers(size - side + 1) for size in photo.shape[:2])
        yield photo[top : top + side, left : left + side]


def save(folder: Path, model: str | Path, feeds: list) -> None:
    for number, feed in enumerate(feeds):
        (part := folder / ("tune", "measure")[2 * number // len(feeds)]).mkdir(0o777, True, True)
        np.savez(part / f"{number:04}.npz", **feed)
    (folder / "model.onnx").symlink_to(Path(model).resolve())


def main(folder: Path) -> None:
    texts, tokenize = sentences(), AutoTokenizer.from_pretrained(_MINILM)
    feeds = [tokenize([text], return_tensors="np") for text in texts[:400]]
    save(folder / "minilm", hf_hub_download(_MINILM, "onnx/model.onnx"), feeds)

    main_export(_RESNET, folder / "exports/resnet", "image-classification")
    prepare = AutoImageProcessor.from_pretrained(_RESNET, use_fast=False)
    feeds = [prepare(image, return_tensors="np") for image in images(200)]
    save(folder / "resnet", folder / "exports/resnet/model.onnx", feeds)

    files = [hf_hub_download("rhasspy/piper-voices", _VOICE + end) for end in ("", ".json")]
    voice, feeds, sounds = PiperVoice.load(*files), [], []
    for text in texts[:48]:
        (spoken, *_) = voice.synthesize(text, SynthesisConfig(noise_scale=0, noise_w_scale=0))
        ids, no_noise = np.array([spoken.phoneme_ids]), np.float32([0, 1, 0])
        feeds.append({"input": ids, "input_lengths": np.array([ids.size]), "scales": no_noise})
        sounds.append(resample_poly(spoken.audio_float_array, 16000, spoken.sample_rate))
    save(folder / "piper", files[0], feeds)

    main_export(_WHISPER, folder / "exports/whisper", "automatic-speech-recognition", atol=1e-3)
    listen = WhisperFeatureExtractor.from_pretrained(_WHISPER)
    feeds = [listen(sound, sampling_rate=16000, return_tensors="np") for sound in sounds]
    save(folder / "whisper", folder / "exports/whisper/encoder_model.onnx", feeds)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
