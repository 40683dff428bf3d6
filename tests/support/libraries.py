"""Programs that use onnxruntime only through other people's libraries, and know nothing of inferd.

`python libraries.py NAME FOLDER` runs one, and pickles its outputs to standard output.
"""

import os
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np

os.environ.update(
    ORT_DISABLE_TELEMETRY="1", ANONYMIZED_TELEMETRY="False", HF_HUB_DISABLE_TELEMETRY="1"
)

MINILM = "Xenova/all-MiniLM-L6-v2"
TEXTS = [
    "The next train to the airport leaves in ten minutes.",
    "Simmer the lentils until they fall apart.",
    "",
    "東京は日本の首都です。",
    "A long document. " * 200,
]


def minilm(folder):
    """A folder with the model and its tokenizer, laid out as both embedding libraries expect."""
    from huggingface_hub import hf_hub_download

    (files := Path(folder, "onnx")).mkdir(exist_ok=True)
    names = "onnx/model.onnx", "config.json", "tokenizer.json", "tokenizer_config.json"
    for name in (*names, "special_tokens_map.json", "vocab.txt"):
        if not (link := files / Path(name).name).exists():
            link.symlink_to(hf_hub_download(MINILM, name))
    return files


def text_embedding(folder, **settings):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    source = ModelSource(hf=MINILM)
    TextEmbedding.add_custom_model(MINILM, PoolingType.MEAN, True, source, 384, "model.onnx")
    return TextEmbedding(MINILM, specific_model_path=str(minilm(folder)), **settings)


def collection(folder):
    """With the default embedding function, which would otherwise download its own MiniLM."""
    import chromadb
    from chromadb.utils.embedding_functions import ONNXMiniLM_L6_V2

    ONNXMiniLM_L6_V2.DOWNLOAD_PATH = minilm(folder).parent
    client = chromadb.EphemeralClient(chromadb.Settings(anonymized_telemetry=False))
    (made := client.create_collection("texts")).add([*"abcde"], documents=TEXTS)
    return made


def fastembed(folder):
    model = text_embedding(folder)
    return [*model.embed(TEXTS), *model.query_embed(TEXTS[0])]


def chromadb(folder):
    found = collection(folder).query(query_texts=["When is my train?"], include=["embeddings"])
    return [found["ids"], found["embeddings"]]


def piper(folder):
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(
        *(hf_hub_download("rhasspy/piper-voices", file + e) for e in ("", ".json"))
    )
    no_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return [chunk.audio_float_array for chunk in voice.synthesize(TEXTS[0], no_noise)]


def optimum(folder):
    """A decoder with a cache, through plain runs and through `io_binding`."""
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    name, exported, outputs = "distilbert/distilgpt2", Path(folder, "gpt2"), []
    if not exported.exists():
        ORTModelForCausalLM.from_pretrained(name, export=True).save_pretrained(exported)
    prompt = AutoTokenizer.from_pretrained(name)(TEXTS[0], return_tensors="pt")
    for binds in False, True:
        model = ORTModelForCausalLM.from_pretrained(exported, use_io_binding=binds)
        outputs += [
            model(**prompt).logits.numpy(),
            model.generate(**prompt, max_new_tokens=12).numpy(),
        ]
    return outputs


def magika(folder):
    from magika import Magika

    results = Magika().identify_paths([Path(__file__), Path(shutil.which("sh")).resolve()])
    return [[str(each.output.label) for each in results], [each.score for each in results]]


def rapidocr(folder):
    from PIL import Image, ImageDraw
    from rapidocr import RapidOCR

    ImageDraw.Draw(page := Image.new("RGB", (900, 120), "white")).text(
        (20, 40), TEXTS[0], "black", font_size=32
    )
    read = RapidOCR()(np.asarray(page))
    return [read.txts, read.scores, read.boxes]


def faster_whisper(folder):
    """Its detector of speech, which carries state from run to run."""
    from faster_whisper.vad import get_vad_model

    return [get_vad_model()(np.random.default_rng(0).standard_normal(512 * 64, np.float32))]


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "wb") as result:
        os.dup2(2, 1)
        pickle.dump([np.asarray(each) for each in globals()[sys.argv[1]](sys.argv[2])], result)
