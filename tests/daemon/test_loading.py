"""Getting a model to the daemon, and what the daemon then remembers."""

import hashlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import numpy as np
import onnx
import pytest

import inferd
import small_models
from harness import wait_until
from inferd.sources import hub
from inferd.v1 import blobs_pb2, blobs_pb2_grpc
from processes import children, paused
from traffic import X, relu_traffic

ROW = {"x": np.ones((1, 32), np.float32)}


def save_with_external_data(model, path, location="weights.bin"):
    (path.parent / location).parent.mkdir(parents=True, exist_ok=True)
    proto = onnx.load_from_string(model)
    onnx.save(proto, path, save_as_external_data=True, location=location, size_threshold=0)
    return path


def assert_serves(client, name, model):
    expected = small_models.in_process(model, ROW)["y"]
    np.testing.assert_allclose(client.infer(name, ROW)["y"], expected, rtol=1e-5, atol=1e-5)


def bytes_sent(client, source, name):
    steps = []
    client.load(source, name, progress=steps.append)
    return max((step.done for step in steps if step.stage == "sending"), default=0)


def test_a_file_is_served_under_its_own_name(either_client, tmp_path):
    (path := tmp_path / "my relu (final).onnx").write_bytes(small_models.relu())
    model = either_client.load(path)
    assert (model.name, model.state, model.device) == ("my-relu-final", "warm", "cpu")
    assert [(spec.name, spec.describe()) for spec in model.inputs] == [("x", "float32[batch,4]")]
    assert model.source == str(path)
    assert either_client.infer(model.name, X)["y"].tolist() == [[0, 0, 1, 2]]
    either_client.remove(model.name)


@pytest.mark.parametrize(
    "files", [["net.onnx"], ["onnx/model.onnx", "onnx/small.onnx"], ["net.onnx", "._net.onnx"]]
)
def test_a_folder_is_searched_for_its_model(client, tmp_path, files):
    for file in files:
        (path := tmp_path / "in-a-folder" / file).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(small_models.relu() if file == files[0] else b"not this one")
    model = client.load(tmp_path / "in-a-folder")
    assert (model.name, model.source) == ("in-a-folder", str(tmp_path / "in-a-folder" / files[0]))
    client.remove(model.name)


def test_a_folder_with_no_model_or_with_several_is_explained(client, tmp_path):
    with pytest.raises(inferd.NotFound, match=r"no \.onnx file in"):
        client.load(tmp_path)
    for file in ("a.onnx", "b.onnx"):
        (tmp_path / file).write_bytes(small_models.relu())
    with pytest.raises(inferd.InvalidArgument, match=r"name one of a\.onnx, b\.onnx"):
        client.load(tmp_path)


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("absent.onnx", inferd.NotFound, r"no file or folder at /.*/absent\.onnx"),
        ("~nobody-at-all/model.onnx", inferd.NotFound, "no file or folder at"),
        ("x" * 300, inferd.InvalidArgument, "too long"),
        ("", inferd.InvalidArgument, "not a file, a folder or hf://"),
        ("a\0b", inferd.InvalidArgument, "not a file, a folder or hf://"),
        ("s3://bucket/model.onnx", inferd.InvalidArgument, "not a file, a folder or hf://"),
        ("https://huggingface.co/a/b/tree/main", inferd.InvalidArgument, r"write hf://a/b\["),
        ("hf://owner", inferd.InvalidArgument, "write hf://OWNER/REPO"),
        ("/dev/null", inferd.InvalidArgument, "not a regular file"),
        (b"", inferd.LoadFailed, "is empty"),
        (onnx.ModelProto(), inferd.InvalidArgument, "not ModelProto"),
    ],
    ids=lambda value: value.__name__ if isinstance(value, type) else repr(value)[:20],
)
def test_a_source_that_is_no_model_is_explained(client, source, error, message):
    with pytest.raises(error, match=message):
        client.load(source)


@pytest.mark.parametrize("location", ["weights.bin", "data/weights.bin"])
def test_external_data_travels_with_the_model(either_client, tmp_path, name, location):
    model = small_models.matmul(32, seed=101)
    either_client.load(save_with_external_data(model, tmp_path / "m.onnx", location), name)
    shutil.rmtree(tmp_path)
    assert_serves(either_client, name, model)


