"""A real accelerator's provider, on software Vulkan. It runs through the binding that CUDA uses."""

import re
from contextlib import closing

import numpy as np
import onnx
import pytest

import decoders
import inferd
import small_models
from command_line import InProcess
from decoders import CARRY
from harness import Daemon, find, memory_of, wait_until
from inferd.analysis.graph.onnx_models import every_node
from traced import spans
from traffic import traffic

ROW = np.array([[-1, 0, 1, 2]], np.float32)
MIXED = small_models.model("""(float[N,2,2] x) => (float[N] y) {
    a = Relu(x)
    [determinant] b = Det(a)
    y = Neg(b)
}""")
"""WebGPU has no kernel for Det."""
WATCH_COPIES = """if "inferd_daemon.engine" in __import__("sys").orig_argv:
    import inferd_daemon
    from onnxruntime import InferenceSession, IOBinding

    def bind(binding, name, value, real=IOBinding.bind_ortvalue_input):
        if value.device_name() == "cpu":  # Every input of the model is read on the device.
            binding.is_copying = True
        real(binding, name, value)

    def synchronize(binding, real=IOBinding.synchronize_inputs):
        binding.is_copying = False
        real(binding)

    def run(session, binding, options, real=InferenceSession.run_with_iobinding):
        assert not getattr(binding, "is_copying", False), "a copy may be under way"
        real(session, binding, options)

    IOBinding.bind_ortvalue_input, IOBinding.synchronize_inputs = bind, synchronize
    InferenceSession.run_with_iobinding = run
"""


@pytest.fixture(scope="module")
def daemon(software_vulkan):
    with closing(Daemon(env=software_vulkan, device=["webgpu", "cpu"], gpu_idle_timeout=0)) as own:
        yield own.start()


@pytest.fixture
def ctl(daemon, capsys):
    return InProcess(capsys, "--address", daemon.address)


@pytest.mark.providers
def test_minilm_agrees_with_the_cpu_at_each_shape(client, minilm):
    model = client.load(minilm, "minilm", device="webgpu")
    assert 0 < len(model.cpu_nodes) < 20
    for seed, shape in enumerate([(1, 8), (1, 8), (2, 5)]):
        ids = np.random.default_rng(seed).integers(1000, 5000, shape)
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        (got,) = client.infer("minilm", feed).values()
        (expected,) = small_models.in_process(minilm, feed).values()
        np.testing.assert_allclose(got, expected, atol=1e-4)
    client.remove("minilm")


def test_auto_prefers_the_gpu_and_a_new_version_can_move_to_the_cpu(daemon, client, name):
    model = client.load(small_models.relu(), name)
    assert (model.device, model.provider) == ("webgpu", "webgpu")
    assert re.fullmatch("webgpu has .* free", model.placement)
    for rows in (ROW, -ROW, np.tile(ROW, (3, 1)), ROW[:0]):
        for caller in (client, daemon.connect("grpc")):
            np.testing.assert_array_equal(caller.infer(name, {"x": rows})["y"], rows.clip(0))

    with traffic(lambda: client.infer(name, {"x": ROW})["y"].tolist()) as (answers,):
        assert client.load(small_models.relu(), name, device="cpu").device == "cpu"
    assert all(answer == [[0, 0, 1, 2]] for answer in answers)


def test_a_model_that_the_gpu_cannot_run_at_all_never_falls_back_silently(client, name):
    source = small_models.model("(float[N,2,2] x) => (float[N] y) { y = Det(x) }")
    with pytest.raises(inferd.LoadFailed, match="can run none of the model's nodes"):
        client.load(source, name, device="webgpu")
    model = client.load(source, name)
    assert model.device == "cpu"
    assert model.placement.startswith("webgpu: provider 'webgpu' can run none")
    with pytest.raises(inferd.InvalidArgument, match="runs on webgpu, and not on cpu"):
        client.load(source, name, device="cpu", options={"provider": "webgpu"})


def test_models_load_and_unload_while_another_runs(daemon, client, name):
    x, pid = np.ones((4, 128), np.float32), daemon.engine_pid
    source = small_models.matmul(128)
    expected = small_models.in_process(source, {"x": x})["y"]
    for each in ("steady", name):
        client.load(source, each, device="webgpu")

    def is_right(model):
        return np.allclose(client.infer(model, {"x": x}, timeout=30)["y"], expected, atol=1e-3)

    with traffic(lambda: is_right("steady"), lambda: is_right("steady")) as answers:
        for _ in range(25):
            client.unload(name, timeout=30)
            client.load(source, name, device="webgpu", timeout=30)
            assert is_right(name)
    assert all(map(all, answers))
    assert daemon.engine_pid == pid


