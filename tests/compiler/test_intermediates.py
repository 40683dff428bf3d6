"""A model's inner tensors: from the library, and from `run --dump-intermediates`."""

import asyncio
from pathlib import Path

import numpy as np
import onnx
import pytest

import inferd
import quantized_models
from command_line import InProcess
from harness import find, is_running, wait_until
from processes import children
from small_models import FATAL, counter, divide, in_process, matmul, model

X = np.array([1, 4, 9, 16], np.float32)
CHAIN = model("""(float[N] x) => (float[N] y) {
    [take_root] root = Sqrt(x)
    [take_log] logs = Log(root)
    [negate] y = Neg(logs)
}""")
MASKED = model(
    """(float[4] x) => (float[4] y) {
    [mask] masked = Add(x, bias)
    [attend] weights = Softmax(masked)
    [invert] inverse = Reciprocal(weights)
    [scale] y = Mul(inverse, weights)
}""",
    {"bias": np.array([0, 0, 0, -np.inf], np.float32)},
)


def padded(first, last, declared, length=40):
    """A graph whose first and last nodes lie many stages apart."""
    steps = "\n".join(f"t{i + 1} = Neg(t{i})" for i in range(length))
    return model(f"{declared} {{ t0 = Identity(x)\n {first}\n {steps}\n {last} }}")


@pytest.fixture
def ctl(capsys, daemon):
    return InProcess(capsys, "--address", daemon.address)


def test_every_inner_tensor_comes_back_under_its_own_name(either_client, name):
    either_client.load(CHAIN, name)
    found = either_client.intermediates(name, {"x": X})
    assert list(found.values) == ["root", "logs", "y"]
    assert found.values["root"].tolist() == [1, 2, 3, 4]
    assert found.values["root"].flags.owndata
    assert (found.tensors[1].node, found.tensors[1].op_type) == ("take_log", "Log")
    assert (found.first_nan, found.first_inf) == (None, None)
    assert either_client.model(name).calls == 0


def test_a_source_runs_without_being_served_or_cached(client):
    before = [each.name for each in client.models()], len(client.cache_entries())
    feed = {"x": np.random.default_rng(0).random((20_000, 33), np.float32)}  # Several chunks.
    found = client.intermediates(matmul(33), feed)
    np.testing.assert_allclose(found.values["y"], in_process(matmul(33), feed)["y"], atol=1e-5)
    assert ([each.name for each in client.models()], len(client.cache_entries())) == before


def test_an_earlier_version_can_be_looked_into(client, name):
    client.load(CHAIN, name)
    client.load(MASKED, name)
    assert "root" in client.intermediates(name, {"x": X}, version=1).values
    assert "masked" in client.intermediates(name, {"x": X}).values


def test_patterns_choose_by_tensor_or_by_node(client):
    found = client.intermediates(CHAIN, {"x": X}, tensors=["r??t", "neg*"])
    assert list(found.values) == ["root", "y"]


@pytest.mark.parametrize(
    ("source", "feed", "pattern", "says"),
    [
        (CHAIN, {"x": X}, "rooot", "near names are 'root'"),
        (CHAIN, {"x": X}, "LOG", "near names are 'logs', 'take_log'"),
        (CHAIN, {"x": X}, "*tke*", "near names are 'take_root', 'take_log'"),
        (counter(), {"n": 1}, "more", "inside Loop node"),
    ],
    ids=["typo", "part", "word", "subgraph"],
)
def test_a_pattern_that_matches_nothing_is_an_error(client, source, feed, pattern, says):
    with pytest.raises(inferd.InvalidArgument, match=says):
        client.intermediates(source, feed, tensors=pattern)


def test_what_exceeds_the_limit_is_left_out_but_still_checked(client):
    found = client.intermediates(CHAIN, {"x": np.array([1, 0], np.float32)}, limit=8)
    assert list(found.values) == ["root"]
    assert [tensor.name for tensor in found.left_out] == ["logs", "y"]
    assert found.first_inf.tensor == "logs"
    with pytest.raises(inferd.ResourceExhausted, match="max_request_size"):
        client.intermediates(CHAIN, {"x": X}, limit="1TB")


