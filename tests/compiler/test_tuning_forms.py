"""`model tune` with other forms of a model. The clock is faked, and all else is real."""

import signal
import subprocess
from collections import Counter
from contextlib import closing
from functools import partial

import numpy as np
import onnx
import pytest
from onnxruntime import InferenceSession, SessionOptions, quantization

import inferd
import quantized_models
import small_models
from command_line import InProcess
from harness import BIN, Daemon, environment, find, wait_until
from inferd_daemon.compiler.tuning.quantizing import Quantization, Quantizer
from inferd_daemon.ipc.artifacts import Recipe
from inferd_daemon.runtime import providers
from programs import User, ask
from traffic import traffic

SIZE = 128
QUICK = {"duration": "10ms"}
RANDOM = np.random.default_rng(0)
FEEDS = [{"x": RANDOM.standard_normal((1, SIZE), np.float32)} for _ in range(24)]

SMALLER_IS_FASTER = """
import gzip, os, sys

if "inferd_daemon.compiler" in sys.orig_argv:
    from inferd_daemon.compiler.tuning.contender import Contender

    def speed(self, mix):
        if self.artifact.recipe.provider.library:
            return 1.0
        size = max(map(os.path.getsize, self.artifact.seals))
        return (2 if b'"op_type":"Attention"' in gzip.decompress(self.artifact.graph) else 1) / size

    Contender.speed = speed
"""


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("site")).joinpath("sitecustomize.py").write_text(
        SMALLER_IS_FASTER
    )
    with closing(Daemon(env={"PYTHONPATH": folder}, cores=1)) as own:
        yield own.start()


def mlp(seed=0, outlier=0.0, last=SIZE, operator="MatMul"):
    """Four products. The third's input has one feature so large that it swamps the others."""
    random = np.random.default_rng(seed)
    weights = {f"w{n}": random.standard_normal((SIZE, SIZE), np.float32) / 11 for n in range(4)}
    weights["w2"][0], weights["w3"] = 0, weights["w3"][:, :last]
    weights["bump"] = np.eye(1, SIZE, dtype=np.float32)[0] * np.float32(outlier)
    return small_models.model(
        f"""(float[batch,{SIZE}] x) => (float[batch,{last}] y) {{
        a = MatMul(x, w0)  b = MatMul(a, w1)  t = Tanh(b)  c = Add(t, bump)
        d = MatMul(c, w2)  y = MatMul(d, w3)
    }}""".replace("MatMul", operator),
        weights,
    )


WEIGHTS = {"w": RANDOM.standard_normal((SIZE, SIZE), np.float32), "one": [1]}
SCORES = small_models.model(
    f"""(float[N,{SIZE}] x) => (float[N] y) {{
        h = MatMul(x, w)  y = ReduceMax<keepdims = 0>(h, one)
    }}""",
    WEIGHTS,
)
LABELS = small_models.model(
    f"""(float[N,{SIZE}] x) => (float[N,{SIZE}] y, int64[N,1] label) {{
        y = MatMul(x, w)  label = ArgMax<axis = 1>(y)
    }}""",
    WEIGHTS,
)


def cosine(a, b):
    return float(a.ravel() @ b.ravel() / np.linalg.norm(a) / np.linalg.norm(b))


def findings(client, name, feed):
    """From several runs, since in a single one a stall of any node would hide them."""
    with client.trace(name) as capture:
        for _ in range(4):
            client.infer(name, feed)
    return {each.kind: each for each in client.pull_trace(capture.id).report().findings}


def answer(client, name):
    return client.infer(name, FEEDS[0])["y"]


@pytest.mark.parametrize("source", [SCORES, LABELS], ids=["scores", "labels"])
def test_with_no_tolerance_nothing_moves_and_the_report_says_what_one_would_buy(
    daemon, client, name, tmp_path, capsys, source
):
    ctl = InProcess(capsys, "--address", daemon.address)
    client.load(source, name)
    before = answer(client, name)
    for number, feed in enumerate(FEEDS):
        np.savez(tmp_path / f"{number}.npz", **feed)
    words = "model", "tune", name, "--inputs", tmp_path, "--duration", "10ms"
    printed = ctl(*words).out
    for form in "dynamic INT8", "static INT8", "8-bit weights", "4-bit weights":
        assert f"\n{form} " in printed
    assert printed.count("rejected: it needs a tolerance") == 4
    np.testing.assert_array_equal(answer(client, name), before)
    offer = printed.splitlines()[-1].partition(",")[0].split()[1:]
    assert "Stored, and in use: 4-bit weights" in ctl(*words, *offer).out
    assert "as 4-bit weights, at " in ctl("model", "show", name).out
    assert "The earlier tuning stays" in ctl(*words, "--budget", "1ms").out
    assert client.model(name).tuning