def test_scalars_defaults_strings_and_chosen_outputs_work(client, name):
    text = "(float x, float k) => (float sum, float minus) { sum = Add(x, k) minus = Neg(x) }"
    client.load(small_models.model(text, {"k": np.float32(10)}), name, device="webgpu")
    one, two = np.array(1, np.float32), np.array(2, np.float32)
    assert client.infer(name, {"x": one, "k": two}) == {"sum": 3, "minus": -1}
    assert client.infer(name, {"x": two}, outputs=["sum"]) == {"sum": 12}

    text = "(float[N] x, string[N] s) => (float[N] y, string[N] t) { y = Neg(x) t = Identity(s) }"
    client.load(small_models.model(text), name, device="webgpu")
    out = client.infer(name, {"x": ROW[0, :1], "s": np.array(["é"], object)})
    assert (out["y"].tolist(), out["t"].tolist()) == ([1], ["é"])


def test_cpu_nodes_are_shown_and_a_live_trace_finds_them_and_their_copies(client, ctl, name):
    assert client.load(MIXED, name, device="webgpu").cpu_nodes == ("determinant (Det)",)
    assert "determinant (Det)" in ctl("model", "show", name).out
    feed = {"x": np.eye(2, dtype=np.float32)[None] * 3}
    with traffic(lambda: client.infer(name, feed)["y"].tolist()) as (answers,):
        capture = client.start_trace(name, runs=5)
        wait_until(lambda: client.status().capture is None)
    assert all(answer == [-9] for answer in answers)

    trace = client.pull_trace(capture.id)
    providers = {op.args.op_type: op.args.provider for op in spans(trace, "op")}
    assert providers["Relu"] == "WebGpuExecutionProvider"
    assert providers["Det"] == "CPUExecutionProvider"
    report = trace.report()
    findings = {finding.kind: finding.nodes for finding in report.findings}
    assert findings["cpu_fallback"] == ["determinant"]
    assert len(findings["host_device_copy"]) == 2
    assert any("launch times" in note for note in report.notes)
    assert trace.header.accelerators["webgpu"]["name"] == "software adapter"


def test_a_model_is_compared_on_two_devices(client, ctl, name):
    client.load(MIXED, name, device="cpu")
    sides = "--device-a", "cpu", "--device-b", "webgpu"
    compared = ctl.json("model", "compare", name, name, *sides, "--duration", "10ms")
    assert (compared["a"]["device"], compared["b"]["device"]) == ("cpu", "webgpu")
    assert [layer["name"] for layer in compared["layers"]] == ["a", "b", "y"]
    assert all(layer["max_abs"] < 1e-5 for layer in compared["layers"])


def test_a_captured_graph_is_replayed_on_new_inputs_while_another_model_runs(client, name):
    client.load(small_models.relu(), "beside", device="webgpu")
    options = {"cuda_graph": True, "dimensions": {"N": 4}}
    with traffic(lambda: client.infer("beside", {"x": ROW})["y"].tolist()) as (answers,):
        client.load(small_models.add(1), name, device="webgpu", options=options)
        for step in range(4):
            x = ROW[0] * step
            np.testing.assert_array_equal(client.infer(name, {"x": x})["y"], x + 1)
        with client.trace(name) as capture:
            np.testing.assert_array_equal(client.infer(name, {"x": -x})["y"], 1 - x)
    report = client.pull_trace(capture.id).report()
    assert (report.runs, report.profiled_runs, report.complete) == (1, 0, True)
    assert all(answer == [[0, 0, 1, 2]] for answer in answers)


@pytest.mark.parametrize(
    ("source", "device", "why"),
    [
        (small_models.add(1), "webgpu", "needs fixed shapes, but 'x' is float32.N."),
        (small_models.counter(), "webgpu", "cannot hold control flow"),
        (small_models.add(1), "cpu", "needs a GPU"),
        (
            small_models.model("""(float[4] x, int64[1] start, int64[1] end) => (float[2] y) {
                y = Slice(x, start, end)
            }"""),
            "webgpu",
            "would keep the first value of input 'start'",
        ),
    ],
    ids=["shapes", "loop", "cpu", "host input"],
)
def test_a_model_that_cannot_be_a_graph_is_refused(client, name, source, device, why):
    with pytest.raises(inferd.LoadFailed, match=why):
        client.load(source, name, device=device, options={"cuda_graph": True})


@pytest.mark.providers
def test_the_gpus_budget_evicts_and_a_model_beyond_it_goes_on_the_cpu(
    start_daemon, software_vulkan
):
    daemon = start_daemon(env=software_vulkan, device=["webgpu", "cpu"], gpu_memory_budget="40MB")
    client, x = daemon.connect(), np.ones((1, 2048), np.float32)
    for seed in (0, 1):
        assert client.load(small_models.matmul(2048, seed), f"m{seed}").device == "webgpu"
    assert [model.state for model in client.models()] == ["cold", "warm"]
    expected = small_models.in_process(small_models.matmul(2048), {"x": x})["y"]
    np.testing.assert_allclose(client.infer("m0", {"x": x})["y"], expected, atol=1e-2)
    wait_until(lambda: [model.state for model in client.models()] == ["warm", "cold"])

    large = client.load(small_models.matmul(3300), "large")
    assert large.device == "cpu"
    assert large.placement.startswith("webgpu has")