def test_a_mask_hides_neither_a_later_overflow_nor_a_later_nan(client):
    found = client.intermediates(MASKED, {"x": X}, tensors="weights")
    firsts = [(each.kind, each.node, each.op_type, each.count) for each in found.non_finite]
    assert firsts == [
        ("-Inf", "mask", "Add", 1),
        ("+Inf", "invert", "Reciprocal", 1),
        ("NaN", "scale", "Mul", 1),
    ]
    assert not found.non_finite_inputs


def test_nodes_out_of_order_are_reported_as_they_run(client):
    backwards = model("(float[N] x) => (float[N] y) { y = Neg(root)\n root = Sqrt(x) }")
    assert client.intermediates(backwards, {"x": -X}).first_nan.tensor == "root"


def test_wrong_inputs_get_the_usual_errors(client, name):
    client.load(CHAIN, name)
    for feed in ({"x": X.astype(np.int64)}, {"z": X}, {}):
        with pytest.raises(inferd.InvalidArgument) as usual:
            client.infer(name, feed)
        with pytest.raises(inferd.InvalidArgument) as caught:
            client.intermediates(name, feed)
        assert str(caught.value) == str(usual.value)


def test_an_operator_that_refuses_its_input_is_named(client):
    source = model("(float[N] x, float[M] z) => (float[N] y) { [join] y = Add(x, z) }")
    with pytest.raises(inferd.RunFailed, match="join"):
        client.intermediates(source, {"x": X, "z": X[:3]})


@pytest.mark.parametrize(
    ("first", "last"),
    [
        ("far = Cast<to=16>(x)", "y = Cast<to=1>(far)"),
        ("far = Cast<to=8>(x)", "y = Cast<to=1>(far)"),
        ("far = SequenceConstruct(x)", "y = ConcatFromSequence<axis=0>(far)"),
        ("far = Optional(x)", "y = OptionalGetElement(far)"),
        (
            "far = Abs(x)\n go = Constant<value = bool {1}>()",
            "y = If(go) <then_branch = t () => (float[N] a) { a = Identity(far) },"
            " else_branch = e () => (float[N] b) { b = Neg(far) }>",
        ),
    ],
    ids=["bfloat16", "string", "sequence", "optional", "subgraph"],
)
def test_values_of_every_kind_reach_a_distant_node(client, first, last):
    source = padded(first, last, "(float[N] x) => (float[N] y)")
    assert client.intermediates(source, {"x": X}).values["y"].tolist() == X.tolist()


def test_a_nan_is_found_in_a_type_that_numpy_lacks(client):
    import ml_dtypes

    source = model("(bfloat16[N] x) => (bfloat16[N] y) { y = Identity(x) }")
    found = client.intermediates(source, {"x": np.array([1, np.nan], ml_dtypes.bfloat16)})
    assert found.values["y"].dtype == ml_dtypes.bfloat16
    assert (found.first_nan.tensor, found.non_finite_inputs[0].tensor) == ("y", "x")


def test_an_input_with_a_default_may_be_given_or_left_out(client):
    source = model(
        "(float[N] x, float k, optional(float[N]) o) => (float[N] y, bool has) {"
        " y = Add(x, k)\n has = OptionalHasElement(o) }",
        {"k": np.float32(1)},
    )
    assert client.intermediates(source, {"x": X}).values["y"][0] == 2
    found = client.intermediates(source, {"x": X, "k": 5, "o": X})
    assert (found.values["y"][0], found.values["has"]) == (6, True)


def test_external_data_is_found(client, tmp_path):
    path, feed = tmp_path / "m.onnx", {"x": np.ones((1, 64), np.float32)}
    onnx.save(onnx.load_from_string(matmul(64)), path, save_as_external_data=True, location="w.bin")
    found = client.intermediates(path, feed)
    np.testing.assert_allclose(found.values["y"], in_process(matmul(64), feed)["y"], atol=1e-5)


