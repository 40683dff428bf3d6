"""The compiler that stands behind every load."""

import hashlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import numpy as np
import onnx
import pytest

import inferd
import small_models
from harness import Daemon, is_running, wait_until
from inferd.v1 import blobs_pb2, blobs_pb2_grpc, models_pb2, models_pb2_grpc
from processes import children

ONE = {"x": np.ones(1, np.float32)}


def slow_to_compile(seed):
    """Constant folding has to multiply large matrices for many seconds."""
    steps = "\n".join(f"m{i + 1} = MatMul(m{i}, m0)" for i in range(300))
    return small_models.model(
        f"""(float[1] x) => (float[1] y) {{
            m0 = ConstantOfShape<value = float[1] {{0.0005}}>(shape)
            {steps}
            top = ReduceMax<keepdims = 0>(m300)
            shifted = Add(x, k)
            y = Add(shifted, top)
        }}""",
        {"shape": np.array([2000, 2000]), "k": np.float32(seed)},
    )


def with_external_data(folder, location="weights.bin", size=64):
    model = onnx.load_from_string(small_models.matmul(size, seed=3))
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location=location)
    return folder / "model.onnx"


def test_outputs_are_bit_identical_to_the_source_models(client, minilm):
    tokens = np.random.default_rng(0).integers(1000, 30000, (2, 24))
    feed = {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "token_type_ids": tokens * 0}
    model = client.load(minilm, "identical")

    got = client.infer("identical", feed)["last_hidden_state"]

    assert not model.uncompiled_reason
    assert got.tobytes() == small_models.in_process(minilm, feed)["last_hidden_state"].tobytes()


def test_prepacked_weights_of_an_odd_size_are_aligned_for_the_kernels(client, name):
    client.load(small_models.shifts(1, 33), name)
    x = np.arange(8 * 33, dtype=np.float32).reshape(8, 33)

    assert np.array_equal(client.infer(name, {"x": x})["y"], np.roll(x, 1, axis=1))


def test_weights_are_mapped_from_the_cache(daemon, client, name):
    client.load(small_models.matmul(256, seed=11), name)
    folder = daemon.cache_dir / "v1" / client.cache_entries()[0].key

    with open(f"/proc/{daemon.engine_pid}/maps") as maps:  # noqa: PTH123
        assert f"{folder}/model.onnx.data" in maps.read()


def test_a_load_reports_its_stages(client, name):
    stages = []

    client.load(small_models.add(101), name, progress=lambda event: stages.append(event.stage))

    assert stages == ["sending", "waiting for the compiler", "compiling", "checking", "loading"]


def test_the_same_bytes_at_two_paths_compile_once(daemon, client, tmp_path):
    for stem in ("first", "second"):
        (tmp_path / f"{stem}.onnx").write_bytes(small_models.add(102))
    before = len(daemon.logs("model compiled"))

    hits = [client.load(tmp_path / f"{stem}.onnx").cache_hit for stem in ("first", "second")]

    assert hits == [False, True]
    assert len(daemon.logs("model compiled")) == before + 1


def test_new_content_in_the_same_file_gives_new_results(client, tmp_path, name):
    answers = []
    for amount in (1, 2):
        (path := tmp_path / "model.onnx").write_bytes(small_models.add(amount))
        os.utime(path, (0, 0))
        client.load(path, name)
        answers.append(client.infer(name, ONE)["y"][0])

    assert answers == [2, 3]


def test_concurrent_loads_share_one_compile(daemon, client):
    source, before = small_models.matmul(1024, seed=12), len(daemon.logs("model compiled"))

    with ThreadPoolExecutor(6) as pool:
        models = list(pool.map(lambda n: client.load(source, f"shared-{n}"), range(6)))

    assert [model.state for model in models] == ["warm"] * 6
    assert len(daemon.logs("model compiled")) == before + 1


@pytest.fixture(scope="module")
def own_daemon():
    """It has one compiler at most, which a test may kill, and hardly any room in its cache."""
    with closing(Daemon(cache_size="100kB")) as own:
        yield own.start()


@pytest.fixture
def empty_daemon(own_daemon):
    yield own_daemon
    client = own_daemon.connect()
    for model in client.models():
        client.remove(model.name)


def test_giving_up_on_a_load_kills_its_compiler(empty_daemon):
    daemon = empty_daemon
    client, compilers = daemon.connect(), []

    def give_up(event):
        if event.stage == "compiling":
            compilers.extend(children(daemon.process.pid, "inferd_daemon.compiler"))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        client.load(slow_to_compile(1), "slow", progress=give_up)

    assert len(compilers) == 1
    wait_until(lambda: not is_running(compilers[0]), timeout=4)
    wait_until(lambda: not list((daemon.cache_dir / "partial").iterdir()))
    assert client.models() == []


def test_a_compilers_crash_fails_only_that_load(empty_daemon):
    daemon = empty_daemon
    client = daemon.connect()
    client.load(small_models.add(1), "bystander")

    def kill(event):
        if event.stage == "compiling":
            os.kill(*children(daemon.process.pid, "inferd_daemon.compiler"), signal.SIGKILL)

    with pytest.raises(inferd.LoadFailed, match="the compiler was killed by signal 9"):
        client.load(slow_to_compile(2), "slow", progress=kill)

    assert client.infer("bystander", ONE)["y"] == 2
    assert client.load(small_models.add(2), "next").state == "warm"
    assert client.status().engines[0].restarts == 0


def test_a_model_that_crashes_constant_folding_is_refused(client, name):
    crashing = small_models.model(
        "(int32[1] x) => (int32[1] y) { q = Div(a, b) y = Add(x, q) }", small_models.FATAL
    )

    with pytest.raises(inferd.LoadFailed, match="Floating point exception"):
        client.load(crashing, name)


