"""KServe's REST protocol, and what every HTTP request passes through."""

import gzip
import json
import signal
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import small_models
import web
from harness import wait_until
from inferd import InvalidArgument
from inferd_daemon.config import checking, loading

X = web.tensor("x", "FP32", [1, 4], [[-1, 0, 1.5, 2]])
FOR_EVER = web.tensor("n", "INT64", [], [10**12])
TOKEN = "a-token-of-enough-length"


@pytest.fixture(scope="module")
def url(daemon):
    with daemon.connect() as client:
        client.load(small_models.relu(), "rest")
    return daemon.http_url


@pytest.fixture
def triton(optional):
    return optional("tritonclient.http")


@pytest.fixture
def peer(triton, url):
    with closing(triton.InferenceServerClient(url.removeprefix("http://"))) as client:
        yield client


def identity(kind):
    return small_models.model(f"({kind}[n,m] x) => ({kind}[n,m] y) {{ y = Identity(x) }}")


def test_curl_gets_json(url):
    answer = web.request(f"{url}/v2/models/rest/versions/1/infer", X | {"id": "7"})
    output = {"name": "y", "datatype": "FP32", "shape": [1, 4], "data": [0, 0, 1.5, 2]}
    assert answer.json == {
        "model_name": "rest",
        "model_version": "1",
        "id": "7",
        "outputs": [output],
    }


def test_tritons_client_reads_the_server_and_its_models(peer):
    assert peer.is_server_live() and peer.is_server_ready() and peer.is_model_ready("rest")  # noqa: PT018
    assert not peer.is_model_ready("absent")
    assert "binary_tensor_data" in peer.get_server_metadata()["extensions"]
    assert peer.get_model_metadata("rest")["inputs"] == [
        {"name": "x", "datatype": "FP32", "shape": [-1, 4]}
    ]
    config = peer.get_model_config("rest")
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (32, [4])
    assert (
        peer.get_inference_statistics("rest")["model_stats"][0]["inference_stats"]["fail"]["ns"]
        == 0
    )
    peer.unload_model("rest")
    assert not peer.is_model_ready("rest")
    peer.load_model("rest")
    assert {"name": "rest", "version": "1", "state": "READY", "reason": ""} in (
        peer.get_model_repository_index()
    )


