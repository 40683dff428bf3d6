"""What a config.pbtxt says about shapes and results is honoured, or its model is refused."""

import shutil
from contextlib import closing

import numpy as np
import pytest

from harness import Daemon, wait_until
from small_models import add, model, relu
from traffic import traffic

SCALAR = model("(float x) => (float y) { y = Neg(x) }")
SCORES = model("(float[N,4] x) => (float[N,4] y, int64[N,4] z) { y = Relu(x) z = Cast<to=7>(x) }")
BLOCKS = model("(float[N,6,T,U] x) => (float[N,6,T,U] y) { y = Neg(x) }")
LABELLED = """
max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 format: FORMAT_NCHW dims: [1, 2, 2] reshape { shape: [4] } }
output { name: "y" data_type: TYPE_FP32 dims: [4] label_filename: "labels.txt" }
parameters { key: "classes" value { string_value: "cat,dog" } }
"""
LABELS = "cat\r\ngroßer Hund\r\n\r\n"


def both(text, max_batch_size=0):
    """A config that says the same of the input and of the output."""
    return (
        f'max_batch_size: {max_batch_size} input {{name: "x" {text}}} output {{name: "y" {text}}}'
    )


@pytest.fixture(scope="module")
def triton(optional):
    return optional("tritonclient.grpc")


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with closing(Daemon(model_repository=tmp_path_factory.mktemp("repository"))) as own:
        yield own.start()


@pytest.fixture
def peer(triton, daemon):
    with triton.InferenceServerClient(daemon.address) as connected:
        yield connected


@pytest.fixture
def serve(daemon, peer, name):
    """Writes the test's folder in the repository, and loads it."""

    def load(content, config, labels=LABELS, version=1):
        folder = daemon.settings["model_repository"] / name
        (folder / str(version)).mkdir(parents=True, exist_ok=True)
        (folder / f"{version}/model.onnx").write_bytes(content)
        (folder / "config.pbtxt").write_text(config)
        (folder / "labels.txt").write_bytes(labels.encode())
        peer.load_model(name)

    return load


@pytest.fixture
def infer(triton, peer, name):
    """All the outputs of the test's model, or else the top classes of one."""

    def call(x, output=None, classes=0):
        (tensor := triton.InferInput("x", np.shape(x), "FP32")).set_data_from_numpy(np.float32(x))
        wanted = [triton.InferRequestedOutput(output, class_count=classes)] if output else None
        result = peer.infer(name, [tensor], outputs=wanted)
        if output:
            return np.vectorize(bytes.decode)(result.as_numpy(output)).tolist()
        return {each.name: result.as_numpy(each.name) for each in result.get_response().outputs}

    return call


@pytest.mark.parametrize(
    ("content", "config", "declared", "shape"),
    [
        (SCALAR, both("dims: [1] reshape { shape: [] }"), [1], (1,)),
        (SCALAR, both("dims: [1, 1]"), [1, 1], (1, 1)),
        (
            model("(float[N] x) => (float[N] y) { y = Neg(x) }"),
            both("dims: [1] reshape { shape: [] }", 8),
            [-1, 1],
            (3, 1),
        ),
        (
            BLOCKS,
            both("dims: [2, 3, -1, 1, -1] reshape { shape: [6, -1, -1] }", 8),
            [-1, 2, 3, -1, 1, -1],
            (2, 2, 3, 5, 1, 7),
        ),
    ],
    ids=["scalar", "implied", "batched", "free"],
)
def test_clients_see_the_configs_shapes(
    triton, peer, serve, infer, name, content, config, declared, shape
):
    serve(content, config)
    x = np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)
    np.testing.assert_array_equal(infer(x)["y"], -x, strict=True)
    metadata, served = peer.get_model_metadata(name), peer.get_model_config(name).config
    assert metadata.inputs[0].shape == metadata.outputs[0].shape == declared
    assert served.input[0].dims == served.output[0].dims == declared[bool(served.max_batch_size) :]
    assert served.input[0].HasField("reshape")
    with pytest.raises(triton.InferenceServerException, match=r"config\.pbtxt takes"):
        infer(np.ones(2))


def test_a_config_with_only_outputs_gets_a_batch_dimension_as_in_triton(peer, serve, infer, name):
    serve(relu(), 'output { name: "y" dims: [2, 2] reshape { shape: [4] } }')
    assert infer(np.ones((3, 4)))["y"].shape == (3, 2, 2)
    assert peer.get_model_config(name).config.input[0].dims == [4]


def test_an_output_that_does_not_fit_its_reshape_fails_the_call(triton, serve, infer):
    serve(add(1), 'output { name: "y" dims: [2, 2] reshape { shape: [4] } }')
    assert infer(np.ones(4))["y"].tolist() == [[2, 2], [2, 2]]
    with pytest.raises(triton.InferenceServerException, match=r"shape \[3\], but its config"):
        infer(np.ones(3))


