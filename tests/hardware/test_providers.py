"""What each provider must do on its device. The most telling tests are first, in case time ends."""

import json
import os
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import gpu_kit
import inferd
import small_models
from gpu_kit import models
from gpu_kit.models import assert_close, on_cpu
from gpu_kit.results import SOFTWARE
from harness import BIN, wait_until
from traced import spans
from traffic import traffic

MIB = 1 << 20
KINDS = {
    # An image of this size is large enough for the driver's copies, and a batch for pinned memory.
    "convolutional": (partial(models.convolutional, side=160), partial(models.images, side=160)),
    "encoder": (models.encoder, models.sentences),
    "quantized": (models.quantized, models.rows),
}
NEGATE = models.build("(float[N] x) => (float[N] y) { y = Neg(x) }")
ROW = np.array([-1, 0, 1, 2], np.float32)
SPREAD = models.build("""(float[1] x, int64[1] size) => (float y) {
    wide = Expand(x, size)
    y = ReduceMax<keepdims = 0>(wide)
}""")
"""It needs four bytes of the device for each of `size`."""
MIXED = models.build("""(float[N,2,2] x) => (float[N] y) {
    a = Relu(x)
    [determinant] b = Det(a)
    y = Neg(b)
}""")
"""Only the CPU has a kernel for Det."""


def negates(client, name, x=ROW):
    return np.array_equal(client.infer(name, {"x": x})["y"], -x)


def spread(client, size):
    return client.infer("m", {"x": ROW[-1:], "size": np.array([size])})["y"]


def decode(session, steps):
    for step in range(steps):
        feed = {"token": np.array([step * 7 % models.WORDS])}
        yield feed, session.infer("m", feed | ({} if step else models.EMPTY))["y"]


@pytest.mark.parametrize("kind", KINDS)
def test_answers_agree_with_the_cpus(part, daemon, client, load, kind):
    build, make_feed = KINDS[kind]
    int8 = {"trt_int8_enable": "True"} if (part.provider, kind) == ("tensorrt", "quantized") else {}
    model, reference = load(client, build(), provider_options=int8), on_cpu(build())
    assert not [node for node in model.cpu_nodes if "Conv" in node or "MatMul" in node]
    feeds = [make_feed(batch, seed) for seed, batch in enumerate([1, 1, 3])]
    if kind == "encoder":
        feeds.append(make_feed(2, length=5))
    for feed in feeds:
        for caller in (client, daemon.connect("grpc")):
            assert_close(caller.infer("m", feed)["y"], reference(feed)["y"])


@pytest.mark.parametrize("kind", ["convolutional", "encoder"])
def test_waiting_calls_are_batched_and_each_gets_its_own_answer(part, client, load, kind):
    build, make_feed = KINDS[kind]
    mode = "on" if part.provider == "tensorrt" else "auto"  # It builds again for a new shape.
    batching = load(client, build(), kind, batching=mode, max_batch=3).batching
    reference = on_cpu(build())
    assert batching.enabled, batching.reason
    feeds = [make_feed(seed=seed) for seed in range(48)]

    def is_batched():
        for feed, outputs in zip(feeds, client.infer_many(kind, feeds), strict=True):
            assert_close(outputs["y"], reference(feed)["y"])
        (sizes,) = (each.batch_size for each in client.usage().versions if each.model == kind)
        return sizes.total > sizes.count

    wait_until(is_batched)


def test_a_session_carries_a_growing_cache(part, client, load):
    ranges = {}
    if part.provider == "tensorrt":  # Or it would build again for each length.
        for bound, length in {"min": 0, "opt": 8, "max": 512}.items():
            shapes = (f"{name}:{length}x{models.CACHE_WIDTH}" for name in models.EMPTY)
            ranges[f"trt_profile_{bound}_shapes"] = ",".join(shapes)
    load(client, models.decoder(), provider_options=ranges)
    reference, past = on_cpu(models.decoder()), models.EMPTY
    with client.session(models.CARRY) as session:
        for feed, found in decode(session, 24):
            expected = reference(feed | past)
            assert_close(found, expected["y"])
            past = {f"past_{each}": expected[f"present_{each}"] for each in models.CACHE}
        assert [each.device for each in client.sessions()] == [part.device]


def test_a_handle_serves_two_models_and_can_be_read(client, load):
    for name in "ab":
        load(client, NEGATE, name)
    with client.session() as session:
        uploaded = session.upload(ROW)
        kept = [session.infer(name, {"x": uploaded}, keep=["y"])["y"] for name in "ab"]
        np.testing.assert_array_equal(session.infer("b", {"x": kept[0]})["y"], ROW)
        np.testing.assert_array_equal([*map(session.read, [uploaded, *kept])], [ROW, -ROW, -ROW])