@pytest.mark.parametrize(
    ("shape", "transposed"), [((64,), 0), ((1, 64), 1), ((), 0), ((2, 1), 0), ((2, 64), 0)]
)
def test_static_int8_takes_each_shape_of_bias_that_gemm_does(tmp_path, shape, transposed):
    random = np.random.default_rng(0)
    weights, bias = (random.standard_normal(each, np.float32) for each in ((SIZE, 64), shape))
    source = small_models.model(
        f"""(float[2,{SIZE}] x) => (float[2,64] y) {{
            [product] y = Gemm<beta = 10.0, transB = {transposed}>(x, w, b)
        }}""",
        {"w": weights.T if transposed else weights, "b": bias},
    )
    feeds = [{"x": random.standard_normal((2, SIZE), np.float32)} for _ in range(8)]
    recipe = Recipe(inferd.ModelOptions(), providers.find("cpu", {}))
    quantizer = Quantizer(onnx.load_from_string(source), feeds, recipe, tmp_path / "forms")
    made = quantizer.quantize(Quantization("static INT8", has_7_bits=True))
    assert onnx.TensorProto.INT8 in {each.data_type for each in made.graph.initializer}
    (y,) = InferenceSession(made.SerializeToString()).run(None, feeds[0])
    np.testing.assert_allclose(y, feeds[0]["x"] @ weights + 10 * bias, atol=1)


@pytest.mark.parametrize(("operator", "rest"), [("Conv", (1, 1)), ("Gemm", ())])
def test_a_node_that_is_kept_in_float_is_run_in_float(tmp_path, operator, rest):
    random, shape = np.random.default_rng(0), [2, 64, *rest]
    source = small_models.model(
        f"""(float{shape} x) => (float{shape} y) {{
            [first] a = Op(x, u)  [middle] b = Op(a, v)  c = Relu(b)  [next] d = Op(c, w)
            [last] y = Op(d, z)
        }}""".replace("Op", operator),
        {name: random.standard_normal((64, 64, *rest), np.float32) for name in "uvwz"},
    )
    feeds = [{"x": random.standard_normal(shape, np.float32)} for _ in range(8)]
    recipe = Recipe(inferd.ModelOptions(), providers.find("cpu", {}))
    quantizer = Quantizer(onnx.load_from_string(source), feeds, recipe, tmp_path / "forms")
    made = quantizer.quantize(Quantization("static INT8", in_float=("middle",)))
    (options := SessionOptions()).optimized_model_filepath = str(tmp_path / "run.onnx")
    InferenceSession(made.SerializeToString(), options)
    kinds = Counter(node.op_type for node in onnx.load(tmp_path / "run.onnx").graph.node)
    assert kinds[operator] + kinds[f"Fused{operator}"] == 1


def test_a_form_that_cannot_be_trimmed_is_not_called_inaccurate(client, name):
    source = small_models.model(
        f"""(float[N,L,{SIZE}] x, int64[N,L] mask) => (float[N,L,{SIZE}] y) {{
            y = MatMul(x, w)
        }}""",
        {"w": WEIGHTS["w"]},
    )
    client.load(source, name, options={"trim_padding": "mask"})
    random, mask = np.random.default_rng(0), np.array([[1, 1, 0, 0, 0, 0, 0, 0]])
    feeds = [{"x": random.standard_normal((1, 8, SIZE), np.float32), "mask": mask} for _ in FEEDS]
    trials = {t.form: t for t in client.tune(name, feeds, min_cosine=0.9, **QUICK).trials}
    assert trials["dynamic INT8"].reason == "it cannot be combined with --trim-padding"
    assert trials["dynamic INT8"].accuracy is None
    assert trials["static INT8"].accuracy.cosine > 0.99


