"""The CUDA side of the daemon, with the real pynvml and cuda-bindings on a fake driver."""

import ctypes.util
import os
import re
import shutil
from contextlib import closing

import numpy as np
import pytest

import inferd
import small_models
from fake_gpus import NOT_SUPPORTED, UNKNOWN_ERROR, FakeGpus, uuid
from harness import Daemon, find, is_running, memory_of, wait_until
from inferd.types import GpuProcess
from traffic import traffic

X = {"x": np.array([1, 2], np.float32)}
GIB = 1 << 30
PLUGIN = '[providers.acme]\npackage = "fake-gpu-plugin"'


@pytest.fixture(scope="module")
def shared(fake_driver, tmp_path_factory):
    gpus = FakeGpus(fake_driver, tmp_path_factory.mktemp("gpus"))
    gpus.set(0, share=20)
    with closing(Daemon(PLUGIN, env=gpus.env, gpu_idle_timeout=0)) as daemon:
        client = daemon.start().connect()
        for device in ("cuda:0", "cuda:1", "cpu"):
            client.load(small_models.add(1), device.replace(":", ""), device=device)
        yield gpus, daemon, client


@pytest.fixture
def machine(shared):
    """A daemon on both GPUs and the CPU, with a model named after each device."""
    gpus, daemon, client = shared
    gpus.reset()
    gpus.set(0, share=20)
    wait_until(lambda: daemon.status().ready)
    return gpus, daemon, client


def devices(client):
    return {each.device: each for each in client.devices()}


def pids(daemon):
    return {engine.device: engine.pid for engine in daemon.status().engines}


def answers(client, name):
    return client.infer(name, X)["y"].tolist() == [2, 3]


def test_gpus_that_nvml_numbers_otherwise_are_matched_by_uuid(machine):
    gpus, _, client = machine
    gpus.set(1, load=75, free=3 * GIB, reasons=0x25, process=os.getpid())
    first, second, cpu = client.devices()
    assert (first.device, first.name, first.gpu.uuid) == ("cuda:0", "Board 1", uuid(1))
    assert (first.gpu.compute_capability, first.gpu.total_memory) == ("9.0", 16 * GIB)
    assert (first.gpu.l2_cache_size, first.gpu.shared_memory_per_block) == (40 << 20, 163 << 10)
    assert (first.gpu.driver_version, first.gpu.cuda_version) == ("590.1", "13.1")
    now = first.reading
    assert (now.load_percent, now.temperature_celsius, now.memory_free) == (75, 51, 3 * GIB)
    assert now.throttling == ("power cap", "temperature")
    assert now.other_processes == (GpuProcess(os.getpid(), now.other_processes[0].name, GIB),)
    assert (second.name, second.reading.load_percent) == ("Board 0", 0)
    assert second.reading.throttling == ()
    assert cpu.cpu.cores >= 1


def test_the_daemons_own_engine_is_not_another_process(machine):
    gpus, daemon, client = machine
    gpus.set(1, process=pids(daemon)["cuda:0"])
    assert devices(client)["cuda:0"].reading.other_processes == ()


def test_under_mps_the_multiprocessors_are_the_contexts_share(machine):
    assert [each.gpu.multiprocessors for each in machine[2].devices()[:2]] == [108, 20]


def test_figures_that_are_not_supported_are_absent(machine):
    gpus, daemon, client = machine
    gpus.set(1, nvmlDeviceGetPowerUsage=NOT_SUPPORTED, nvmlDeviceGetMemoryInfo=NOT_SUPPORTED)
    gpus.set(0, mig=1)
    whole, instance = (each.reading for each in client.devices()[:2])
    assert (whole.power_watts, whole.memory_free, whole.problem) == (None, None, "")
    assert (instance.load_percent, instance.temperature_celsius) == (None, 50)
    shown = daemon.ctl("devices").stdout
    assert re.search(r"now +0% busy, 51 °C\n", shown)
    assert re.search(r"now +268.* used, .* free, 50 °C, 70 W of 300 W\n", shown)