def test_a_model_that_kills_its_process_leaves_the_engine_alone(client, daemon):
    engine = daemon.engine_pid
    with pytest.raises(inferd.RunFailed, match="killed by signal 8"):
        client.intermediates(divide(), FATAL)
    assert daemon.engine_pid == engine


def test_cancelling_ends_the_run(daemon):
    async def give_up():
        running = asyncio.Event()
        async with inferd.aio.connect(daemon.address) as client:
            call = asyncio.create_task(
                client.intermediates(
                    counter(),
                    {"n": 10**12},
                    progress=lambda p: p.stage == "running" and running.set(),
                )
            )
            await running.wait()
            workers = children(daemon.process.pid, "inferd_daemon.compiler")
            call.cancel()
            await asyncio.wait([call])
            return workers

    workers = asyncio.run(give_up())
    wait_until(lambda: not any(map(is_running, workers)))
    wait_until(lambda: not find(daemon.state_dir, "stages"))


def test_the_command_saves_and_says_what_it_found(ctl, client, name, tmp_path):
    client.load(MASKED, name)
    np.save(given := tmp_path / "x.npy", np.array([np.nan, 1, 2, 3], np.float32))
    words = "run", name, "--input", f"x={given}", "--dump-intermediates", tmp_path / "inner.npz"
    said = ctl(*words, "--dump-limit", 32).out
    assert list(np.load(tmp_path / "inner.npz")) == ["masked", "weights"]
    for part in ("2 of 4 inner tensors", "2 (32 B) did not fit", "from Add node mask"):
        assert part in said
    assert "x already had 1 NaN in 4 elements" in said

    assert "--force" in ctl(*words, status=1).err
    answer = ctl.json(*words, "--force", "--tensor", "inv*")
    assert list(answer["outputs"]) == ["y"]
    assert answer["intermediates"]["saved"] == ["inverse"]
    assert answer["intermediates"]["first_nan"]["node"] == "mask"


@pytest.mark.parametrize("words", [("--tensor", "a"), ("--dump-intermediates", "inner.txt")])
def test_dump_flags_that_make_no_sense_are_wrong_usage(ctl, words):
    assert ".npz" in ctl("run", "m", *words, status=2).err


@pytest.mark.slow
def test_minilm_in_stages_gives_what_it_gives_whole(client, minilm):
    ids = np.array([[101, 7592, 2088, 102, 0]])
    feed = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}
    found = client.intermediates(minilm, feed, tensors=["*Softmax*", "last_hidden_state"])
    [expected] = in_process(minilm, feed).values()
    assert len(found.values) == 7
    np.testing.assert_allclose(found.values["last_hidden_state"], expected, atol=1e-4)


@pytest.mark.slow
def test_activations_need_not_fit_in_memory_together(start_daemon):
    daemon, length, size = start_daemon(), 60, 64 << 20
    source = padded("", f"y = Neg(t{length})", "(float[N] x) => (float[N] y)", length)
    found = daemon.connect().intermediates(source, {"x": np.ones(size // 4, np.float32)}, limit=0)
    [worker] = children(daemon.process.pid, "inferd_daemon.compiler")
    peak = Path(f"/proc/{worker}/status").read_text().partition("VmHWM:")[2].split()[0]
    assert len(found.left_out) > length
    assert int(peak) << 10 < length * size // 4


@pytest.mark.slow
@pytest.mark.parametrize("embed", [True, False])
def test_a_compiled_model_shows_what_its_context_gives(
    client, optional, quantized, tmp_path, embed
):
    optional("onnxruntime_qnn")
    path, options = tmp_path / "npu.onnx", {"provider": "qnn"}
    client.compile(quantized["conv_qdq_fused"], path, options=options, embed_context=embed)
    found = client.intermediates(path, quantized_models.feed("conv"))
    assert "EPContext" in {tensor.op_type for tensor in found.tensors}
    assert found.values["y"].any()
