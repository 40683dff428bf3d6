"""Text models: what a folder brings, and the vectors and scores that come of it."""

import asyncio
import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import inferd
import small_models
import text_models
from harness import wait_until
from inferd.inputs.tokens import read_texts
from inferd.types import TextModel
from inferd_daemon.text.tokenizing import TextTokenizer
from processes import cpu_seconds
from text_models import LIMIT, encoder, folder, outputs, vectors, words
from traffic import traffic

pytestmark = pytest.mark.filterwarnings("ignore:.* texts were cut")

TEXTS = ["", *(words(count, count) for count in (1, 2, 3, 9, 10, 21, 22, 23, 400))]
REAL = [
    *("", "  ", "The cat sat.", "Привет, как дела?", "今日は天気がいいですね", "مرحبا بالعالم"),
    *("naïve 🙂 [SEP] Tab\there", "A long story about a train. " * 3000, "x" * 50_000 + " end"),
]


def close(found, expected, tolerance=1e-5):
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=tolerance)


@pytest.fixture(scope="module")
def letters(daemon, tmp_path_factory):
    with daemon.connect() as client:
        client.load(folder(tmp_path_factory.mktemp("letters")), "letters")
        client.load(text_models.reranker(tmp_path_factory.mktemp("ranker")), "ranker")


def test_each_text_gets_the_vector_that_it_would_get_alone(letters, either_client):
    with pytest.warns(
        UserWarning, match="2 of 10 texts were cut to 24 tokens; the first has the index 8"
    ) as caught:
        found = either_client.embed("letters", TEXTS)
    assert caught[0].filename == __file__
    assert found.dtype == np.float32
    close(found, vectors(encoder(), TEXTS))
    assert either_client.embed("letters", []).shape == (0, 8)
    with pytest.raises(inferd.InvalidArgument, match="text 8 has more than the 24 tokens"):
        either_client.embed("letters", TEXTS, truncate=False)


def test_more_texts_than_one_call_takes_keep_their_order(letters, client):
    close(
        client.embed("letters", TEXTS[:3] * 700), np.tile(vectors(encoder(), TEXTS[:3]), (700, 1))
    )


@pytest.mark.parametrize(
    ("mode", "pool"),
    [
        ("cls_token", lambda t: t[0]),
        ("lasttoken", lambda t: t[-1]),
        ("max_tokens", lambda t: t.max(0)),
    ],
)
def test_pooling_follows_the_files(client, name, tmp_path, mode, pool):
    client.load(folder(tmp_path, pooling=mode, modules=["Pooling"]), name)
    close(client.embed(name, TEXTS), [*map(pool, outputs(encoder(), TEXTS))])


def test_the_prompt_the_case_and_the_side_to_cut_follow_the_files(client, name, tmp_path):
    files = {
        "config_sentence_transformers": {"prompts": {"q": "z y "}, "default_prompt_name": "q"},
        "sentence_bert_config": {"do_lower_case": True},
        "tokenizer_config": {"model_max_length": 1e30, "truncation_side": "left"},
        "1_Pooling/config": {"pooling_mode": "mean"},
    }
    assert client.load(folder(tmp_path, **files), name).text.max_tokens == 30
    texts = [*TEXTS, words(9000)]
    expected = vectors(encoder(), [f"z y {each}" for each in texts], limit=30, direction="left")
    close(client.embed(name, [each.upper() for each in texts]), expected)


def test_pairs_are_cut_as_the_tokenizers_library_cuts_them(letters, client):
    lengths = [0, 1, 9, 10, 11, 12, 20, 21, 22, 300, 3000]
    documents = [words(count, 5) for count in lengths]
    for query in (words(count) for count in lengths[:-1]):
        pairs = [(query, each) for each in documents]
        logits = np.concatenate([*outputs(text_models.cross_encoder(), pairs)])
        close(client.rerank("ranker", query, documents), 1 / (1 + np.exp(-logits)))


def test_texts_of_different_callers_and_lengths_share_batches(daemon, client, name, tmp_path):
    client.load(folder(tmp_path), name)
    client.load(small_models.counter(), counter := f"{name}-counter")
    texts, engine = [words(count) for count in (11, 12, 13, 14)] * 4, daemon.engine_pid
    client.embed(name, texts[:1])

    async def queue_behind_endless_runs():
        async with inferd.aio.connect(daemon.address) as own:
            before, slots = cpu_seconds(engine), max(len(os.sched_getaffinity(0)), 2)
            runs = [asyncio.create_task(own.infer(counter, {"n": 2**62})) for _ in range(slots)]
            await asyncio.to_thread(wait_until, lambda: cpu_seconds(engine) > before + 0.1 * slots)
            calls = asyncio.gather(*(own.embed(name, [text]) for text in texts))
            await asyncio.to_thread(wait_until, lambda: cpu_seconds(engine) > before + 0.4 * slots)
            for run in runs:
                run.cancel()
            return np.concatenate(await calls)

    def has_batched():
        close(asyncio.run(queue_behind_endless_runs()), vectors(encoder(), texts))
        (own,) = (each for each in client.usage().versions if each.model == name)
        return own.batch_size.total > own.batch_size.count

    assert any(has_batched() for _ in range(10))
    assert "[1,16]" in " ".join(each.name for each in client.history(name, by="shape").totals)