def test_auto_takes_the_gpu_with_the_most_free_memory_or_else_the_cpu(machine):
    gpus, _, client = machine
    gpus.set(1, free=GIB)
    model = client.load(small_models.add(1), "roomy")
    assert (model.device, model.provider) == ("cuda:1", "cuda")
    assert model.placement.startswith("cuda:1 has the most free memory")
    assert answers(client, "roomy")

    gpus.set(0, free=1000)
    gpus.set(1, free=1000)
    model = client.load(small_models.matmul(1024), "crowded")
    assert model.device == "cpu"
    assert re.search(r"cuda:0 has 1.* free, and the model has 4", model.placement)


def test_each_kind_of_gpu_has_its_own_cache_entry(machine):
    client = machine[2]
    assert [client.model(name).cache_hit for name in ("cuda0", "cuda1", "cpu")] == [False] * 3
    assert client.load(small_models.add(1), "again", device="cuda:1").cache_hit


def test_tensorrt_builds_an_engine_once_and_never_writes_to_its_cache_entry(machine):
    gpus, daemon, client = machine
    options = {"provider": "tensorrt", "device": "cuda:0"}
    model = client.load(small_models.add(1), "trt", options=options)
    assert (model.provider, model.uncompiled_reason) == ("tensorrt", "")
    (kept,) = find(daemon.cache_dir, "*.engine")
    written = kept.stat().st_mtime_ns
    client.unload("trt")
    assert answers(client, "trt")
    assert len(gpus.noted(1, "engines")) == 1
    assert kept.stat().st_mtime_ns == written

    assert len(find(daemon.state_dir, "*.engine")) == 1
    client.remove("trt")
    wait_until(lambda: not find(daemon.state_dir, "*.engine"))


def test_a_trace_has_each_gpus_facts_and_counters(machine):
    gpus, _, client = machine
    gpus.set(0, load=33)
    with client.trace() as capture:
        assert answers(client, "cuda1")
        wait_until(lambda: client.pull_trace(capture.id).report().counter_peaks.get("GPU load (%)"))
    trace = client.pull_trace(capture.id)
    assert trace.report().counter_peaks["GPU load (%)"] == 33
    assert trace.header.accelerators["cuda:1"]["multiprocessors"] == 20
    assert [model.device for model in trace.header.models] == ["cuda:1"]
    assert gpus.profiler_calls(0) == []


def test_a_gpu_trace_starts_and_stops_the_profiler_however_it_ends(machine):
    gpus, daemon, client = machine
    assert "nsys profile" in daemon.ctl("trace", "start", "--cuda-gpu-trace").stderr
    assert gpus.profiler_calls(0) == gpus.profiler_calls(1) == ["start"]
    with pytest.raises(inferd.InvalidArgument):
        client.infer("cuda0", {"z": X["x"]})
    client.stop_trace()
    assert gpus.profiler_calls(0) == gpus.profiler_calls(1) == ["start", "stop"]

    client.start_trace(cuda_gpu_trace=True, runs=1)
    assert answers(client, "cuda0")
    wait_until(lambda: gpus.profiler_calls(0) == gpus.profiler_calls(1) == ["start", "stop"] * 2)
    assert client.stop_trace().runs == 1


def test_if_one_gpus_profiler_does_not_start_the_others_is_stopped(machine):
    gpus, _, client = machine
    gpus.set(0, cuProfilerStart=UNKNOWN_ERROR)
    with pytest.raises(inferd.FailedPrecondition, match="cuProfilerStart failed"):
        client.start_trace(cuda_gpu_trace=True)
    assert (gpus.profiler_calls(1), gpus.profiler_calls(0)) == (["start", "stop"], [])
    assert client.status().capture is None


