"""Two models on the same inputs: from the library, and from `model compare`."""

import math
import re
import subprocess
import sys

import numpy as np
import pytest

import inferd
import quantized_models
from command_line import InProcess, on_terminal
from harness import infer_ctl
from inferd.analysis.comparison import Speed, measure, output_differences, verdict
from small_models import add, matmul, model, relu

QUICK = {"duration": 0}


def scaled(factor):
    return model(
        """(float[N] x) => (float[N] y) {
            same = Abs(x)
            [scale] product = Mul(same, k)
            y = Neg(product)
        }""",
        {"k": np.float32(factor)},
    )


@pytest.fixture
def ctl(capsys, daemon):
    return InProcess(capsys, "--address", daemon.address)


@pytest.fixture(autouse=True)
def no_temporary_model_stays(client):
    yield
    assert not [each.name for each in client.models() if each.name.startswith("compare-")]


def test_the_gap_is_measured_and_traced_to_its_layer(client):
    found = client.compare(scaled(1), scaled(1.1), {"x": np.array([1, -3], np.float32)}, **QUICK)
    same, product, y = found.layers
    assert (same.max_abs, same.snr_db) == (0, math.inf)
    assert (product.max_abs, product.mse, product.snr_db) == pytest.approx((0.3, 0.05, 20), 1e-4)
    assert (found.first_growth.name, found.first_growth.node) == ("product", "scale")
    assert y.lost_db == 0  # It only passes the gap on.
    assert found.outputs[0].snr_db == pytest.approx(20, 1e-4)
    assert (found.outputs[0].cosine, found.verdict) == (pytest.approx(1), "close")
    assert found.speed.ratio_low <= found.speed.ratio <= found.speed.ratio_high


@pytest.mark.parametrize(
    ("other", "matched"),
    [
        ("mlp_qdq_fused", ["a0", "a1", "a2", "y"]),
        ("mlp_dynamic", ["h0", "a0", "h1", "a1", "h2", "a2", "h3", "y"]),
        ("conv_qdq_fused", ["a0", "a1", "a2", "y"]),
    ],
)
def test_a_quantized_model_lines_up_with_its_original(client, quantized, other, matched):
    original = quantized[other.partition("_")[0] + "_fp32"]
    found = client.compare(original, quantized[other], quantized_models.feed(other), **QUICK)
    assert [gap.name for gap in found.layers] == matched
    # Before its dequantized twin, a QDQ tensor lacks its Relu, and would be at about 0 dB.
    assert all(10 < gap.snr_db < 60 for gap in found.layers)
    assert found.first_growth.name == matched[0]
    assert found.layers[-1].snr_db == pytest.approx(found.outputs[0].snr_db, abs=0.1)


def test_integer_operators_are_dequantized_to_line_up(client, quantized, tmp_path):
    from onnxruntime import quantization

    feeds = iter([quantized_models.feed("mlp")])
    reader = type("Reader", (), {"get_next": lambda _: next(feeds, None)})()
    original, path = quantized["mlp_fp32"], tmp_path / "qlinear.onnx"
    form, unsigned = quantization.QuantFormat.QOperator, quantization.QuantType.QUInt8
    quantization.quantize_static(original, path, reader, form, activation_type=unsigned)
    found = client.compare(original, path, quantized_models.feed("mlp"), **QUICK)
    assert [gap.name for gap in found.layers] == ["a0", "a1", "a2", "y"]
    assert all(10 < gap.snr_db < 60 for gap in found.layers)


def test_a_mask_does_not_shift_the_blame_to_the_next_layer(client):
    text = """(float[3] x) => (float[3] y) {
        scores = Mul(x, k)
        masked = Add(scores, mask)
        y = Softmax(masked)
    }"""
    mask = np.array([0, 0, -1e30], np.float32)
    a, b = (model(text, {"k": np.float32(k), "mask": mask}) for k in (1, 1.1))
    found = client.compare(a, b, {"x": [1, 2, 3]}, **QUICK)
    assert [gap.name for gap in found.layers if gap.lost_db] == ["scores"]


def test_a_served_model_is_compared_with_itself_under_other_options(client, name):
    client.load(scaled(2), name, options={"threads": 1})
    found = client.compare(name, name, options_b={"optimization": "none"}, **QUICK)
    assert found.b.options == inferd.ModelOptions(threads=1, optimization="none")
    assert (found.a.model, found.b.model, found.first_growth) == (name, name, None)
    assert client.model(name).version == 1
    client.unload(name)
    assert client.infer(name, {"x": [1]})["y"] == -2  # Its files outlived the temporary copy.


def test_random_inputs_suit_a_dimension_that_only_one_side_fixes(client):
    fixed = {"dimensions": {"batch": 3}}
    assert client.compare(relu(), relu(), options_b=fixed, **QUICK).inputs == {"x": (3, 4)}


def test_patterns_and_the_limit_bound_the_layers(client):
    found = client.compare(
        scaled(1), scaled(2), {"x": [1, 2]}, tensors=["scale", "y"], limit=8, **QUICK
    )
    assert ([gap.name for gap in found.layers], found.left_out) == (["product"], ("y",))


@pytest.mark.parametrize(
    ("other", "says"),
    [
        (matmul(8), "'x' is float32[batch,4] in A and float32[batch,8] in B"),
        (model("(int32[B,4] x) => (int32[B,4] y) { y = Abs(x) }"), "int32[B,4] in B"),
        (model("(float[B,4] z) => (float[B,4] y) { y = Abs(z) }"), "only A takes 'x'"),
    ],
    ids=["shape", "type", "name"],
)
def test_models_that_take_different_inputs_are_refused(client, other, says):
    with pytest.raises(inferd.InvalidArgument, match=re.escape(says)):
        client.compare(relu(), other)