def test_a_session_keeps_its_cache_on_the_gpu(daemon, either_client, name):
    pair = decoders.load(either_client, name, device="webgpu")
    with either_client.trace(model=pair) as capture, either_client.session(CARRY) as session:
        found = list(decoders.decode(session, pair, 12))
        assert [each.device for each in either_client.sessions()] == ["webgpu"]
    np.testing.assert_allclose(found, decoders.expected(12), atol=1e-3)
    assert either_client.pull_trace(capture.id).report().sessions.count == 1


def test_handles_on_the_gpu_can_be_read_and_serve_only_there(either_client, name):
    client, x = either_client, np.arange(5000, dtype=np.float32)
    client.load(small_models.add(1), name, device="webgpu")
    client.load(small_models.add(1), f"{name}-cpu", device="cpu")
    graph = "(float[N] x) => (string[N] y) { y = Cast<to=8>(z) z = Relu(x) }"
    client.load(small_models.model(graph), f"{name}-unbound", device="webgpu")
    with client.session() as session:
        uploaded = session.upload(x)
        for _ in range(2):  # The first use moves it to the device.
            kept = session.infer(name, {"x": uploaded}, keep=["y"])["y"]
        assert np.array_equal([session.read(uploaded), session.read(kept)], [x, x + 1])
        assert session.infer(f"{name}-unbound", {"x": kept})["y"][2] == "3"
        with pytest.raises(inferd.FailedPrecondition, match="is on cpu, and this session is on"):
            session.infer(f"{name}-cpu", {"x": kept})
    with client.session() as session:
        session.pin(f"{name}-cpu")
        assert np.array_equal(session.infer(f"{name}-cpu", {"x": session.upload(x)})["y"], x + 1)


def test_a_graph_whose_first_run_is_told_to_stop_is_captured_whole(
    start_daemon, software_vulkan, tmp_path
):
    (
        tmp_path / "sitecustomize.py"
    ).write_text("""if "inferd_daemon.engine" in __import__("sys").orig_argv:
    from inferd_daemon.runtime.binding import GraphRunner

    def run(self, names, feed, options, real=GraphRunner.run):
        options.terminate = not vars(self).setdefault("seen", [])
        self.seen.append(names)
        return real(self, names, feed, options)

    GraphRunner.run = run
""")
    client = start_daemon(env=software_vulkan | {"PYTHONPATH": tmp_path}, device="webgpu").connect()
    source = small_models.model("(float[4] x) => (float[4] y) { a = Neg(x) y = Add(a, a) }")
    client.load(source, "m", options={"cuda_graph": True})
    assert client.infer("m", {"x": [1, 2, 3, 4]})["y"].tolist() == [-2, -4, -6, -8]


def test_a_saved_graph_has_no_copies_and_loads_again(daemon, client, name):
    text = """(float[N,2,2] x, bool go) => (float[N] y, float[N,2,2] a) {
        a = Relu(x)  b = Det(a)  c = Neg(b)
        y = If(go) <
            then_branch = t () => (float[N] r) { p = Abs(a)  q = Det(p)  r = Add(q, c) },
            else_branch = e () => (float[N] s) { s = Abs(c) }
        >
    }"""
    source, x = small_models.model(text), np.eye(2, dtype=np.float32)[None] * 3
    assert not client.load(source, name, device="webgpu").uncompiled_reason
    saved = [onnx.load(path, load_external_data=False) for path in find(daemon.cache_dir, "*.onnx")]
    operators = {node.op_type for model in saved for node in every_node(model)}
    assert "Det" in operators
    assert not [each for each in operators if each.startswith("Memcpy")]
    client.unload(name)
    for go, y in ((True, 0), (False, 9)):
        out = client.infer(name, {"x": x, "go": np.array(go)})
        assert (out["y"].tolist(), out["a"].tolist()) == ([y], x.tolist())


def test_a_large_calls_memory_is_given_back_and_a_larger_one_fails_alone(daemon, client, name):
    text = """(float[1] x, int64[1] n) => (float[1] y) {
        a = Expand(x, n)  b = Relu(a)  y = ReduceMax(b)
    }"""
    client.load(small_models.model(text), name, device="webgpu")
    before = memory_of(daemon.engine_pid)
    assert client.infer(name, {"x": [2], "n": [12 << 20]})["y"] == 2
    wait_until(lambda: memory_of(daemon.engine_pid) - before < 40 << 20)
    with pytest.raises(inferd.ResourceExhausted):
        client.infer(name, {"x": [2], "n": [1 << 40]})


def test_no_run_begins_before_its_host_inputs_are_on_the_device(
    start_daemon, software_vulkan, tmp_path
):
    (tmp_path / "sitecustomize.py").write_text(WATCH_COPIES)
    client = start_daemon(env=software_vulkan | {"PYTHONPATH": tmp_path}, device="webgpu").connect()
    text = "(float[4] x, float[4] k) => (float[4] y) { y = Add(x, k) }"
    client.load(small_models.model(text, {"k": ROW[0]}), "m")
    with client.session() as session:
        for caller in (session, client):
            assert caller.infer("m", {"x": ROW[0]})["y"].sum() == 4
            assert caller.infer("m", {"x": ROW[0], "k": -ROW[0]})["y"].sum() == 0