def test_a_profiler_that_does_not_stop_costs_no_trace(machine):
    gpus, _, client = machine
    client.start_trace(cuda_gpu_trace=True)
    gpus.set(1, cuProfilerStop=UNKNOWN_ERROR)
    assert client.stop_trace().state == "complete"
    assert gpus.profiler_calls(0) == ["start", "stop"]


def test_a_fatal_error_restarts_that_engine_alone(machine):
    gpus, daemon, client = machine
    before = pids(daemon)
    gpus.set(1, fault=1)
    assert answers(client, "cuda0")
    assert [device for device, pid in pids(daemon).items() if pid != before[device]] == ["cuda:0"]
    assert "ILLEGAL_ADDRESS" in daemon.logs("fatal CUDA error")[-1]["reason"]


def test_out_of_memory_evicts_idle_models_and_tries_once_more(machine):
    gpus, daemon, client = machine
    before = pids(daemon)
    client.load(small_models.add(1), "idle", device="cuda:0")
    assert answers(client, "cuda0")
    gpus.set(1, room=1)
    assert answers(client, "cuda0")
    wait_until(lambda: client.model("idle").state == "cold")
    assert answers(client, "idle")  # This time it is a load that finds no room.
    wait_until(lambda: client.model("cuda0").state == "cold")

    gpus.set(1, room=0)
    with pytest.raises(inferd.ResourceExhausted, match="out of memory"):
        client.infer("idle", X)
    assert pids(daemon) == before


def test_a_lost_gpu_is_reported_and_passed_over_until_it_is_back(machine):
    gpus, daemon, client = machine
    assert answers(client, "cuda0")
    gpus.set(1, lost=1, fault=1)
    with pytest.raises(inferd.FailedPrecondition, match="cannot use cuda:0: CUDA sees no such GPU"):
        client.infer("cuda0", X)
    lost = devices(client)["cuda:0"]
    assert "no such GPU" in lost.problem
    assert "lost" in lost.reading.problem
    assert client.load(small_models.add(1), "meanwhile").device == "cuda:1"
    with client.trace():
        assert answers(daemon.connect(), "meanwhile")

    gpus.set(1, lost=0)
    wait_until(lambda: not devices(client)["cuda:0"].problem)
    assert answers(client, "cuda0")


def test_a_gpu_trace_is_stopped_with_the_daemon_and_sees_only_visible_gpus(start_daemon, gpus):
    env = gpus.env | {"CUDA_VISIBLE_DEVICES": f"GPU-{uuid(0)}"}
    daemon = start_daemon(env=env, device="cuda:0")
    client = daemon.connect()
    assert [(each.device, each.name) for each in client.devices()] == [("cuda:0", "Board 0")]
    with pytest.raises(inferd.FailedPrecondition, match="add `--device cuda:1`"):
        client.load(small_models.add(1), "m", device="cuda:1")
    client.start_trace(cuda_gpu_trace=True)
    assert daemon.stop() == 0
    assert (gpus.profiler_calls(0), gpus.profiler_calls(1)) == (["start", "stop"], [])


def test_gpus_that_cannot_be_used_are_left_out_with_the_reason(start_daemon, gpus):
    gpus.set(1, share=0)
    gpus.set(0, cuda=12040)
    client = start_daemon(env=gpus.env).connect()
    found = devices(client)
    assert "has no multiprocessors" in found["cuda:0"].problem
    assert "supports CUDA 12.4, and onnxruntime-gpu needs 13" in found["cuda:1"].problem

    gpus.reset()
    assert client.load(small_models.add(1), "named", device="cuda:0").device == "cuda:0"
    assert client.load(small_models.add(1), "placed").device == "cuda:0"