def test_external_data_that_cannot_be_found_is_named(client, tmp_path):
    path = save_with_external_data(small_models.matmul(32), tmp_path / "m.onnx")
    with pytest.raises(inferd.InvalidArgument, match=r"weights\.bin, so give it as a file"):
        client.load(path.read_bytes())
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(inferd.NotFound, match=r"keeps data in weights\.bin"):
        client.load(path)


def test_content_is_sent_once_whatever_it_is_called(client, tmp_path, name):
    (path := tmp_path / "copy.onnx").write_bytes(model := small_models.matmul(32, seed=102))
    assert bytes_sent(client, model, name) == len(model)
    assert bytes_sent(client, path, f"{name}-copy") == 0
    assert_serves(client, f"{name}-copy", model)


def test_a_model_comes_from_the_hub(client, download):
    download(url := "hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx")
    model = client.load(url)
    assert (model.name, model.source) == ("all-MiniLM-L6-v2_quantized", url)
    feed = {spec.name: np.ones((1, 8), np.int64) for spec in model.inputs}
    assert client.infer(model.name, feed)["last_hidden_state"].shape == (1, 8, 384)
    client.remove(model.name)


@pytest.mark.parametrize(("status", "words"), [(404, "has no file"), (403, "refuses")])
def test_a_file_that_a_mirror_of_the_hub_does_not_give_is_not_found(
    daemon, tmp_path, status, words
):
    class Empty(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(status)

    with HTTPServer(("127.0.0.1", 0), Empty) as mirror:
        threading.Thread(target=mirror.serve_forever, args=(0.01,), daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{mirror.server_port}", "HF_HUB_CACHE": tmp_path}
        failed = daemon.ctl("model", "load", "hf://owner/repository/m.onnx", env=env, status=1)
        mirror.shutdown()

    assert f"the hub {words} hf://owner/repository/m.onnx" in failed.stderr


def test_offline_a_cached_hub_model_loads_with_its_external_data(daemon, client, tmp_path, name):
    repository, commit = tmp_path / "models--owner--repository", "0" * 40
    model = small_models.matmul(32, seed=103)
    save_with_external_data(model, repository / "snapshots" / commit / "onnx" / "model.onnx")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    env = {"HF_HUB_CACHE": tmp_path, "HF_HUB_OFFLINE": 1}
    daemon.ctl("model", "load", "hf://owner/repository/onnx/model.onnx", "--name", name, env=env)
    assert_serves(client, name, model)
    failed = daemon.ctl("model", "load", "hf://owner/other/model.onnx", env=env, status=1)
    assert "cannot download hf://owner/other/model.onnx" in failed.stderr


@pytest.mark.parametrize(
    "bad", ["../x", "", "a/b", ".hidden", "-flag", "a b", "é", "m\n", "x" * 129]
)
def test_a_bad_name_is_refused_with_the_rule(client, bad):
    with pytest.raises(inferd.InvalidArgument, match="a name is 1 to 128 letters, digits"):
        client.load(small_models.relu(), bad)
    with pytest.raises(inferd.InvalidArgument, match="a name is 1 to 128 letters, digits"):
        client.remove(bad)  # Which only the daemon checks.


@pytest.mark.parametrize(
    "broken",
    [
        b"this is no model",
        small_models.matmul(32)[:2000],
        small_models.model("(float[N] x) => (float[N] y) { y = NoSuchOperator(x) }"),
    ],
    ids=["text", "truncated", "unknown operator"],
)
def test_a_broken_model_gives_the_same_error_twice(daemon, client, name, broken):
    messages = []
    for _ in range(2):
        with pytest.raises(inferd.LoadFailed) as failure:
            client.load(broken, name)
        messages.append(str(failure.value))
    assert messages[0] == messages[1]
    assert str(daemon.folder) not in messages[0]
    assert name not in [model.name for model in client.models()]
    assert client.load(small_models.relu(), name).version == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"\x14\0\0\0ORTM" + bytes(40), "Invalid ORT format model"),
        (small_models.model("(float x) => (float x) {}", ir_version=99), "onnx: Unsupported model"),
    ],
    ids=["ORT", "newer"],
)
def test_a_model_in_another_format_is_explained(client, name, source, message):
    with pytest.raises(inferd.LoadFailed, match=message):
        client.load(source, name)


