"""The CUDA path on an NVIDIA GPU."""

import ctypes.util
import importlib.util
from contextlib import closing

import numpy as np
import pytest

import decoders
import inferd
import small_models
from harness import Daemon, wait_until
from traced import spans
from traffic import traffic

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]

ROW = np.array([[-1, 0, 1, 2]], np.float32)


@pytest.fixture(scope="module")
def daemon(request):
    asked_for = request.config.option.markexpr == "gpu"
    if not asked_for and not ctypes.util.find_library("cuda"):
        pytest.skip("needs an NVIDIA GPU")
    with closing(Daemon(device=["cuda:0", "cpu"])) as own:
        yield own.start()


def test_the_driver_and_nvml_describe_the_same_gpu(client):
    device = client.devices()[0]
    gpu, now = device.gpu, device.reading
    assert (device.device, device.problem, now.problem) == ("cuda:0", "", "")
    assert min(gpu.multiprocessors, gpu.l2_cache_size, gpu.shared_memory_per_block) > 0
    assert gpu.driver_version
    if now.memory_used is not None:
        assert now.memory_used + now.memory_free == pytest.approx(gpu.total_memory, rel=0.1)


def test_the_doctor_finds_no_problem(daemon):
    checks = daemon.ctl_json("doctor", env={})["checks"]
    assert [check["result"] for check in checks if check["name"] == "cuda:0"] == ["ok"]


@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
def test_minilm_agrees_with_the_cpu_and_loads_again_from_the_cache(client, minilm, name, provider):
    has_tensorrt = importlib.util.find_spec("tensorrt_libs") or ctypes.util.find_library("nvinfer")
    if provider == "tensorrt" and not has_tensorrt:
        pytest.skip("needs TensorRT 10")
    for cached in (False, True):
        model = client.load(minilm, f"{name}-{cached}", options={"provider": provider})
        assert (model.device, model.cache_hit, model.uncompiled_reason) == ("cuda:0", cached, "")
        for seed, shape in enumerate([(1, 8), (1, 8), (2, 5)]):
            ids = np.random.default_rng(seed).integers(1000, 5000, shape)
            feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
            (got,) = client.infer(model.name, feed).values()
            (expected,) = small_models.in_process(minilm, feed).values()
            np.testing.assert_allclose(got, expected, atol=2e-2)  # Both use TF32 by default.


def test_a_cuda_graph_is_captured_and_replayed_while_another_model_runs(client, name):
    client.load(small_models.relu(), "beside", device="cuda:0")
    options = {"cuda_graph": True, "dimensions": {"N": 4}}
    with traffic(lambda: client.infer("beside", {"x": ROW})["y"].tolist()) as (answers,):
        client.load(small_models.add(1), name, device="cuda:0", options=options)
        for x in (ROW[0] * step for step in range(4)):
            np.testing.assert_array_equal(client.infer(name, {"x": x})["y"], x + 1)
    assert all(answer == [[0, 0, 1, 2]] for answer in answers)


def test_a_gpu_trace_has_the_operators_and_nvmls_counters(client, name):
    client.load(small_models.relu(), name, device="cuda:0")
    with client.trace(name, cuda_gpu_trace=True) as capture:
        client.infer(name, {"x": ROW})
        wait_until(lambda: "GPU throttled" in client.pull_trace(capture.id).report().counter_peaks)
    trace = client.pull_trace(capture.id)
    assert {op.args.provider for op in spans(trace, "op")} == {"CUDAExecutionProvider"}
    assert any("launch times" in note for note in trace.report().notes)


def test_a_call_too_large_for_the_gpu_evicts_fails_and_leaves_the_engine_up(daemon, client, name):
    text = """(float[1] x, int64[1] size) => (float y) {
        wide = Expand(x, size)
        y = ReduceSum<keepdims = 0>(wide)
    }"""
    client.load(small_models.relu(), "idle", device="cuda:0")
    client.load(small_models.model(text), name, device="cuda:0")
    pid, x = daemon.engine_pid, np.ones(1, np.float32)
    with pytest.raises(inferd.ResourceExhausted):
        client.infer(name, {"x": x, "size": np.array([1 << 40])})
    wait_until(lambda: client.model("idle").state == "cold")
    assert client.infer(name, {"x": x, "size": np.array([8])})["y"] == 8
    assert daemon.engine_pid == pid


def test_a_session_keeps_its_cache_on_the_gpu_and_an_upload_serves_two_models(client, name):
    pair = decoders.load(client, name, device="cuda:0")
    client.load(decoders.encoder(), f"{name}-again", device="cuda:0")
    with client.session(decoders.CARRY) as session:
        found = list(decoders.decode(session, pair, 3))
        feed = {"audio": session.upload(decoders.AUDIO)}
        first, again = (session.infer(each, feed)["memory"] for each in (pair[0], f"{name}-again"))
        np.testing.assert_array_equal(session.read(feed["audio"]), decoders.AUDIO)
    np.testing.assert_array_equal(first, again)
    np.testing.assert_allclose(found, decoders.expected(3), atol=0.2)  # It uses TF32.
