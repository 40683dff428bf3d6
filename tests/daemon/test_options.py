"""A model's options, and libraries of custom operators."""

import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest

import inferd
import small_models
from harness import Daemon

FEED = {"x": np.ones((2, 4), np.float32)}
FUSABLE = small_models.model(
    "(float[batch,4] x) => (float[batch,4] y) { h = MatMul(x, w) g = Add(h, b) y = Relu(g) }",
    {"w": np.eye(4, dtype=np.float32), "b": np.ones(4, np.float32)},
)
EACH_OPTION = [
    {"threads": 3},
    {"optimization": "basic"},
    {"config": {"session.disable_prepacking": "1"}},
    {"dimensions": {"batch": 2}},
    {"provider_options": {"use_arena": "0"}},
    {"warmup_shapes": {"x": (5, 4)}},
]


def operators_run(client, name):
    with client.trace(name) as capture:
        client.infer(name, FEED)
    return [
        event.args.op_type for event in client.pull_trace(capture.id).events if event.cat == "op"
    ]


@pytest.mark.parametrize("options", EACH_OPTION, ids=lambda options: next(iter(options)))
def test_each_option_is_stored_and_part_of_the_key(client, name, options):
    client.load(FUSABLE, name)

    assert not client.load(FUSABLE, name, options=options).cache_hit
    assert client.model(name).options == inferd.ModelOptions(**options)
    assert client.load(FUSABLE, name, options=inferd.ModelOptions(**options)).cache_hit
    assert (client.infer(name, FEED)["y"] == 2).all()


def test_the_optimisation_level_decides_what_runs(client, name):
    client.load(FUSABLE, name)
    assert operators_run(client, name) == ["FusedGemm"]

    client.load(FUSABLE, name, options={"optimization": "none"})
    assert operators_run(client, name) == ["MatMul", "Add", "Relu"]


def test_config_entries_reach_onnxruntime(client, name):
    config = {"optimization.disable_specified_optimizers": "GemmActivationFusion"}

    client.load(FUSABLE, name, options={"config": config})

    assert operators_run(client, name) == ["Gemm", "Relu"]


@pytest.fixture(scope="module")
def own_daemon():
    """No other module's models have threads in its engine, and its config names a plugin."""
    with closing(Daemon('[providers.npu]\npackage = "onnxruntime-ep-absent"')) as own:
        yield own.start()


def test_threads_are_started_as_asked(own_daemon):
    client, threads = own_daemon.connect(), Path(f"/proc/{own_daemon.engine_pid}/task")
    client.load(FUSABLE, "one", options={"threads": 1})
    before = len(list(threads.iterdir()))

    client.load(FUSABLE, "many", options={"threads": 21})

    assert len(list(threads.iterdir())) - before in (19, 20, 21)  # A command's may be ending.


def test_a_fixed_dimension_is_enforced(client, name):
    assert client.load(FUSABLE, name, options={"dimensions": {"batch": 1}}).inputs[0].shape == (
        1,
        4,
    )

    with pytest.raises(inferd.InvalidArgument, match=r"the model takes float32\[1,4\]"):
        client.infer(name, FEED)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thread": 1}, "unknown field `thread`; the options are threads"),
        ({"threads": 100_000}, "threads must be from 1 to 1024"),
        ({"optimization": "most"}, "'most'"),
        ({"dimensions": {"bach": 1}}, "no dimension 'bach' to fix; it has batch"),
        ({"dimensions": {"batch": 0}}, "must be at least 1"),
        ({"warmup_shapes": {"x": [1, 5]}}, r"x=\[1,5\] does not fit; the model takes x: float32"),
        ({"warmup_shapes": {"z": [1]}}, "does not fit"),
        ({"provider": "/tmp/evil.so"}, "there is no provider '/tmp/evil.so'; the daemon knows cpu"),
        ({"custom_ops": ["/tmp/evil.so"]}, "no library of custom operators called"),
        ({"provider_options": {"backend_path": "x"}}, r"names a path.*under \[providers\]"),
        ({"provider_options": {"qnn_saver": "libEvil.so"}}, "names a path"),
        ({"provider_options": {"anything": "../up"}}, "names a path"),
        ({"config": {"ep.context_file_path": "x"}}, "names a path.*may not ask for$"),
        ({"config": {"ep.qnnexecutionprovider.backend_path": "x"}}, "names a path"),
        ({"config": {"session.model_external_initializers_file_folder_path": "x"}}, "names a path"),
        ({"config": {"ep.context_enable": "1"}}, "not for clients to set"),
        ({"config": {"session.disable_prepaking": "1"}}, "nearest is 'session.disable_prepacking'"),
        ({"config": {"disable_quant_qdq": "1"}}, "nearest is 'session.disable_quant_qdq'"),
        ({"config": {"session.disable_prepacking": "true"}}, "is '0' or '1', not 'true'"),
        ({"config": {"session.intra_op_num_threads": "2"}}, "give the option 'threads'"),
    ],
)
def test_a_wrong_option_is_refused(client, options, message):
    with pytest.raises(inferd.InvalidArgument, match=message):
        client.load(FUSABLE, "never-loaded", options=options)


def test_a_compile_refuses_a_misspelt_config_entry_too(client):
    with pytest.raises(inferd.InvalidArgument, match=r"no config entry 'session\.prepack'"):
        client.compile_to_bytes(FUSABLE, options={"config": {"session.prepack": "1"}})


def test_a_plugin_that_is_not_installed_is_named(own_daemon):
    client = own_daemon.connect()

    with pytest.raises(
        inferd.FailedPrecondition, match="needs the plugin package onnxruntime-ep-absent"
    ):
        client.load(FUSABLE, "m", options={"provider": "npu"})


def test_custom_operators_are_asked_for_by_name(start_daemon, optional, tmp_path):
    installed = optional("onnxruntime_extensions").get_library_path()
    library = Path(shutil.copy(installed, tmp_path / "ops.so"))
    model = onnx.load_from_string(
        small_models.model("(string[N] x) => (string[N] y) { y = ai.onnx.contrib.StringUpper(x) }")
    )
    model.opset_import.add(domain="ai.onnx.contrib", version=1)
    source, options = model.SerializeToString(), {"custom_ops": ["text"]}
    daemon = start_daemon(config=f'[custom_ops]\ntext = "{library}"')
    client = daemon.connect()

    with pytest.raises(inferd.LoadFailed, match="StringUpper"):
        client.load(source, "shout")
    client.load(source, "shout", options=options)
    client.load(client.compile_to_bytes(source, options=options), "compiled")
    for name in ("shout", "compiled"):
        assert client.infer(name, {"x": ["quiet"]})["y"].tolist() == ["QUIET"]

    daemon.stop()
    library.write_bytes(library.read_bytes() + b"a new build")
    daemon.start()

    assert client.infer("shout", {"x": ["again"]})["y"].tolist() == ["AGAIN"]
    assert not client.model("shout").cache_hit
    with pytest.raises(inferd.LoadFailed, match="other libraries of custom operators"):
        client.infer("compiled", {"x": ["again"]})