def test_a_model_whose_rows_mix_gets_each_text_alone(client, name, tmp_path):
    client.load(folder(tmp_path, model := encoder(mixes_rows=True)), name)
    with traffic(lambda: client.embed(name, TEXTS)):
        close(client.embed(name, TEXTS * 2), vectors(model, TEXTS * 2))


def test_no_answer_mixes_two_versions_and_the_tokenizer_is_stored(
    start_daemon, shared_cache, tmp_path
):
    daemon = start_daemon(cache_dir=shared_cache)
    client = daemon.connect()
    client.load(folder(tmp_path / "a"), "m")
    client.load(folder(tmp_path / "b", encoder(1), sentence_bert_config={"max_seq_length": 9}), "m")
    both = vectors(encoder(), TEXTS), vectors(encoder(1), TEXTS, limit=9)
    with traffic(*[lambda: client.embed("m", TEXTS)] * 2) as answers:
        for version in (1, 2) * 4:
            client.rollback("m", version)
            answers.advance(1)
    assert all(any(np.allclose(got, e, atol=1e-5) for e in both) for own in answers for got in own)

    shutil.rmtree(tmp_path / "b")
    daemon.restart()
    close(client.embed("m", TEXTS), both[1])
    client.remove("m")
    assert not list((daemon.state_dir / "blobs").iterdir())


def test_a_config_file_loads_a_text_model(start_daemon, shared_cache, tmp_path):
    config = f'[models.m]\nsource = "{folder(tmp_path, modules=())}"\npooling = "mean"'
    client = start_daemon(config=config, cache_dir=shared_cache).connect()
    close(client.embed("m", TEXTS), vectors(encoder(), TEXTS))


def test_pooling_is_asked_for_and_never_guessed(daemon, client, name, tmp_path):
    loaded = daemon.ctl("model", "load", folder(tmp_path, modules=()), "--name", name).stdout
    assert "load it with --pooling" in loaded
    with pytest.raises(inferd.FailedPrecondition, match="load it with --pooling"):
        client.embed(name, ["a"])
    for source in (tmp_path, tmp_path / "onnx/model.onnx"):
        loaded = daemon.ctl("model", "load", source, "--name", name, "--pooling", "mean").stdout
        assert f"by mean pooling, normalised, of up to {LIMIT} tokens" in loaded
        close(client.embed(name, TEXTS), vectors(encoder(), TEXTS))


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"modules": ["Pooling", "Dense"]}, "the module Dense, which inferd does not implement"),
        ({"modules": ["Pooling", "Normalize", "Dense"]}, "the module Dense"),
        ({"pooling": "weightedmean_tokens"}, "the pooling weightedmean_tokens"),
        ({"1_Pooling/config": {"pooling_mode": ["mean", "cls"]}}, "the pooling mean and cls"),
        ({"sentence_bert_config": {"max_seq_length": "long"}}, "sentence_bert_config.json of"),
        ({"sentence_bert_config": {"max_seq_length": 2}}, "leaves no room"),
    ],
)
def test_what_is_not_implemented_is_refused(client, name, tmp_path, files, words):
    with pytest.raises(inferd.LoadFailed, match=words):
        client.load(folder(tmp_path, **files), name)
    assert client.load(tmp_path / "onnx/model.onnx", name).text is None


def test_pooling_a_reranker_names_the_cure(client, name, tmp_path):
    client.load(text_models.reranker(tmp_path), name, pooling="mean")
    with pytest.raises(inferd.FailedPrecondition, match="a reranker takes no --pooling"):
        client.rerank(name, "a", ["b"])


def test_a_broken_tokenizer_leaves_the_old_version_serving(client, name, tmp_path):
    client.load(folder(tmp_path), name)
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(inferd.LoadFailed, match=r"its tokenizer\.json cannot be used"):
        client.load(tmp_path, name)
    assert client.embed(name, ["a"]).shape == (1, 8)