def test_cuda_without_its_provider_fails_and_names_what_is_missing(start_daemon, gpus):
    import onnxruntime

    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("onnxruntime-gpu is installed")
    client = start_daemon(env=gpus.driver | {"CUDA_VISIBLE_DEVICES": "1"}).connect()
    missing = "comes with onnxruntime-gpu; `inferd-install-cuda`"
    with pytest.raises(inferd.FailedPrecondition, match=missing):
        client.load(small_models.add(1), "m", device="cuda:0")
    with pytest.raises(inferd.FailedPrecondition, match=missing):
        client.start_trace(cuda_gpu_trace=True)
    assert client.models() == client.traces() == []
    model = client.load(small_models.add(1), "m")
    assert model.device == "cpu"
    assert missing in model.placement


def test_an_upload_that_one_model_moved_to_the_gpu_serves_another(machine, name):
    _, _, client = machine
    client.load(small_models.add(2), name, device="cuda:0")
    with client.session() as session:
        session.pin("cuda0")
        x = session.upload(X["x"])
        assert [session.infer(each, {"x": x})["y"][0] for each in ("cuda0", name)] == [2, 3]
    client.remove(name)


def test_a_gpu_is_not_used_without_cudnn(start_daemon, fake_driver, tmp_path, gpus):
    if ctypes.util.find_library("cudnn"):
        pytest.skip("the system has cuDNN")
    libraries = shutil.copytree(fake_driver, tmp_path / "lib", ignore=lambda *_: ["libcudnn.so.9"])
    daemon = start_daemon(env=gpus.env | {"LD_LIBRARY_PATH": libraries})
    assert "libcudnn.so.9 is missing" in devices(daemon.connect())["cuda:0"].problem


@pytest.mark.parametrize(
    "words",
    [
        "CUBLAS failure 3: the resource allocation failed",
        "CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED",
        "CUDNN failure 4005: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "Memory allocation failed. Size=825294864",
        "Error Code 2: OutOfMemory (Requested size was 8589934592 bytes.)",
        "VK_ERROR_OUT_OF_DEVICE_MEMORY",
    ],
)
def test_each_librarys_words_for_a_lack_of_memory_lead_to_an_eviction(machine, words):
    gpus, _, client = machine
    client.load(small_models.add(1), "idle", device="cuda:0")
    assert answers(client, "cuda0")
    gpus.set(1, room=1, shortage=words)
    assert answers(client, "cuda0")
    wait_until(lambda: client.model("idle").state == "cold")


@pytest.mark.parametrize(
    ("rounding", "use_tf32", "batches"), [(3e-4, "1", True), (3e-4, "0", False), (2e-2, "1", False)]
)
def test_a_probe_allows_the_rounding_of_tf32_and_no_more(machine, rounding, use_tf32, batches):
    gpus, _, client = machine
    gpus.set(1, rounding=rounding)
    options = {"device": "cuda:0", "provider_options": {"use_tf32": use_tf32}}
    model = client.load(small_models.matmul(8, seed=int(1 / rounding)), "rounded", options=options)
    assert model.batching.enabled == batches, model.batching.reason


def test_a_decoders_memory_is_linear_in_its_cache(machine, name):
    _, daemon, client = machine
    text = """(float[T,4096] past, float[1,4096] row) => (float[U,4096] present) {
        present = Concat<axis = 0>(past, row)
    }"""
    client.load(small_models.model(text), name, device="cuda:0")
    row, pid = np.ones((1, 4096), np.float32), pids(daemon)["cuda:0"]
    before = memory_of(pid)
    with client.session({"present": "past"}) as session:
        session.infer(name, {"past": row, "row": row})
        for _ in range(300):
            session.infer(name, {"row": row})
        assert memory_of(pid) - before < 10 * 300 * row.nbytes  # The sum of all sizes is 150 times.
    client.remove(name)