def test_errors_name_the_source_and_not_its_temporary_name(client, tmp_path):
    (path := tmp_path / "mine.onnx").write_bytes(relu())
    with pytest.raises(inferd.InvalidArgument, match=r"mine\.onnx"):
        client.compare(path, path, {"x": np.ones(3, np.float32)})
    with pytest.raises(inferd.NotFound, match="no file 'absent', and there is no model 'absent'"):
        client.compare(path, "absent")


def test_an_interrupt_removes_the_temporary_models(client):
    def interrupt(progress):
        if progress.stage == "timing":
            assert sum(each.name.startswith("compare-") for each in client.models()) == 2
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        client.compare(add(1), add(2), progress=interrupt)


def test_equal_masks_agree_and_a_nan_on_one_side_does_not():
    masked = np.array([1, -np.inf, np.nan], np.float32)
    assert (measure("t", masked, masked).snr_db, measure("t", masked, masked).problem) == (
        math.inf,
        "",
    )
    assert measure("t", masked, np.ones(3)).problem == "2 differ by NaN or Inf"
    assert measure("t", masked, masked[:2]).problem == "shapes [3] and [2]"
    assert measure("t", np.zeros(2, np.uint8), np.ones(2, np.uint8)).max_abs == 1
    assert measure("t", [{"a": 1.0}], [{"a": 1.5}]).max_abs == 0.5


ITEMS = np.array([[[300], [400]], [[3], [4]]], np.float32)


@pytest.mark.parametrize(
    ("a", "b", "cosine", "expected"),
    [
        (ITEMS, ITEMS * np.float32(1.000001), 1, "same"),
        (ITEMS, ITEMS * 1.01, 1, "close"),
        (ITEMS, ITEMS * 2, 1, "different"),
        (ITEMS, np.array([[[300], [400]], [[4], [3]]]), 0.96, "different"),
        (ITEMS, ITEMS * [[[1]], [[0]]], 0, "different"),
        (np.zeros((2, 2)), np.zeros((2, 2)), 1, "same"),
        (np.array([1, np.nan]), np.array([1, 1.0]), 1, "different"),
        (np.array([998]), np.array([999]), 1, "different"),
        ([{0: 1.0, 1: 0.0}, {0: 0.6, 1: 0.8}], [{0: 1.0, 1: 0.0}] * 2, 0.6, "different"),
        (ITEMS, ITEMS[0], math.nan, "different"),
    ],
)
def test_the_verdict_goes_by_the_worst_item_of_the_batch(a, b, cosine, expected):
    gaps = output_differences({"y": a}, {"y": b})
    assert (gaps[0].cosine, verdict(gaps)) == (pytest.approx(cosine, nan_ok=True), expected)


def test_the_ratio_of_speeds_is_taken_round_by_round():
    speed = Speed.of([1, 10, 100], [2, 20, 200])
    assert (speed.ratio_low, speed.ratio, speed.ratio_high, speed.rounds) == (2, 2, 2, 3)


def test_the_command_stays_short_unless_asked_for_all(ctl, tmp_path):
    steps = "\n".join(f"t{i + 1} = Mul(t{i}, k)" for i in range(30))
    text = f"(float[N] t0) => (float[N] t30) {{ {steps} }}"
    for side, factor in (("a", 1), ("b", 1.001)):
        (tmp_path / f"{side}.onnx").write_bytes(model(text, {"k": np.float32(factor)}))
    words = "model", "compare", tmp_path / "a.onnx", tmp_path / "b.onnx", "--duration", 0
    short = ctl(*words, "--threads-b", 1).out
    assert "first grows at t1\n" in short
    assert "on cpu --threads 1" in short
    assert "verdict  close: at worst, cosine similarity 1.0000 and SNR 30.3 dB" in short
    assert (short.count("(Mul)"), ctl(*words, "--all").out.count("(Mul)")) == (12, 30)
    answer = ctl.json(*words, "--set", "N=7")
    assert (answer["inputs"], len(answer["layers"])) == ({"t0": [7]}, 30)
    assert (answer["verdict"], answer["outputs"][0]["cosine"]) == ("close", pytest.approx(1))


def test_other_model_commands_do_not_import_this_one(daemon):
    script = (
        "import sys; from inferd.cli.main import main;"
        f"main(['model', 'list', '--address', {daemon.address!r}]);"
        "sys.exit('inferd.cli.commands.model.compare' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


@pytest.mark.slow
def test_the_command_needs_no_daemon(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(relu())
    done = infer_ctl(
        "model", "compare", path, path, "--duration", 0, env={"XDG_RUNTIME_DIR": tmp_path}
    )
    assert "no layer differs" in done.stdout


@pytest.mark.slow
def test_one_model_is_compared_across_providers(ctl, client, optional, quantized, name):
    optional("onnxruntime_qnn")
    client.load(quantized["conv_qdq_fused"], name)
    answer = ctl.json("model", "compare", name, name, "--provider-b", "qnn", "--duration", 0)
    gaps = {gap["name"]: gap for gap in answer["layers"]}
    assert {"a0", "a1", "a2", "y"} <= gaps.keys()
    assert gaps["y"]["mse"] == pytest.approx(answer["outputs"][0]["mse"], rel=0.1)


@pytest.mark.slow
def test_quantized_minilm_lines_up_and_fits_a_terminal(daemon, minilm, download):
    other = download("hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx")
    drawn = on_terminal("model", "compare", minilm, other, "--address", daemon.address)
    assert re.search(r"3\d\d matched by name\r\n", drawn)
    assert "first grows at /embeddings/word_embeddings/Gather_output_0" in drawn
    assert re.search(r"/encoder/layer\.\d/intermediate/intermediate_act_fn/Mul_output_0 +\d", drawn)