def test_the_winner_is_swapped_in_saved_kept_traced_and_undone(daemon, name, tmp_path):
    client = daemon.connect()
    exact = client.load(mlp(1), name) and answer(client, name)
    stored = find(daemon.state_dir, "blobs/*")
    with client.trace(model=name, keep_inputs=True) as capture:
        for feed in FEEDS:
            client.infer(name, feed)
    trace, path = client.pull_trace(capture.id), tmp_path / "won.onnx"
    with traffic(partial(answer, client, name)):
        report = client.tune(name, trace, min_cosine=0.999, path=path, **QUICK)
    assert report.inputs == len(FEEDS)
    assert "rejected" in [trial.verdict for trial in report.trials if "4-bit" in trial.form]
    worst = min(
        cosine(client.infer(name, feed)["y"], small_models.in_process(mlp(1), feed)["y"])
        for feed in FEEDS
    )
    assert 0.999 <= worst == pytest.approx(report.best.accuracy.cosine, abs=1e-6)
    lossy = small_models.in_process(path.read_bytes(), FEEDS[0])["y"]
    assert not np.allclose(lossy, exact, atol=1e-4)

    client.prune_cache(0)
    daemon.restart()
    np.testing.assert_allclose(answer(client, name), lossy, atol=1e-5)
    assert client.model(name).tuning == report.best
    assert report.best.form in " ".join(client.profile(name, FEEDS[0])[1].report().notes)
    client.reset_tuning(name)
    np.testing.assert_array_equal(answer(client, name), exact)
    assert {*find(daemon.state_dir, "blobs/*")} == {*stored}


def test_one_bad_input_rejects_a_form_and_a_dry_run_stores_nothing(daemon, client, name):
    linear = f"(float[N,{SIZE}] x) => (float[N,{SIZE}] y) {{ y = MatMul(x, w) }}"
    client.load(small_models.model(linear, {"w": WEIGHTS["w"] / 11}), name)
    stored, odd = find(daemon.state_dir, "blobs/*"), {"x": FEEDS[0]["x"] * 1e4}
    usual = client.tune(name, FEEDS, max_error=0.2, dry_run=True, **QUICK)
    assert 0 < usual.best.accuracy.error <= 0.2
    assert find(daemon.state_dir, "blobs/*") == stored
    report = client.tune(name, [*FEEDS, odd], max_error=0.2, dry_run=True, **QUICK)
    assert {trial.reason for trial in report.trials if trial.form} == {"its error is over 0.2"}


def test_the_most_harmful_node_stays_in_float(client, name):
    client.load(mlp(outlier=60, operator="Gemm"), name)  # No weights-only form takes that.
    trials = client.tune(name, FEEDS, min_cosine=0.999, **QUICK).trials
    by_form = {trial.form: trial for trial in trials}
    assert by_form["dynamic INT8"].verdict == "rejected"
    (repaired, *_) = (t for t in trials if t.form.startswith("dynamic") and "in float" in t.form)
    assert "1 node in float" in repaired.form
    assert repaired.accuracy.error < by_form["dynamic INT8"].accuracy.error / 2


def test_agreement_counts_top_classes_and_the_rows_of_one_call_count_singly(client, name):
    client.load(mlp(), name)
    feed = {"x": RANDOM.standard_normal((400, SIZE), np.float32)}
    exact = client.infer(name, feed)["y"].argmax(-1)
    report = client.tune(name, feed, min_agreement=0.9, **QUICK)
    assert "its agreement is under 0.9" in [trial.reason for trial in report.trials]
    assert 0.9 <= (client.infer(name, feed)["y"].argmax(-1) == exact).mean() < 1


@pytest.mark.parametrize(
    ("source", "arguments", "says"),
    [
        (mlp(), {"inputs": FEEDS[:19]}, "at least 20 different real inputs, and you gave 19"),
        (mlp(), {"inputs": FEEDS[:2] * 20}, "and you gave 2;"),
        (mlp(), {"inputs": [*FEEDS, {"z": [1]}]}, "call 25 of 25: .* no input 'z'"),
        (mlp(), {"inputs": []}, "at least one call"),
        (mlp(), {"min_cosine": 98}, "at most 1, such as 0.98"),
        (mlp(), {"max_error": float("nan")}, "a number from 0"),
        (mlp(last=1), {}, "one value for each item.*--max-error"),
        (SCORES, {"inputs": [{"x": np.tile(f["x"], (3, 1))} for f in FEEDS]}, "one value for each"),
    ],
    ids=lambda each: each[:20] if isinstance(each, str) else "",
)
def test_a_tolerance_that_cannot_be_judged_is_refused(client, name, source, arguments, says):
    client.load(source, name)
    with pytest.raises(inferd.InvalidArgument, match=says):
        client.tune(name, **{"inputs": FEEDS, "min_cosine": 0.9} | arguments)


