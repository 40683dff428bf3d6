"""Sound for Whisper: a file's or a synthetic voice's, as the log-mel spectrogram that it takes."""

import json
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import inferd

RATE, SECONDS, WINDOW, HOP, BANDS = 16_000, 30, 400, 160, 80
VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# "The next train to the airport leaves in ten minutes."
PHONEMES = "ðə nˈɛkst tɹˈeɪn tə ðɪ ˈɛɹpɔːɹt lˈiːvz ɪn tˈɛn mˈɪnɪts."  # noqa: RUF001


def speak(client: inferd.Client) -> np.ndarray:
    """A sentence in piper's voice, which the daemon runs too."""
    config = json.loads(Path(hf_hub_download(VOICES, f"{VOICE}.json")).read_bytes())
    ids = [id for symbol in "_".join(f"^{PHONEMES}$") for id in config["phoneme_id_map"][symbol]]
    client.load(f"hf://{VOICES}/{VOICE}", "voice", if_absent=True)
    feed = {"input": [ids], "input_lengths": [len(ids)], "scales": [0, 1, 0]}
    return _resample(client.infer("voice", feed)["output"].ravel(), config["audio"]["sample_rate"])


def read(path: Path) -> np.ndarray:
    with wave.open(str(path)) as file:
        if file.getsampwidth() != 2:
            raise wave.Error("its samples are not of 16 bits")
        samples = np.frombuffer(file.readframes(SECONDS * file.getframerate()), "<i2") / 2**15
        return _resample(samples.reshape(-1, file.getnchannels()).mean(axis=1), file.getframerate())


def log_mel(samples: np.ndarray) -> np.ndarray:
    """Of the first 30 seconds, as float32[1,80,3000]."""
    samples = np.pad(samples, (0, RATE * SECONDS))[: RATE * SECONDS]
    padded = np.pad(samples, WINDOW // 2, mode="reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::HOP][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(_mel_filters() @ power.T, 1e-10))
    return ((np.maximum(levels, levels.max() - 8) + 4) / 4)[None].astype(np.float32)


def _mel_filters() -> np.ndarray:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz, or 15 mel."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, BANDS + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(hertz, each, [0, 2 / (each[2] - each[0]), 0]) for each in corners])


def _resample(samples: np.ndarray, rate: int) -> np.ndarray:
    if not (length := round(len(samples) * RATE / rate)):
        return np.zeros(0)
    return np.fft.irfft(np.fft.rfft(samples), length) * RATE / rate