@pytest.mark.parametrize("binary", [True, False], ids=["binary", "json"])
@pytest.mark.parametrize(
    ("kind", "array"),
    [
        ("float", np.random.default_rng(0).standard_normal((300, 1000), np.float32)),
        ("int64", np.array([[2**63 - 1, -(2**63)]])),
        ("uint8", np.zeros((0, 3), np.uint8)),
        ("bool", np.array([[True], [False]])),
        ("string", np.array([["a, [b]", "é\n"]], object)),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_tensors_come_back_as_they_went(triton, peer, client, kind, array, binary):
    client.load(identity(kind), f"same-{kind}")
    given = triton.InferInput("x", array.shape, triton.np_to_triton_dtype(array.dtype))
    given.set_data_from_numpy(array, binary_data=binary)
    wanted = [triton.InferRequestedOutput("y", binary_data=binary)]
    packing = "gzip" if kind == "float" and binary else "deflate" if kind == "bool" else None

    result = peer.infer(
        f"same-{kind}", [given], outputs=wanted, request_compression_algorithm=packing
    )

    expected = np.char.encode(array.astype(str)) if kind == "string" and binary else array
    assert result.as_numpy("y").tolist() == expected.tolist()


def test_what_is_not_finite_is_not_written_as_null(url, client, name):
    client.load(small_models.model("(float[n] x) => (float[n] y) { y = Log(x) }"), name)
    answer = web.request(f"{url}/v2/models/{name}/infer", web.tensor("x", "FP32", [3], [1, 0, -1]))
    assert b'"data":[0.0, -Infinity, NaN]' in answer.body


@pytest.mark.parametrize(
    ("body", "headers", "status", "words"),
    [
        (web.tensor("x", "FP32", [1, 4], [1, 2, 3]), {}, 400, "has 3 items, and the shape is"),
        (web.tensor("x", "FP32", [1, 1], ["1"]), {}, 400, "is not FP32"),
        (web.tensor("x", "FP32", [1, 1], [1e39]), {}, 400, "out of range"),
        (web.tensor("x", "INT8", [1, 1], [128]), {}, 400, "out of range"),
        (web.tensor("x", "INT64", [1, 1], [1.5]), {}, 400, "is not INT64"),
        (web.tensor("x", "INT64", [1, 4], [1, 2, 3, 4]), {}, 400, "takes float32"),
        (web.tensor("x", "FP32", [2**70, 0], []), {}, 400, "out of range"),
        (X | {"parameters": {"sequence_id": 4}}, {}, 400, "sequences are not served"),
        (b"{", web.JSON, 400, "JSON is wrong"),
        (b"{}", {"Inference-Header-Content-Length": "9"}, 400, "not a length within"),
        (b"{}", {"Content-Encoding": "gzip"}, 400, "cannot be decompressed"),
        (X, {"Content-Type": "text/plain"}, 415, "Content-Type: application/json"),
        (X, {"Content-Type": "application/x-www-form-urlencoded"}, 415, "Content-Type"),
        (X, {"Origin": "https://example.com"}, 403, "a web page may not"),
        (X, {"Origin": "null"}, 403, "a web page may not"),
        (X, {"Host": "rebound.example.com:80"}, 403, "http_hosts"),
        (X, {"Host": "localhost.example.com"}, 403, "http_hosts"),
        (None, {}, 405, "takes POST"),
    ],
)
def test_a_wrong_request_is_refused_with_its_cause(url, body, headers, status, words):
    answer = web.request(f"{url}/v2/models/rest/infer", body, headers)
    assert (answer.status, words in answer.json["error"]) == (status, True), answer.body


def test_refusals_are_counted_and_an_unknown_path_is_not_healthy(url, client):
    def counted():
        events = client.usage().events
        return sum(e.count for e in events if (e.kind, e.subject) == ("rpc_error", "NOT_FOUND"))

    before = counted()
    assert web.request(f"{url}/healthz").status == 404
    assert web.request(f"{url}/v2/models/absent/infer", X).status == 404
    assert web.request(f"{url}/v1/embeddings", b"{}").status == 415
    assert web.request(f"{url}/v2", headers={"Host": "[::1]:80"}).status == 200
    assert counted() == before + 2


def test_endless_headers_end_their_connection(url):
    with closing(web.connection(url)) as opened:
        opened.connect()
        with pytest.raises(ConnectionError):
            opened.sock.sendall(b"GET /v2 HTTP/1.1\r\nX: " + b"x" * (64 << 20))


def test_a_client_that_hangs_up_stops_its_run(url, client, name):
    client.load(small_models.counter(), name)
    client.unload(name)
    with closing(web.connection(url)) as opened:
        opened.request("POST", f"/v2/models/{name}/infer", json.dumps(FOR_EVER), web.JSON)
        wait_until(lambda: client.model(name).state == "warm")
    wait_until(lambda: client.model(name).errors == 1)


def test_tokens_roles_limits_and_health(start_daemon, shared_cache, tmp_path):
    (token := tmp_path / "token").write_text(TOKEN)
    daemon = start_daemon(
        config=f'[tokens.web]\nfile = "{token}"\n[models.lost]\nsource = "absent.onnx"',
        http="127.0.0.1:0",
        http_hosts="proxy.test",
        max_request_size="1kB",
        cache_dir=shared_cache,
    )
    client, url = daemon.connect(), daemon.http_url
    shown = {"Authorization": f"Bearer {TOKEN}", "Host": "Proxy.test"}
    assert [web.request(f"{url}/v2/health/{p}").status for p in ("live", "ready")] == [200, 503]
    client.load(small_models.relu(), "lost")
    assert web.request(f"{url}/v2/health/ready").status == 200

    infer = f"{url}/v2/models/lost/infer"
    assert web.request(infer, X).status == web.request(f"{url}/v2").status == 401
    assert web.request(f"{url}/v1/models").json["error"]["code"] == "invalid_api_key"
    assert web.request(infer, X, shown).status == 200
    assert web.request(f"{url}/v2/repository/models/lost/unload", {}, shown).status == 403
    assert [each.name for each in client.history("lost", by="caller").totals] == ["token:web"]

    bomb = gzip.compress(bytes(50 << 20))
    for answer in (
        web.request(infer, web.tensor("x", "FP32", [100, 4], [0] * 400), shown),
        web.request(infer, b"", shown | {"Content-Length": str(10**9)}),
        web.request(infer, bomb, shown | {"Content-Encoding": "gzip"}),
    ):
        assert (answer.status, "max_request_size" in answer.json["error"]) == (413, True)


def test_a_stop_answers_the_running_call_and_is_not_ready_meanwhile(start_daemon, shared_cache):
    daemon = start_daemon(http="127.0.0.1:0", cache_dir=shared_cache)
    daemon.connect().load(small_models.relu(), "m")
    url, body = daemon.http_url, json.dumps(X).encode()
    with closing(web.connection(url)) as slow, ThreadPoolExecutor(1) as pool:
        slow.putrequest("POST", "/v2/models/m/infer")
        slow.putheader("Content-Length", len(body))
        slow.putheader("Expect", "100-continue")
        slow.endheaders()
        assert slow.sock.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 100"
        stopping = pool.submit(daemon.stop, signal.SIGTERM)
        wait_until(lambda: web.request(f"{url}/v2/health/ready").status == 503)
        wait_until(lambda: web.request(f"{url}/v2").status == 503)
        slow.send(body)
        assert slow.getresponse().status == 200
        assert stopping.result() == 0


def test_tls_with_client_certificates_and_a_renewal(start_daemon, shared_cache, tmp_path, optional):
    authority, files = optional("trustme").CA(), {}
    for name in ("tls_cert", "tls_key", "tls_client_ca"):
        files[name] = tmp_path / name
    authority.cert_pem.write_to_path(files["tls_client_ca"])

    def issue(name):
        made = authority.issue_cert("127.0.0.1", common_name=name)
        made.cert_chain_pems[0].write_to_path(files["tls_cert"])
        made.private_key_pem.write_to_path(files["tls_key"])

    def context(name=None):
        authority.configure_trust(made := ssl.create_default_context())
        if name:
            authority.issue_cert("client.test", common_name=name).configure_cert(made)
        return made

    issue("first")
    url = start_daemon(
        http="127.0.0.1:0", cache_dir=shared_cache, tls_admins="root", **files
    ).http_url
    issue("second")

    assert web.request(f"{url}/v2/health/ready", context=context()).status == 200
    unload = f"{url}/v2/repository/models/m/unload"
    statuses = [
        web.request(unload, {}, context=context(name)).status for name in (None, "web", "root")
    ]
    assert statuses == [401, 403, 404]
    with closing(web.connection(url, context())) as opened:
        opened.connect()
        assert (("commonName", "second"),) in opened.sock.getpeercert()["subject"]


def test_beyond_loopback_it_needs_what_grpc_needs():
    with pytest.raises(InvalidArgument, match="beyond loopback the daemon needs TLS"):
        checking.check(loading.load({"http": "0.0.0.0:8000"}, None), None)
    with pytest.raises(InvalidArgument, match="like http://localhost:4318"):
        checking.check(loading.load({"otlp_endpoint": "localhost:4318"}, None), None)