def test_random_inputs_are_refused_and_a_budget_ends_the_trials(daemon, client, name, capsys):
    ctl = InProcess(capsys, "--address", daemon.address)
    client.load(mlp(), name)
    words = "model", "tune", name, "--set", "batch=64", "--min-cosine", "0.9"
    assert "x would be random" in ctl(*words, status=1).err
    assert "Lower precision was not tried" in ctl(*words[:-2]).out
    report = client.tune(name, FEEDS, min_cosine=0.9, budget="1ms")
    assert (report.trials, report.best) == ((), None)
    assert "The time ran out" in report.notes[-1]


def test_ctrl_c_leaves_all_as_it_was(daemon, client, name, tmp_path):
    client.load(mlp(2), name)
    np.savez(tmp_path / "rows.npz", x=RANDOM.standard_normal((3000, SIZE), np.float32))
    stored, words = find(daemon.state_dir, "blobs/*"), ["--inputs", "rows.npz", "-o", "won.onnx"]
    command = [BIN / "infer-ctl", "model", "tune", name, "--min-cosine", "0.9", *words]
    env = environment(INFERD_ADDRESS=daemon.address)
    with subprocess.Popen(command, cwd=tmp_path, env=env) as ctl:
        wait_until(lambda: find(daemon.state_dir, "scratch/*/0"))
        ctl.send_signal(signal.SIGINT)
    assert ctl.returncode == 130
    wait_until(lambda: not find(daemon.state_dir, "scratch/*/inputs"))
    assert (client.model(name).tuning, find(daemon.state_dir, "blobs/*")) == (None, stored)
    assert [each.name for each in tmp_path.iterdir()] == ["rows.npz"]


@pytest.mark.parametrize(
    ("case", "cures"),
    [
        ("conv_dynamic_s8", {"uint8 filters", "float convolutions"}),
        ("depthwise_dynamic", {"float convolutions"}),
        ("mlp_signed", {"uint8 activations"}),
    ],
)
def test_a_badly_quantized_model_is_offered_its_cures(
    client, name, quantized, tmp_path, case, cures
):
    if not (source := quantized.get(case)):
        quantization.quantize_static(
            quantized["mlp_fp32"],
            source := tmp_path / "signed.onnx",
            quantized_models.Calibration("mlp"),
            quant_format=quantization.QuantFormat.QOperator,
            reduce_range=True,
        )
    client.load(source, name)
    trials = client.tune(name, quantized_models.feed(case), dry_run=True, **QUICK).trials
    assert {trial.form for trial in trials if trial.form and not trial.reason} == cures