def test_a_plugin_for_a_gpu_runs_in_that_gpus_engine_and_budget(machine, name):
    _, daemon, client = machine

    def used():
        return {engine.device: engine.memory_used for engine in daemon.status().engines}

    before = used()
    model = client.load(small_models.add(1), name, options={"provider": "acme"})
    assert (model.device, model.provider) == ("cuda:0", "acme")
    assert answers(client, name)
    assert used() == before | {"cuda:0": before["cuda:0"] + model.memory}
    with pytest.raises(inferd.InvalidArgument, match="'acme' runs on cuda, and not on cpu"):
        client.load(small_models.add(1), name, device="cpu", options={"provider": "acme"})
    client.remove(name)


def test_large_tensors_go_through_pinned_memory_which_is_reused_and_then_freed(machine, name):
    gpus, _, client = machine
    text = """(float[N,100000] x) => (float[N,100000] y, float[N,1] top) {
        y = Neg(x)  top = ReduceMax(x, one)
    }"""
    client.load(small_models.model(text, {"one": [1]}), name, device="cuda:0")

    def call():
        x = np.random.default_rng().random((1, 100_000), np.float32)
        out = client.infer(name, {"x": x})
        assert np.array_equal(out["y"], -x)
        assert out["top"] == x.max()

    for _ in range(5):
        call()
    assert gpus.noted(1, "pinned").count("taken") <= 2
    assert len(gpus.noted(1, "copies")) >= 5 * 3

    def largest_batch():
        (usage,) = (each for each in client.usage().versions if each.model == name)
        return max(usage.batch_size.bounds)

    with traffic(*[call] * 8):
        wait_until(lambda: largest_batch() > 1)
    wait_until(lambda: (noted := gpus.noted(1, "pinned")).count("taken") == noted.count("freed"))

    gpus.set(1, cuMemHostAlloc=2)  # With no pinned memory to be had, ordinary memory serves.
    call()
    client.remove(name)


def test_a_gpus_engine_runs_only_while_it_is_needed(start_daemon, gpus):
    daemon = start_daemon(env=gpus.env, gpu_idle_timeout="300ms")
    client = daemon.connect()

    def running():
        status = daemon.status()
        assert status.ready
        assert [each.restarts for each in status.engines] == [0, 0, 0]
        return [each.device for each in status.engines if each.pid or not each.idle]

    assert running() == ["cpu"]
    assert "cuda:0, onnxruntime" in (shown := daemon.ctl("status").stdout)
    assert "profiler, idle, 0 restarts" in shown
    capture = client.start_trace()
    client.load(small_models.add(1), "small", device="cpu")
    assert answers(client, "small")
    assert client.sessions() == []
    assert [each.problem for each in client.devices()] == [""] * 3
    assert len(daemon.logs("engine started")) == 3

    assert client.load(small_models.add(1), "m").device == "cuda:0"
    assert len(daemon.logs("engine started")) == 4
    for caller in (client, daemon.connect("grpc")):
        assert answers(client, "m")
        assert answers(caller, "m")
        pid = pids(daemon)["cuda:0"]
        client.unload("m")
        wait_until(lambda: running() == ["cpu"] and not is_running(pid))  # noqa: B023
    assert client.stop_trace().runs == 5
    assert client.pull_trace(capture.id).header.complete

    with client.session() as session:  # It holds a tensor, and no model.
        x = session.upload(X["x"])
        wait_until(lambda: client.sessions()[0].idle > 1.2)
        assert session.infer("m", {"x": x})["y"].tolist() == [2, 3]
    assert not daemon.logs("the engine died")


def test_a_gpu_that_is_lost_while_idle_is_reported_when_it_is_needed(start_daemon, gpus):
    daemon = start_daemon(env=gpus.env, device="cuda:0")
    client = daemon.connect()
    gpus.set(1, lost=1)
    with pytest.raises(inferd.FailedPrecondition, match="cannot use cuda:0: CUDA sees no such GPU"):
        client.load(small_models.add(1), "m")
    assert not daemon.status().ready
    gpus.set(1, lost=0)
    wait_until(lambda: daemon.status().ready)
    client.load(small_models.add(1), "m")
    assert answers(client, "m")