def test_a_files_name_need_not_be_utf_8(client, tmp_path):
    (path := tmp_path / "caf\udce9-noir.onnx").write_bytes(small_models.relu())

    assert client.load(path).name == "caf--noir"


def test_a_load_in_progress_stalls_no_call_to_another_model(daemon, client, name):
    client.load(small_models.matmul(32, seed=104), f"{name}-slow")  # So that a compiler is there.
    client.load(small_models.relu(), name)
    stages, model = [], small_models.matmul(32, seed=105)
    with ThreadPoolExecutor() as pool, ExitStack() as pauses:
        for compiler in children(daemon.process.pid, ".compiler"):
            pauses.enter_context(paused(compiler))
        load = pool.submit(client.load, model, f"{name}-slow", progress=stages.append)
        wait_until(lambda: any(step.stage == "waiting for the compiler" for step in stages))
        with relu_traffic(name, client, daemon.connect("grpc")):
            client.unload(name)
            client.infer(name, X)
        assert not load.done()
    assert load.result().state == "warm"


def test_after_an_unload_the_next_call_loads_it_again(either_client, name):
    either_client.load(model := small_models.matmul(32), name)
    for _ in range(2):
        either_client.unload(name)
        assert either_client.model(name).state == "cold"
    assert_serves(either_client, name, model)
    wait_until(lambda: either_client.model(name).state == "warm")


def test_unloading_under_load_fails_no_call(daemon, client, name):
    client.load(small_models.relu(), name)
    with relu_traffic(name, client, client, daemon.connect("grpc")) as traffic:
        for _ in range(10):
            client.unload(name)
            traffic.advance(1)


def test_a_removed_model_is_gone_and_its_twin_is_not(either_client, name):
    client, twin = either_client, f"{name}-twin"
    model = small_models.matmul(32, seed=106)
    client.load(model, name)
    client.load(model, twin)
    client.infer(name, ROW)
    client.remove(name)
    for call in (client.model, client.unload, client.remove, lambda name: client.infer(name, ROW)):
        with pytest.raises(inferd.NotFound, match=f"there is no model '{name}'"):
            call(name)
    client.unload(twin)
    assert_serves(client, twin, model)
    client.remove(twin)


def test_models_are_remembered_across_a_restart_with_no_source_and_no_cache(start_daemon, tmp_path):
    daemon, model = start_daemon(), small_models.matmul(32)
    client = daemon.connect()
    before = client.load(save_with_external_data(model, tmp_path / "kept.onnx"))
    client.remove(client.load(small_models.relu()).name)
    shutil.rmtree(tmp_path)
    daemon.stop()
    shutil.rmtree(daemon.cache_dir)
    daemon.start()
    (after,) = client.models()
    assert (after.name, after.digest, after.inputs) == ("kept", before.digest, before.inputs)
    assert_serves(client, "kept", model)


@pytest.mark.parametrize(
    ("written", "revision"),
    [("", None), ("@v1", "v1"), ("@refs/pr/1", "refs/pr/1"), ("@a%2Fb", "a/b")],
)
def test_a_revision_on_the_hub_may_have_slashes(written, revision):
    assert hub.locate(f"hf://a/b{written}/onnx/m.onnx") == ("a/b", revision, "onnx/m.onnx")


def test_an_upload_that_does_not_match_its_digest_is_refused(daemon):
    head = blobs_pb2.UploadBlobRequest(digest=hashlib.sha256(b"right").hexdigest(), size=5)
    with grpc.insecure_channel(daemon.address) as channel:
        blobs = blobs_pb2_grpc.BlobServiceStub(channel)
        with pytest.raises(grpc.RpcError):
            blobs.UploadBlob(iter([head, blobs_pb2.UploadBlobRequest(chunk=b"wrong")]))
        asked = blobs_pb2.FindMissingBlobsRequest(digests=[head.digest])
        assert blobs.FindMissingBlobs(asked).digests == [head.digest]