def test_the_findings_on_minilm_lead_to_fusions_that_are_exact_for_any_mask(
    daemon, client, name, minilm, capsys
):
    ids = np.arange(2000, 2032).reshape(2, 16)
    feed = {"input_ids": ids, "attention_mask": 1 + 0 * ids, "token_type_ids": 0 * ids}
    holes = feed | {"attention_mask": ids % 3 // 2}
    before = client.load(minilm, name)
    exact, found = client.infer(name, holes)["last_hidden_state"], findings(client, name, feed)
    assert "in 6 places" in found["unfused_attention"].message
    assert f"model tune {name} --inputs TRACE --min-cosine" in found["precision"].advice
    assert client.tune(name, feed, **QUICK).best.form == "fusions"
    np.testing.assert_allclose(client.infer(name, holes)["last_hidden_state"], exact, atol=2e-5)
    after = client.model(name)
    assert (after.producer, after.outputs) == (before.producer, before.outputs)
    assert after.batching.enabled
    assert [*findings(client, name, feed)] == ["precision"]


def test_attention_that_the_tools_do_not_know_is_named(client, name):
    source = small_models.model(
        """(float[N,4,4] x) => (float[N,4,4] y) {
            scores = MatMul(x, x)  shares = Softmax(scores)  y = MatMul(shares, x)
        }"""
    )
    client.load(source, name)
    report = client.tune(name, {"x": np.ones((1, 4, 4), np.float32)}, **QUICK)
    assert "Its attention was not fused" in report.notes[0]
    client.load(mlp(), name)
    assert "attention" not in str(client.tune(name, FEEDS[0], **QUICK).notes)


def test_a_plugin_that_lists_the_cpu_is_tried_and_served(daemon, start_daemon, optional, quantized):
    """QNN's emulator stands in for OpenVINO, which lists only Intel's CPUs."""
    backend = optional("onnxruntime_qnn").get_qnn_htp_path()
    config = f"""[providers.openvino]
    package = "onnxruntime_qnn"
    options = {{ backend_path = "{backend}" }}"""
    own = start_daemon(config=config, env={"PYTHONPATH": daemon.env["PYTHONPATH"]}, cores=1)
    (client := own.connect()).load(quantized["conv_qdq_fused"], "m")
    feeds = [quantized_models.feed("conv", seed) for seed in range(20)]
    report = client.tune("m", feeds, min_cosine=0.99, **QUICK)
    hints = [t.options.provider_options["load_config"] for t in report.trials if t.options.provider]
    assert ["f32" in hints[0], "bf16" in hints[1]] == [True, True]
    own.restart()
    client.infer("m", feeds[0])
    assert client.model("m").provider == report.best.options.provider == "openvino"


ANSWERING = """
import onnxruntime
session = onnxruntime.InferenceSession("m.onnx")
for line in sys.stdin:
    print(session.shared_name, session.run(None, eval(line))[0].sum(), flush=True)
"""


def test_only_the_named_programs_get_a_lossy_form_or_trimming(daemon, client, capsys):
    ctl = InProcess(capsys, "--address", daemon.address)
    with closing(User(daemon.address)) as user:
        (user.home / "m.onnx").write_bytes(mlp(3))
        named, other = user.start_python(ANSWERING, "--name", "rough"), user.start_python(ANSWERING)
        line = f"{{'x': np.linspace(-1, 1, {SIZE}, dtype='f')[None]}}"
        exact = ask(named, line)
        assert ask(other, line) == exact
        name = exact.split()[0]
        with pytest.raises(inferd.InvalidArgument, match=r"--program NAME.*program1\.py"):
            client.tune(name, FEEDS, min_cosine=0.9)
        mistyped = ctl("model", "tune", name, "--program", "ruogh", "--budget", "1ms")
        assert "only if a program of that name runs" in mistyped.err
        client.tune(name, FEEDS, min_cosine=0.9, programs="rough", **QUICK)
        lossy = ask(named, line)
        assert lossy != exact == ask(other, line)
        assert "only for rough" in ctl("model", "show", name).out
        with pytest.raises(inferd.FailedPrecondition, match="only for rough"):
            client.rollback(name, 2)
        with pytest.raises(inferd.FailedPrecondition, match="one at a time"):
            client.tune(name, FEEDS, programs=["rough", "program1.py"])
        daemon.restart()
        assert ask(user.start_python(ANSWERING, "--name", "rough"), line) == lossy
        assert (ask(named, line), ask(other, line)) == (lossy, exact)
        client.reset_tuning(name)
        assert ask(named, line) == exact
        assert len(client.model(name).versions) == 1

        (user.home / "m.onnx").write_bytes(small_models.encoder())
        named, other = user.start_python(ANSWERING, "--name", "rough"), user.start_python(ANSWERING)
        line = "{'ids': [[1, 2, 0, 0]], 'mask': [[1, 1, 0, 0]]}"
        name = (exact := ask(named, line)).split()[0]
        words = "model", "update", name, "--trim-padding", "mask"
        assert "--program NAME" in ctl(*words, status=1).err
        assert "No program called ruogh" in ctl(*words, "--program", "ruogh").err
        assert ask(named, line) == exact
        ctl(*words, "--program", "rough")
        assert ask(named, line) != exact == ask(other, line)
        ctl(*words[:-1], "")
        assert ask(named, line) == exact


def test_a_programs_workers_have_its_name_and_its_other_children_their_own(daemon, client):
    code = """
        import multiprocessing, subprocess, onnxruntime
        if __name__ == "__main__":
            (worker := multiprocessing.get_context("spawn").Process()).start()
            worker.join()
            subprocess.run([sys.executable, "child.py"], check=True)
        else:
            print(onnxruntime.InferenceSession("m.onnx").shared_name)
    """
    with closing(User(daemon.address)) as user:
        (user.home / "m.onnx").write_bytes(mlp(4))
        (user.home / "child.py").write_text("import onnxruntime as o; o.InferenceSession('m.onnx')")
        assert client.model(user.python(code)[0].strip()).used_by == ("child.py", "program0.py")
