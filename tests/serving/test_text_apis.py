"""OpenAI's and Cohere's APIs, through their own clients."""

import numpy as np
import pytest

import text_models
import web
from text_models import encoder, vectors, words

TEXTS = ["", words(3), words(90)]


@pytest.fixture(scope="module")
def url(daemon, tmp_path_factory):
    with daemon.connect() as client:
        client.load(text_models.folder(tmp_path_factory.mktemp("a")), "vectors")
        client.load(text_models.reranker(tmp_path_factory.mktemp("b")), "scores")
    return daemon.http_url


@pytest.fixture
def openai(optional):
    return optional("openai")


@pytest.fixture
def api(openai, url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.mark.parametrize("form", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings_come_in_order_and_say_which_were_cut(api, form):
    answer = api.embeddings.create(model="vectors", input=TEXTS, **form)
    found = [each.embedding for each in answer.data]
    np.testing.assert_allclose(found, vectors(encoder(), TEXTS), atol=1e-6)
    assert [(each.index, each.truncated) for each in answer.data] == [(0, 0), (1, 0), (2, 1)]
    assert (answer.model, answer.usage.prompt_tokens) == ("vectors", 2 + 5 + 24)
    assert api.embeddings.create(model="vectors", input=TEXTS[1], dimensions=8).data[0].embedding


def test_models_are_listed(api):
    assert {"vectors", "scores"} <= {each.id for each in api.models.list()}
    assert api.models.retrieve("vectors").owned_by == "inferd"


@pytest.mark.parametrize(
    ("asked", "kind", "words"),
    [
        ({"input": [[9906, 1917]]}, "BadRequestError", "check_embedding_ctx_length=False"),
        ({"input": [9906]}, "BadRequestError", "token ids"),
        ({"input": ["a", 5]}, "BadRequestError", "a string or a list of strings"),
        ({"input": []}, "BadRequestError", "empty list"),
        ({"input": ["a"] * 2049}, "BadRequestError", "at most 2,048 texts"),
        ({"dimensions": 4}, "BadRequestError", "gives 8 dimensions"),
        ({"model": "scores"}, "BadRequestError", "is a reranker"),
        ({"model": "openai/text-embedding-3-small"}, "NotFoundError", "there is no model"),
    ],
)
def test_errors_have_openais_form(openai, api, asked, kind, words):
    with pytest.raises(getattr(openai, kind)) as raised:
        api.embeddings.create(**{"model": "vectors", "input": "a"} | asked)
    assert words in raised.value.body["message"]
    assert raised.value.type == "invalid_request_error"


@pytest.mark.filterwarnings("ignore:.* texts were cut")
@pytest.mark.parametrize("kind", ["Client", "ClientV2"])
def test_rerank_gives_the_best_first(optional, url, client, kind):
    cohere = optional("cohere")
    api = getattr(cohere, kind)("none", base_url=url)
    scores = client.rerank("scores", "a b", TEXTS)

    answer = api.rerank(model="scores", query="a b", documents=TEXTS, top_n=2)

    assert [(each.index, each.relevance_score) for each in answer.results] == [
        (index, pytest.approx(scores[index])) for index in np.argsort(-scores)[:2]
    ]
    assert answer.meta.warnings[0].startswith("1 of the documents were cut")
    with pytest.raises(cohere.NotFoundError) as raised:
        api.rerank(model="other", query="a", documents=["a"])
    assert "there is no model 'other'" in raised.value.body["message"]


def test_rerank_takes_objects_and_a_limit_for_each_document(url, client):
    documents = [{"text": words(9), "id": "x"}]
    asked = {"model": "scores", "query": "a", "documents": documents, "return_documents": True}
    (result,) = web.request(f"{url}/v1/rerank", asked | {"max_tokens_per_doc": 4}).json["results"]
    assert (result["document"], result["truncated"]) == (documents[0], True)
    assert result["relevance_score"] == pytest.approx(client.rerank("scores", "a", [words(4)])[0])


MANY = [[]] * 500_002


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/embeddings", {"input": MANY}, 413),
        ("/v2/rerank", {"query": "q", "documents": MANY}, 413),
        ("/v2/rerank", {"query": "q", "documents": [{"t": "a"}], "rank_fields": ["t"] * 33}, 400),
        ("/v2/repository/index", {"parameters": {"a": MANY}}, 413),
        (
            "/v2/models/scores/infer",
            {"inputs": [{"name": "x", "datatype": "BYTES", "shape": [1], "data": MANY}]},
            413,
        ),
    ],
)
def test_json_that_would_take_far_more_memory_than_its_size_is_refused(url, path, body, status):
    assert web.request(url + path, {"model": "scores", **body}).status == status


def test_long_texts_that_are_tokenized_in_slices_keep_their_order(api):
    texts = [words(3, n) + " " * 90_000 for n in range(7)]
    found = [each.embedding for each in api.embeddings.create(model="vectors", input=texts).data]
    np.testing.assert_allclose(found, vectors(encoder(), texts), atol=1e-6)