def test_with_no_batch_dimension_the_whole_tensor_is_classified(peer, serve, infer, name):
    serve(SCORES, both("dims: [-1, 4]") + ' output { name: "z" dims: [-1, 4] }')
    x = [[1, 5, -2, 3], [9, 0, 0, 4]]
    assert peer.get_model_config(name).config.max_batch_size == 0
    assert infer(x, "y", 3) == ["9.000000:4", "5.000000:1", "4.000000:7"]
    assert infer(x, "z", 2) == ["9:4", "5:1"]


def test_a_swap_to_another_config_mixes_no_answer(client, serve, infer, name):
    for version in (1, 2):
        dims = [4] if version == 1 else [2, 2]
        config = f'max_batch_size: 8 output {{ name: "y" dims: {dims} reshape {{ shape: [4] }} }}'
        weights = {"k": np.float32(version)}
        content = model("(float[N,4] x) => (float[N,4] y) { y = Add(x, k) }", weights)
        serve(content, config, version=version)
    with traffic(*[lambda: infer(np.zeros((1, 4)))["y"]] * 3) as answers:
        for version in (1, 2) * 5:
            client.rollback(name, version)
            wait_until(lambda n=version: all(seen and seen[-1].max() == n for seen in answers))
    assert {(y.max(), y.shape) for seen in answers for y in seen} == {(1, (1, 4)), (2, (1, 2, 2))}


@pytest.mark.parametrize(
    ("config", "says"),
    [
        (
            "\nmax_batchsize: 8",
            "line 2: unknown key 'max_batchsize'; did you mean 'max_batch_size'",
        ),
        ('output { name: "y" label_file: "a" }', "did you mean 'label_filename'"),
        ('name: "other"', "has the name 'other', but its folder is"),
        ('runtime: "model.py"', "serves only ONNX"),
        ("sequence_batching { oldest { } }", "has sequence_batching"),
        ('ensemble_scheduling { step [ { model_name: "a" } ] }', "has ensemble_scheduling"),
        ("batch_input [ { kind: BATCH_ELEMENT_COUNT } ]", "has batch_input"),
        ('batch_output [ { target_name: "y" } ]', "has batch_output"),
        ('input { name: "x" allow_ragged_batch: true }', "has allow_ragged_batch"),
        ('output { name: "y" is_shape_tensor: true }', "has is_shape_tensor"),
        ('input { name: "x" is_non_linear_format_io: true }', "has is_non_linear_format_io"),
        ("model_transaction_policy { decoupled: true }", "has decoupled"),
        ('cc_model_filenames { key: "7.5" value: "a.onnx" }', "has cc_model_filenames"),
        ('model_operations { op_library_filename: "a.so" }', "has op_library_filename"),
        ('model_repository_agents { agents { name: "checksum" } }', "has agents"),
        ('input { name: "X" }', "input 'X', but the model's inputs are x"),
        ('input { name: "x" } input { name: "x" }', "list each once"),
        ('input { name: "x" optional: true }', "no default for it"),
        (both("data_type: TYPE_FP16"), r"'x' float16, but the model has float32\[batch,4\]"),
        (both("dims: [5]", 8), r"shape \[-1, 5\], but the model has float32\[batch,4\]"),
        (both("dims: [4]"), r"shape \[4\], but the model has"),
        (both("dims: [0]"), "at least 1"),
        (both("dims: [2, -1] reshape { shape: [-1, 2] }"), "as many elements"),
        ('output { name: "y" label_filename: "absent.txt" }', "absent.txt: No such file"),
        ('output { name: "y" label_filename: "../labels.txt" }', "in the model's folder"),
    ],
    ids=range(25),
)
def test_a_config_that_cannot_be_honoured_is_refused(triton, peer, serve, name, config, says):
    with pytest.raises(triton.InferenceServerException, match=says):
        serve(relu(), config)
    assert not peer.is_model_ready(name)


def test_labels_and_parameters_stay_with_a_version_when_the_repository_has_gone(
    triton, daemon, client, peer, serve, infer, name
):
    x = [[[[1, 5], [4, 3]]], [[[9, 0], [0, 0]]]]
    serve(SCORES, LABELLED, labels="wrong")
    serve(SCORES, LABELLED)
    serve(SCORES, LABELLED.replace("cat,dog", "ant"), labels="ant", version=2)
    assert infer(x, "y", 1) == [["5.000000:1"], ["9.000000:0:ant"]]
    client.rollback(name)
    shutil.rmtree(repository := daemon.settings["model_repository"])

    daemon.restart()

    assert client.model(name).state == "warm"
    wait_until(lambda: is_reachable(triton, peer))
    assert infer(x, "y", 3) == [
        ["5.000000:1:großer Hund", "4.000000:2", "3.000000:3"],
        ["9.000000:0:cat", "0.000000:1:großer Hund", "0.000000:2"],
    ]
    served = peer.get_model_config(name).config
    assert served.parameters["classes"].string_value == "cat,dog"
    assert served.input[0].format == served.input[0].FORMAT_NCHW
    assert [(each.name, each.label_filename) for each in served.output] == [("y", "labels.txt")]
    assert list(infer(x)) == ["y"]
    assert name in [each.name for each in peer.get_model_repository_index().models]
    repository.mkdir()


def is_reachable(triton, peer):
    try:
        return peer.is_server_ready()
    except triton.InferenceServerException:
        return False
