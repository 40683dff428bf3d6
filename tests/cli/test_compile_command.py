"""`compile`: files that a user keeps, and loads later."""

import subprocess

import numpy as np
import onnx
import pytest

import inferd
import other_machine
import small_models
from command_line import InProcess
from harness import BIN, environment

FEED = {"x": np.ones((2, 64), np.float32)}
SOURCE = small_models.model(
    "(float[batch,64] x) => (float[batch,64] y) { h = MatMul(x, w) g = Add(h, b) y = Relu(g) }",
    {"w": np.arange(4096, dtype=np.float32).reshape(64, 64), "b": np.ones(64, np.float32)},
)


@pytest.fixture
def ctl(capsys, daemon):
    return InProcess(capsys, "--address", daemon.address)


def operators(model):
    return [node.op_type for node in model.graph.node]


def assert_loads_back(client, compiled, name):
    client.load(compiled, name)
    expected = small_models.in_process(SOURCE, FEED)["y"]
    assert client.infer(name, FEED)["y"].tobytes() == expected.tobytes()


def test_bytes_compile_to_bytes_that_load_back(client, name):
    compiled = client.compile_to_bytes(SOURCE)

    assert operators(onnx.load_from_string(compiled)) == ["FusedGemm"]
    assert_loads_back(client, compiled, name)


def test_a_compiled_file_is_shown_as_compiled_ahead_of_time(client, ctl, name):
    assert not client.load(SOURCE, name).precompiled
    assert client.load(client.compile_to_bytes(SOURCE), name).precompiled
    assert "ahead of time" in ctl("model", "show", name).out


def test_the_optimisation_level_is_honoured(client):
    compiled = client.compile_to_bytes(SOURCE, options={"optimization": "none"})

    assert operators(onnx.load_from_string(compiled)) == ["MatMul", "Add", "Relu"]


@pytest.mark.parametrize(("threshold", "external"), [(None, []), (1024, ["w"]), (0, ["b", "w"])])
def test_initializers_over_the_threshold_go_beside_the_model(
    client, tmp_path, name, threshold, external
):
    compiled = client.compile(SOURCE, tmp_path / "out.onnx", external_threshold=threshold)

    weights = onnx.load(tmp_path / "out.onnx", load_external_data=False).graph.initializer
    assert sorted(each.name for each in weights if each.external_data) == external
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        file.name for file in compiled.files
    ]
    assert_loads_back(client, tmp_path / "out.onnx", name)


def test_a_source_with_external_data_compiles_to_one_file(client, tmp_path, name):
    onnx.save(onnx.load_from_string(SOURCE), tmp_path / "in.onnx", save_as_external_data=True)

    assert_loads_back(client, client.compile_to_bytes(tmp_path / "in.onnx"), name)


def test_the_stamp_is_ordinary_metadata(client):
    (entry,) = onnx.load_from_string(client.compile_to_bytes(SOURCE)).metadata_props

    assert entry.key == "inferd.built_for"
    assert client.status().engines[0].runtime_version in entry.value


@pytest.mark.parametrize(
    ("difference", "named"), [("cpu", "avx1024"), ("runtime", "here it is 9.9.9")]
)
def test_another_machine_refuses_a_compiled_file(client, start_daemon, tmp_path, difference, named):
    compiled = client.compile_to_bytes(SOURCE)
    other = start_daemon(env=other_machine.environment(tmp_path, difference)).connect()

    with pytest.raises(inferd.LoadFailed, match=f"was compiled for .*{named}"):
        other.load(compiled, "m")


def test_a_compiled_file_is_not_compiled_again(client):
    with pytest.raises(inferd.InvalidArgument, match="compiled already"):
        client.compile_to_bytes(client.compile_to_bytes(SOURCE))


def test_a_compiled_file_takes_its_own_dimensions_again_but_no_others(client, name):
    compiled = client.compile_to_bytes(SOURCE, options=(fixed := {"dimensions": {"batch": 2}}))

    assert client.load(compiled, name, options=fixed).inputs[0].shape == (2, 64)
    with pytest.raises(inferd.InvalidArgument, match="no dimension 'batch' to fix"):
        client.load(compiled, name, options={"dimensions": {"batch": 3}})


@pytest.mark.parametrize(("path", "message"), [("m.ort", "end it in .onnx"), (None, "not a path")])
def test_a_wrong_destination_is_explained(client, path, message):
    with pytest.raises(inferd.InvalidArgument, match=message):
        client.compile(SOURCE, path)


def test_a_failed_compile_leaves_the_old_file(client, tmp_path):
    (path := tmp_path / "out.onnx").write_bytes(b"precious")

    with pytest.raises(inferd.LoadFailed, match="No Op registered for Nonsense"):
        client.compile(small_models.model("(float x) => (float y) { y = Nonsense(x) }"), path)

    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"precious"]


def test_the_command_replaces_no_side_file_without_force(ctl, tmp_path):
    (source := tmp_path / "in.onnx").write_bytes(SOURCE)
    (side := tmp_path / "out.onnx.data").write_bytes(b"precious")
    words = ("compile", source, "-o", tmp_path / "out.onnx", "--external-threshold", "1kB")

    assert "out.onnx.data exists" in ctl(*words, status=1).err
    assert sorted(tmp_path.iterdir()) == [source, side]
    assert side.read_bytes() == b"precious"
    assert "out.onnx.data (16.4 kB)" in ctl(*words, "--force").out


def test_the_command_works_in_a_pipe_with_no_daemon(client, tmp_path, name):
    done = subprocess.run(
        [BIN / "infer-ctl", "compile", "-", "-o", "-"],
        input=SOURCE,
        capture_output=True,
        env=environment(XDG_RUNTIME_DIR=tmp_path),
        check=True,
    )

    assert_loads_back(client, done.stdout, name)