def test_a_graph_is_captured_beside_other_calls_and_replayed(part, client, load):
    source = models.convolutional()
    reference = on_cpu(source)
    load(client, NEGATE, "beside")
    with traffic(lambda: negates(client, "beside")) as (answers,):
        load(client, source, cuda_graph=True, dimensions={"batch": 1})
        for feed in (models.images(seed=seed) for seed in range(5)):
            assert_close(client.infer("m", feed)["y"], reference(feed)["y"])
    assert all(answers)
    if part.provider != "tensorrt" and not part.is_fake:  # Those may still run a node.
        assert not spans(client.profile("m", feed)[1], "op")


def test_a_live_trace_has_every_run_with_its_operators(part, client, load):
    load(client, models.convolutional())
    with traffic(lambda: client.infer("m", models.images())):
        capture = client.start_trace("m", runs=5)
        wait_until(lambda: client.status().capture is None)
    trace = client.pull_trace(capture.id)
    assert (trace.report().runs, trace.report().complete) == (5, True)
    assert part.device in trace.header.accelerators
    provider = "cpu" if part.is_fake else part.provider
    ran = [op for op in spans(trace, "op") if op.args.provider.lower().startswith(provider)]
    assert len({op.args.request_id for op in ran}) == 5


def test_a_model_is_loaded_again_from_the_cache(client, load):
    source, feed = models.convolutional(width=8), models.images()
    expected = on_cpu(source)(feed)["y"]
    assert [load(client, source, name).cache_hit for name in "ab"] == [False, True]
    client.unload("a")
    for name in "ab":
        assert_close(client.infer(name, feed)["y"], expected)


def test_a_node_on_the_cpu_is_named_and_its_copies_survive_the_cache(real_provider, client, load):
    feed = {"x": np.eye(2, dtype=np.float32)[None] * 3}
    for name, cached in (("first", False), ("again", True)):
        model = load(client, MIXED, name)
        assert (model.cpu_nodes, model.cache_hit) == (("determinant (Det)",), cached)
        outputs, trace = client.profile(name, feed)
        assert_close(outputs["y"], np.float32([-9]))
        assert {"cpu_fallback", "host_device_copy"} <= {f.kind for f in trace.report().findings}


