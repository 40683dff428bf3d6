"""What runs in process runs here, with the same signature and the same result."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import inferd
from inferd.types import ModelOptions
from inferd_daemon.compiler import saving
from inferd_daemon.compiler.build import build
from inferd_daemon.compiler.export import export
from inferd_daemon.ipc.artifacts import Recipe
from inferd_daemon.ipc.tasks import Build, Export, Source
from inferd_daemon.runtime import providers
from small_models import TWO_EQUAL_WEIGHTS, in_process, matmul, model, open_session

X = {"x": np.arange(8, dtype=np.float32).reshape(2, 4)}
TABLE = np.arange(4096, dtype=np.float32).reshape(1024, 4)
INSIDE = {
    "If": """y = If(go) <
        then_branch = a () => (float[N,4] t) { t = Gather(table, i) },
        else_branch = b () => (float[N,4] e) { e = Identity(x) }>""",
    "Loop": """twice = Constant<value = int64 {2}>()
        y = Loop(twice, go, x) <
        body = g (int64 n, bool on, float[N,4] a) => (bool o, float[N,4] b) {
            o = Identity(on)  rows = Gather(table, i)  b = Add(a, rows)
        }>""",
    "MatMul in If": """y = If(go) <
        then_branch = a () => (float[N,4] t) {
            r = Gather(table, i)  h = MatMul(r, wide)  t = MatMul(h, table)
        },
        else_branch = b () => (float[N,4] e) { e = Identity(x) }>""",
}


def assert_as_in_process(client, name, source, feed):
    answer = client.infer(name, feed)
    for output, expected in in_process(source, feed).items():
        np.testing.assert_array_equal(answer[output], expected, strict=True)


def test_an_old_model_whose_equal_weights_are_merged_takes_the_same_inputs(client, name):
    for source in (TWO_EQUAL_WEIGHTS, client.compile_to_bytes(TWO_EQUAL_WEIGHTS)):
        loaded = client.load(source, name)
        assert ([spec.name for spec in loaded.inputs], loaded.uncompiled_reason) == (["x"], "")
        assert_as_in_process(client, name, TWO_EQUAL_WEIGHTS, X)


def test_a_compiled_form_with_another_signature_is_never_used(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_drop_stale_inputs", lambda *_: None)
    (path := tmp_path / "model.onnx").write_bytes(TWO_EQUAL_WEIGHTS)
    (folder := tmp_path / "compiled").mkdir()
    source = Source(str(path), "old.onnx", (), False)
    recipe = Recipe(ModelOptions(), providers.find("cpu", {}))

    built = build(Build(source, recipe, str(folder), 10**9), lambda stage: None)
    assert "compiled form changes input" in built.description.uncompiled_reason
    assert ([spec.name for spec in built.description.inputs], built.checksums) == (["x"], {})
    with pytest.raises(inferd.LoadFailed, match="compiled form changes input"):
        export(Export(source, recipe, str(folder / "m.onnx"), True, None), lambda stage: None)


@pytest.mark.parametrize("kind", INSIDE)
def test_weights_inside_a_subgraph_may_be_external(client, name, tmp_path, kind):
    text = f"(float[N,4] x, int64[N] i, bool go) => (float[N,4] y) {{ {INSIDE[kind]} }}"
    proto = onnx.load_from_string(model(text))
    body = proto.graph.node[-1].attribute[0].g
    body.initializer.append(numpy_helper.from_array(TABLE, "table"))
    if "wide" in text:
        body.initializer.append(numpy_helper.from_array(TABLE.T % 3, "wide"))
    onnx.save(proto, path := tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    feed = X | {"i": np.array([5, 1000]), "go": np.array(True)}

    loaded = client.load(path, name)
    assert (loaded.uncompiled_reason, loaded.inputs[1].index_limit) == ("", 1024)
    assert_as_in_process(client, name, path, feed)
    np.testing.assert_array_equal(
        client.intermediates(name, feed).values["y"], in_process(path, feed)["y"]
    )
    (elsewhere := tmp_path / "elsewhere").mkdir()
    for threshold in (None, 1024):
        client.compile(path, elsewhere / "c.onnx", external_threshold=threshold)
        client.load(elsewhere / "c.onnx", name)
        assert_as_in_process(client, name, path, feed)


def test_a_constant_node_may_have_external_data(client, name, tmp_path):
    proto = onnx.load_from_string(model("(int64[N] i) => (float[N,4] y) { y = Gather(table, i) }"))
    constant = helper.make_node("Constant", [], ["table"], value=numpy_helper.from_array(TABLE))
    proto.graph.node.insert(0, constant)
    onnx.save(
        proto, path := tmp_path / "m.onnx", save_as_external_data=True, convert_attribute=True
    )
    assert client.load(path, name).batching.any_shape
    assert_as_in_process(client, name, path, {"i": np.array([5, 1000])})


@pytest.mark.parametrize(
    "nodes",
    [
        "y = RandomNormalLike<seed = 3.0>(x)",
        "r = RandomUniform<seed = 3.0, shape = [4]>()  y = Add(x, r)",
        """half = Constant<value = float {0.5}>()  on = Constant<value = bool {1}>()
        y = Dropout<seed = 3>(x, half, on)""",
        """s = ReduceSum<keepdims = 0>(x)  go = Equal(s, s)  y = If(go) <
            then_branch = a () => (float[N,4] t) { t = RandomUniformLike<seed = 3.0>(x) },
            else_branch = b () => (float[N,4] e) { e = Identity(x) }>""",
    ],
    ids=["like", "no input", "dropout", "in a branch"],
)
def test_a_seeded_operator_draws_the_sequence_that_it_does_in_process(client, name, nodes):
    source = model(f"(float[N,4] x) => (float[N,4] y) {{ {nodes} }}")
    session = open_session(source)
    expected = [session.run(None, X)[0].tobytes() for _ in range(43)]
    client.load(source, name)
    assert [client.infer(name, X)["y"].tobytes() for _ in range(3)] == expected[:3]
    crowd = client.infer_many(name, [X] * 40)
    assert sorted(answer["y"].tobytes() for answer in crowd) == sorted(expected[3:])


def described():
    proto = onnx.load_from_string(matmul(4))
    helper.set_model_props(proto, {"names": "{0: 'cat', 1: '犬'}", "chars": "a\nb\x1b" * 500})
    proto.producer_name, proto.domain, proto.doc_string = "pytorch", "org.example", "Sorts pets."
    return proto.SerializeToString()


def assert_described(found, source):
    meta = open_session(source).get_modelmeta()
    assert found.metadata == meta.custom_metadata_map != {}
    assert (found.producer, found.domain, found.description, found.graph_name) == (
        ("pytorch", "org.example", "Sorts pets.", meta.graph_name)
    )


def test_metadata_can_be_read_while_the_model_is_cold_too(daemon, either_client, name):
    assert_described(either_client.load(described(), name), described())
    either_client.unload(name)
    assert_described(either_client.model(name), described())
    shown = daemon.ctl("model", "show", name).stdout
    assert "names: {0: 'cat', 1: '犬'}" in shown
    assert ("\x1b" in shown, len(shown) < 2000) == (False, True)


def test_metadata_that_is_not_utf8_does_not_fail_the_load(client, name):
    source = described().replace(b"Sorts", b"Sort\xe9")
    assert client.load(source, name).description == "Sort\ufffd pets."


def test_a_model_in_the_ort_format_is_served_traced_and_inspected(client, name, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path := tmp_path / "pets.ort")
    options.log_severity_level = 3
    onnxruntime.InferenceSession(described(), options)

    for source in (path, path.read_bytes()):
        loaded = client.load(source, name)
        assert (loaded.inputs[0].describe(), loaded.batching.any_shape) == (
            "float32[batch,4]",
            True,
        )
        assert_described(loaded, path)
        assert_as_in_process(client, name, path, X)
    assert client.profile(name, X)[1].report().operators[0].op_type == "MatMul"
    assert list(client.intermediates(name, X).values) == ["y"]
    with pytest.raises(inferd.LoadFailed, match="onnxruntime cannot load"):
        client.load(path.read_bytes()[:200], name)