def test_a_model_and_its_weights_may_be_links_into_different_folders(client, tmp_path, name):
    real = with_external_data(tmp_path / "real")
    feed = {"x": np.ones((1, 64), np.float32)}
    expected = small_models.in_process(real, feed)["y"]
    for folder in ("a", "b", "links"):
        (tmp_path / folder).mkdir()
    (tmp_path / "links/model.onnx").symlink_to(real.rename(tmp_path / "a/1"))
    (tmp_path / "links/weights.bin").symlink_to(
        (real.parent / "weights.bin").rename(tmp_path / "b/2")
    )

    client.load(tmp_path / "links/model.onnx", name)

    np.testing.assert_array_equal(client.infer(name, feed)["y"], expected)


def test_new_weights_under_the_same_graph_give_new_results(client, tmp_path, name):
    path, feed = with_external_data(tmp_path), {"x": np.ones((1, 64), np.float32)}
    client.load(path, name)
    (tmp_path / "weights.bin").write_bytes(np.ones((64, 64), np.float32).tobytes())

    assert not client.load(path, name).cache_hit
    assert (client.infer(name, feed)["y"] == 64).all()


def test_a_load_outlasts_the_removal_of_a_model_that_shares_a_file(daemon, client, tmp_path, name):
    path, other = with_external_data(tmp_path, "shared.bin"), daemon.connect()
    other.load(path, "sharer")
    (tmp_path / "shared.bin").write_bytes(np.full((64, 64), 2, np.float32).tobytes())
    pending = ["sharer"]

    client.load(path, name, progress=lambda _: pending and other.remove(pending.pop()))

    assert (client.infer(name, {"x": np.ones((1, 64), np.float32)})["y"] == 128).all()


@pytest.mark.parametrize("location", ["../outside", "/ABSOLUTE", "sub/../../outside", "unsent"])
def test_an_uploaded_model_reads_nothing_outside_its_files(daemon, tmp_path, location):
    model = onnx.load(with_external_data(tmp_path), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.replace(
        "/ABSOLUTE", str(tmp_path / "weights.bin")
    )
    (daemon.state_dir / "scratch/sources/outside").write_bytes(bytes(64 * 64 * 4))
    data = model.SerializeToString()
    file = blobs_pb2.File(name="m.onnx", digest=hashlib.sha256(data).hexdigest(), size=len(data))

    with grpc.insecure_channel(daemon.address) as channel:
        upload = blobs_pb2.UploadBlobRequest(digest=file.digest, size=file.size, chunk=data)
        blobs_pb2_grpc.BlobServiceStub(channel).UploadBlob(iter([upload]))
        request = models_pb2.LoadModelRequest(name="escape", files=[file])
        with pytest.raises(
            grpc.RpcError, match=r"outside its folder|was not sent with it"
        ) as caught:
            list(models_pb2_grpc.ModelServiceStub(channel).LoadModel(request))

    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_model_that_cannot_be_saved_is_served_from_source(empty_daemon):
    daemon = empty_daemon
    client, source = daemon.connect(), small_models.matmul(256)
    feed = {"x": np.ones((1, 256), np.float32)}

    client.load(source, "large")

    assert (
        client.infer("large", feed)["y"].tobytes()
        == small_models.in_process(source, feed)["y"].tobytes()
    )
    assert "cache_size is 100.0 kB" in daemon.ctl("model", "show", "large").stdout
    assert client.cache_entries() == []


def test_weights_that_cannot_be_saved_prepacked_are_saved_plain(client, name):
    random = np.random.default_rng(0)
    source = small_models.model(
        """(int8[1,32,8,8] x) => (int8[1,32,8,8] y) {
            h = QLinearConv<pads = [1, 1, 1, 1]>(x, s, z, v, s, z, s, z)
            y = QLinearConv<pads = [1, 1, 1, 1]>(h, s, z, w, s, z, s, z)
        }""",
        {"s": np.float32(0.01), "z": np.int8(0)}
        | {each: random.integers(-9, 9, (32, 32, 3, 3), np.int8) for each in "vw"},
    )
    feed = {"x": random.integers(-99, 99, (1, 32, 8, 8), np.int8)}

    assert not client.load(source, name).uncompiled_reason
    assert (client.infer(name, feed)["y"] == small_models.in_process(source, feed)["y"]).all()


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_model_over_2_gb_is_compiled_and_served(start_daemon, tmp_path):
    size, layers = 8192, 9
    steps = " ".join(f"h{i + 1} = MatMul(h{i}, w{i})" for i in range(layers))
    model = onnx.load_from_string(
        small_models.model(f"(float[1,{size}] h0) => (float[1,{size}] h{layers}) {{ {steps} }}")
    )
    for i in range(layers):
        (np.eye(size, dtype=np.float32) * (i + 1)).tofile(tmp_path / f"w{i}")
        weights = model.graph.initializer.add(name=f"w{i}", data_type=1, dims=[size, size])
        weights.data_location = onnx.TensorProto.EXTERNAL
        weights.external_data.add(key="location", value=f"w{i}")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    client, feed = start_daemon().connect(), {"h0": np.ones((1, size), np.float32)}

    loaded = client.load(tmp_path / "model.onnx", "huge")

    assert loaded.size > 2**31
    assert not loaded.uncompiled_reason
    assert (client.infer("huge", feed)[f"h{layers}"] == 362880).all()
    with pytest.raises(inferd.LoadFailed, match="at most 2 GB"):
        client.compile_to_bytes(tmp_path / "model.onnx")
    client.compile(tmp_path / "model.onnx", tmp_path / "out.onnx", external_threshold="1kB")
    assert (tmp_path / "out.onnx.data").stat().st_size > 2**31