@pytest.mark.only("cuda", "webgpu")
def test_large_inputs_of_changing_sizes_reach_the_device_whole(client, load):
    load(client, NEGATE)
    random = np.random.default_rng(0)

    def caller(*sizes):
        inputs = [random.random(size // 4, np.float32) for size in sizes]
        return lambda: all(negates(client, "m", x) for x in inputs)

    with traffic(caller(MIB, MIB, 12 * MIB), caller(36 * MIB, 16, 3 * MIB + 4)) as answers:
        answers.advance(1)
    assert all(map(all, answers))


@pytest.mark.only("cuda")
def test_a_call_too_large_for_the_device_evicts_fails_and_leaves_the_engine_up(
    part, daemon, client, load
):
    load(client, NEGATE, "idle")
    # The stand-in allocates on the host, where the refusal would count as max_run_memory's.
    load(client, SPREAD, provider_options={"gpu_mem_limit": str(MIB)} if part.is_fake else {})
    pid = daemon.engine_pid
    with pytest.raises(inferd.ResourceExhausted):
        spread(client, 1 << 40)
    wait_until(lambda: client.model("idle").state == "cold")
    assert spread(client, 8) == 2
    assert negates(client, "idle")
    assert daemon.engine_pid == pid


@pytest.mark.only("webgpu")
def test_a_call_beyond_webgpus_largest_buffer_fails_and_leaves_the_engine_up(daemon, client, load):
    load(client, SPREAD)
    pid = daemon.engine_pid
    with pytest.raises(inferd.ResourceExhausted):
        spread(client, 1 << 40)
    assert spread(client, 8) == 2
    assert daemon.engine_pid == pid


@pytest.mark.only("cuda")
def test_a_trace_has_nvmls_counters_and_can_drive_the_profiler(client, load):
    pytest.importorskip("nvtx")
    load(client, NEGATE)
    with client.trace("m", cuda_gpu_trace=True) as capture:
        assert negates(client, "m")
        wait_until(lambda: "GPU throttled" in client.pull_trace(capture.id).report().counter_peaks)
    assert client.pull_trace(capture.id).report().runs == 1


@pytest.mark.only("cuda")
def test_a_large_calls_memory_is_given_back_when_the_model_falls_quiet(
    part, client, load, memory_used
):
    size = (256 if part.is_fake else 1536) * MIB  # Far more than a process that is just leaving.
    load(client, SPREAD)
    assert spread(client, 8) == 2
    limit = memory_used() + size // 2
    with traffic(lambda: spread(client, size // 4)):
        wait_until(lambda: memory_used() > limit)
    wait_until(lambda: memory_used() < limit)
    assert client.model("m").state == "warm"


@pytest.mark.only("cuda")
def test_a_decoders_memory_is_linear_in_its_cache(client, load, memory_used, record_property):
    """The last cache has 4 MB. Keeping a buffer of each earlier length would take 2 GB."""
    load(client, models.decoder())
    with client.session(models.CARRY) as session:
        used = [memory_used() for step, _ in enumerate(decode(session, 1000)) if step % 20 == 19]
    record_property("growth", max(used) - used[0])
    assert max(used) - used[0] < 128 * MIB


@pytest.mark.only("cuda", "webgpu")
def test_the_device_is_described_and_the_doctor_passes_it(part, daemon, client):
    (device,) = (each for each in client.devices() if each.device == part.device)
    if part.provider == "cuda":
        assert (device.name, device.gpu.uuid, device.reading.problem) == (part.card, part.uuid, "")
    else:
        assert (device.name == SOFTWARE) == (part.kind == SOFTWARE), device.name
    # Its status is about the whole machine, which may have a driver and no onnxruntime-gpu.
    command = [BIN / "infer-ctl", "--address", daemon.address, "doctor", "--json"]
    checks = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)["checks"]
    results = {check["name"]: check["result"] for check in checks}
    assert results[part.device] == "ok", checks


@pytest.mark.only("cuda", "tensorrt")
def test_after_a_fatal_error_the_engine_restarts_and_no_call_fails(start_daemon, load, tmp_path):
    path = os.pathsep.join(
        [str(Path(gpu_kit.__file__).with_name("faulty")), os.environ["PYTHONPATH"]]
    )
    daemon = start_daemon(env={"PYTHONPATH": path, "FAULTS": tmp_path})
    client = daemon.connect()
    load(client, NEGATE)
    before = client.status().engines
    (trigger := tmp_path / str(before[0].pid)).touch()
    wait_until(lambda: not trigger.exists() or daemon.logs("fatal CUDA error"))
    assert negates(client, "m")
    restarted = [
        old.pid != new.pid for old, new in zip(before, client.status().engines, strict=True)
    ]
    assert restarted == [True, False]
    assert "ILLEGAL_ADDRESS" in daemon.logs("fatal CUDA error")[-1]["reason"]


@pytest.mark.only("cuda", "webgpu")
def test_an_idle_engine_exits_and_frees_the_gpu_until_the_next_call(part, start_daemon, load):
    before = part.memory_used()
    client = start_daemon(gpu_idle_timeout="1s").connect()

    def is_gone():
        engine = (status := client.status()).engines[0]
        assert status.ready
        is_freed = before is None or part.memory_used() < before + 32 * MIB
        return engine.idle and engine.pid is None and is_freed

    wait_until(is_gone)
    load(client, NEGATE)
    assert not is_gone()
    client.unload("m")
    wait_until(is_gone)
    assert negates(client, "m")
    assert client.status().engines[0].restarts == 0


@pytest.mark.only("cuda", "webgpu")
def test_the_budget_evicts_the_least_recently_used_model(start_daemon, load):
    """Three models' weights alone pass the budget, whatever else a model costs on this device."""
    client, x = start_daemon(gpu_memory_budget="180MB").connect(), np.ones((1, 4096), np.float32)
    expected = {}
    for seed, name in enumerate("abc"):
        load(client, source := small_models.matmul(4096, seed), name)
        expected[name] = on_cpu(source)({"x": x})["y"]
    for name in "cba":  # With no compiler, which also has models evicted.
        assert_close(client.infer(name, {"x": x})["y"], expected[name])
    wait_until(lambda: [client.model(name).state for name in "ac"] == ["warm", "cold"])


@pytest.mark.only("cuda", "webgpu")
def test_tuning_tries_float16_and_the_devices_other_ways(part, client, real_provider):
    client.load(
        models.convolutional(), "m", device=part.device, options={"dimensions": {"batch": 1}}
    )
    feeds = [models.images(seed=seed) for seed in range(20)]
    trials = client.tune("m", feeds, min_cosine=0.99, duration="50ms", budget="40s").trials
    (half,) = (
        trial for trial in trials if trial.form == "float16" and not trial.options.cuda_graph
    )
    assert half.accuracy.cosine > 0.999
    assert [trial for trial in trials if trial.reason] == []
    assert part.provider != "cuda" or any(trial.options.cuda_graph for trial in trials)
    found, expected = client.infer("m", feeds[0]), on_cpu(models.convolutional())(feeds[0])
    np.testing.assert_allclose(
        *(next(iter(each.values())) for each in (found, expected)), atol=0.05
    )