def test_wrong_calls_get_clear_errors(letters, client, name, tmp_path):
    client.load(small_models.relu(), name)
    with pytest.raises(inferd.FailedPrecondition, match="takes tensors, not text"):
        client.embed(name, ["a"])
    client.load(folder(tmp_path, small_models.relu()), name)
    with pytest.raises(inferd.FailedPrecondition, match="needs the input 'x'"):
        client.embed(name, ["a"])
    for call, message in [
        (lambda: client.embed("ranker", ["a"]), "is a reranker"),
        (lambda: client.rerank("letters", "a", ["a"]), "gives vectors"),
        (lambda: client.embed("letters", "a b"), "a list of strings, not str"),
        (lambda: client.embed("letters", [[1, 2]]), "item 0 is"),
        (lambda: client.embed("letters", ["\ud800"]), "surrogate"),
        (lambda: client.embed("letters", [" " * 3_000_000 + "a"]), "hardly any word"),
    ]:
        with pytest.raises(inferd.InvalidArgument, match=message):
            call()


def test_text_calls_are_traced_and_a_file_of_texts_tunes(letters, daemon, client, tmp_path):
    with client.trace("letters") as capture:
        client.embed("letters", ["a b"])
    assert "input_ids=int64[1,4]" in client.pull_trace(capture.id).report().slowest[0].inputs

    (texts := tmp_path / "texts.txt").write_text("\r\n".join(TEXTS), "utf-16")
    words = "--inputs", texts, "--dry-run", "--duration", "10ms", "--budget", "10ms"
    assert daemon.ctl_json("model", "tune", "letters", *words)["inputs"] == 9
    assert "line 2: write a query" in daemon.ctl("model", "tune", "ranker", *words, status=1).stderr


def test_a_whole_repository_is_loaded_from_the_hub(client, name, minilm, download):
    with pytest.raises(inferd.InvalidArgument, match="load it with --pooling"):
        client.load("hf://Xenova/all-MiniLM-L6-v2", name)
    client.load("hf://Xenova/all-MiniLM-L6-v2", name, pooling="mean")
    reader = Tokenizer.from_file(str(download("hf://Xenova/all-MiniLM-L6-v2/tokenizer.json")))
    close(client.embed(name, REAL), vectors(minilm, REAL, reader=reader, limit=512))
    client.remove(name)


REFERENCE = """
import json, sys
from sentence_transformers import CrossEncoder, SentenceTransformer
import torch
repository, folder, texts = sys.argv[1], sys.argv[2], json.load(sys.stdin)
kind = CrossEncoder if "cross" in repository else SentenceTransformer
kind(repository, backend="onnx").save(folder)
model = kind(repository)
if kind is CrossEncoder:
    found = model.predict([(texts[-2], each) for each in texts], activation_fn=torch.nn.Sigmoid())
else:
    found = model.encode(texts)
print(json.dumps(found.tolist()))
"""


@pytest.mark.slow
@pytest.mark.libraries
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "repository",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
    ],
)
def test_the_results_are_those_of_sentence_transformers(
    client, name, tmp_path, require, repository
):
    python = Path(__file__).parents[2] / ".venv-more-libraries/bin/python"
    require(python.exists(), "the environment of `make test-more-libraries`")
    command = [python, "-c", REFERENCE, repository, tmp_path]
    done = subprocess.run(command, input=json.dumps(REAL), stdout=-1, text=True, check=True)
    expected = json.loads(done.stdout.splitlines()[-1])

    reranks = client.load(tmp_path, name).text.task == "rerank"

    found = client.rerank(name, REAL[-2], REAL) if reranks else client.embed(name, REAL)
    assert np.abs(found - expected).max() < 1e-4


@pytest.mark.parametrize(
    ("file", "content", "pairs", "expected"),
    [
        ("a.txt", '"Hi," he said \r\n\r\na\tb', False, ['"Hi," he said', "a\tb"]),
        ("a.TSV", 'q\t"A ""drink""\nmore"\t\n\t\n', True, [("q", 'A "drink"\nmore')]),
        ("a.tsv", "Title\t\nq\td", True, "line 1: write a query"),
        ("a.tsv", "a\nb\tc", False, "line 2: keep one column"),
    ],
)
def test_a_file_of_texts_is_read_as_it_was_meant(tmp_path, file, content, pairs, expected):
    (path := tmp_path / file).write_bytes(content.encode())
    if isinstance(expected, list):
        assert read_texts(path, pairs=pairs) == expected
    else:
        with pytest.raises(inferd.InvalidArgument, match=expected):
            read_texts(path, pairs=pairs)


@pytest.mark.parametrize("keeps_end", [False, True])
@pytest.mark.parametrize("length", [5000, 5001, 5002])
def test_a_long_word_is_split_as_in_the_whole_text(tmp_path, length, keeps_end):
    whole = Tokenizer(models.Unigram([("?", 0), ("x", -1), ("xx", -1), ("xxx", -1)], 0))
    whole.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    whole.save(str(path := tmp_path / "tokenizer.json"))
    model = TextModel(task="embed", max_tokens=8, keeps_end=keeps_end)
    ids = whole.encode(text := " ".join(["x" * length] * 3)).ids

    (row,) = TextTokenizer(path, model).texts([text])

    assert (row.ids, row.is_truncated) == (ids[-8:] if keeps_end else ids[:8], True)
