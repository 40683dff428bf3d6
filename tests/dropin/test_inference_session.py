"""`inferd.InferenceSession` gives and raises what onnxruntime's does."""

import copy
import inspect
import multiprocessing
import pickle
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import small_models
from harness import wait_until
from inferd import InferenceSession
from inferd.dropin.binding import IOBinding
from small_models import model, relu

X = np.array([[-1, 0, 1, 2]], np.float32)
Y = [[0, 0, 1, 2]]
SCALAR = model("(float x) => (float y) { y = Neg(x) }")
INTEGERS = model("(int64[N] x) => (int64[N] y) { y = Gather(k, x) }", {"k": [5, 6]})
TEXT = model("(string[N] x) => (string[N] y) { y = Identity(x) }")
SEQUENCE = model(
    "(seq(float[N]) x) => (seq(float[N]) y, int64 n) { y = Identity(x) n = SequenceLength(x) }"
)
OPTIONAL = model("(optional(float[N]) x) => (bool y) { y = OptionalHasElement(x) }")
DEFAULT = model("(float[4] x, float[4] k) => (float[] y) { y = Add(x, k) }", {"k": X[0]})
RESHAPE = model("(float[N] x) => (float[2,M] y) { y = Reshape(x, k) }", {"k": [2, -1]})
SEEDED = model("(float[N,4] x) => (float[N,4] y) { y = RandomNormalLike<seed = 3.0>(x) }")


@pytest.fixture(autouse=True)
def _named(daemon, monkeypatch):
    monkeypatch.setenv("INFERD_ADDRESS", daemon.address)


def spelled(value):
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tolist(), value.flags.writeable
    return [*map(spelled, value)] if isinstance(value, list) else value


def outcome(call):
    try:
        return spelled(call())
    except Exception as error:
        return type(error)


def options(*calls, **attributes):
    made = ort.SessionOptions()
    for name, value in attributes.items():
        setattr(made, name, value)
    for method, *arguments in calls:
        getattr(made, method)(*arguments)
    return made


def test_it_has_every_method_with_onnxruntimes_parameters():
    for ours, theirs in (
        (InferenceSession, ort.InferenceSession),
        (
            type(InferenceSession(relu()).io_binding()),
            ort.IOBinding,
        ),
    ):
        assert issubclass(ours, theirs)
        for name, real in inspect.getmembers(theirs, inspect.isfunction):
            given = inspect.signature(getattr(ours, name)).parameters
            assert [*given] == [*inspect.signature(real).parameters], name


@pytest.mark.parametrize(
    ("source", "names", "feed"),
    [
        *((relu(), names, {"x": X}) for names in (None, [], ("y",), ["y", "y"], ["z"], "y")),
        *(
            (relu(), None, {"x": value})
            for value in (
                *(X.tolist(), [X[0]], np.asfortranarray(np.tile(X, (2, 1))), X[:0]),
                *(np.ma.masked_array(X, X > 1), ort.OrtValue.ortvalue_from_numpy(X)),
                *(X.astype("d"), X.astype("F"), X[0], X[:, :2], [["a"] * 4], ((1, 2, 3, 4),), 1.0),
            )
        ),
        *((relu(), None, feed) for feed in ({}, {"x": X, "z": X}, {"x": X, "z": None})),
        (SCALAR, None, {"x": np.array(1, "f")}),
        *((INTEGERS, None, {"x": value}) for value in ([1.7], [2])),
        (RESHAPE, None, {"x": X[0, :3]}),
        *((TEXT, None, {"x": value}) for value in (["é"], np.array(["a"]), np.array([1], object))),
        (SEQUENCE, None, {"x": [X[0], X[0, :2]]}),
        *((OPTIONAL, None, feed) for feed in ({}, {"x": None}, {"x": X[0]})),
        *((DEFAULT, None, feed) for feed in ({"x": X[0]}, {"x": X[0], "k": -X[0]})),
    ],
    ids=lambda value: "model" if isinstance(value, bytes) else None,
)
def test_a_run_gives_or_raises_the_same_and_stays_shared(source, names, feed):
    ours, theirs = InferenceSession(source), ort.InferenceSession(source)
    assert outcome(lambda: ours.run(names, feed)) == outcome(lambda: theirs.run(names, feed))
    assert ours.shared_name


@pytest.mark.parametrize(("source", "value"), [(SCALAR, X), (relu(), None)], ids=["rank", "None"])
def test_a_value_that_only_onnxruntime_takes_is_run_in_process(source, value):
    ours, theirs, feed = InferenceSession(source), ort.InferenceSession(source), {"x": value}
    assert outcome(lambda: ours.run(None, feed)) == outcome(lambda: theirs.run(None, feed))
    assert not ours.shared_name


def test_it_describes_a_model_alike():
    described = onnx.load_from_string(relu())
    described.model_version, described.graph.doc_string, described.doc_string = 0, "inner", "outer"
    onnx.helper.set_model_props(described, {"rate": "16000"})
    for source in described.SerializeToString(), SCALAR, SEQUENCE, OPTIONAL, DEFAULT, RESHAPE:
        ours, theirs = InferenceSession(source), ort.InferenceSession(source)
        for getter in "get_inputs", "get_outputs", "get_overridable_initializers":
            assert [*map(str, getattr(ours, getter)())] == [*map(str, getattr(theirs, getter)())]
        for field, value in ours.get_modelmeta()._asdict().items():
            assert value == getattr(theirs.get_modelmeta(), field)
        for getter in "get_providers", "get_provider_options", "end_profiling":
            assert getattr(ours, getter)() == getattr(theirs, getter)()
        assert ours.shared_name


@pytest.mark.parametrize("source", ["/no/such.onnx", "hf://a/b/c.onnx", "/", b"junk", b"", 3])
def test_a_bad_model_raises_onnxruntimes_error_and_prints_nothing(source, capsys):
    assert outcome(lambda: InferenceSession(source)) is outcome(
        lambda: ort.InferenceSession(source)
    )
    assert "inferd" not in capsys.readouterr().err


def test_hints_and_file_names_make_no_second_model_but_options_that_matter_do(tmp_path):
    (first := tmp_path / "first.onnx").write_bytes(source := small_models.add(41))
    (second := tmp_path / "second.onnx").write_bytes(source)
    spinning = "add_session_config_entry", "session.intra_op.allow_spinning", "0"
    alike = [
        InferenceSession(first),
        InferenceSession(str(second), options(spinning, intra_op_num_threads=1)),
        InferenceSession(source, providers=ort.get_available_providers()),
    ]
    assert len({each.shared_name for each in alike}) == 1
    assert alike[0].shared_name.startswith("first-")
    assert alike[1].get_session_options().intra_op_num_threads == 1
    fixed = InferenceSession(relu(), options(("add_free_dimension_override_by_name", "batch", 3)))
    assert fixed.get_inputs()[0].shape == [3, 4]
    assert fixed.shared_name not in (None, InferenceSession(relu()).shared_name)


def test_config_entries_and_the_level_reach_the_daemon(client):
    level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    entry = "add_session_config_entry", "session.disable_prepacking", "1"
    session = InferenceSession(relu(), options(entry, graph_optimization_level=level))
    taken = client.model(session.shared_name).options
    assert (taken.optimization, taken.config) == ("basic", {entry[1]: "1"})
    assert taken.device == "cpu"


@pytest.mark.parametrize(
    ("source", "arguments", "why"),
    [
        (SEEDED, dict, "with a seed"),
        (relu(), lambda: {"sess_options": options(enable_profiling=True)}, "a profile"),
        (relu(), lambda: {"sess_options": options(optimized_model_filepath="o.onnx")}, "written"),
        (relu(), lambda: {"disabled_optimizers": ["ConstantFolding"]}, "disabled_optimizers"),
        (relu(), lambda: {"providers": ["CUDAExecutionProvider"]}, "lacks CUDAExecutionProvider"),
        (
            relu(),
            lambda: {"sess_options": options(("add_session_config_entry", "my.key", "1"))},
            "my.key",
        ),
        (
            relu(),
            lambda: {"sess_options": ort.InferenceSession(relu()).get_session_options()},
            "before inferd could record",
        ),
        (
            model("(float[N,4] x) => (float[N,4] y) { y = Mul(x, k) }", {"k": X}),
            lambda: {
                "sess_options": options(
                    ("add_initializer", "k", ort.OrtValue.ortvalue_from_numpy(-X))
                )
            },
            "an initializer",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_what_cannot_be_shared_runs_in_process_and_says_why_once(
    source, arguments, why, capsys, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        ours, theirs = (
            kind(source, **arguments()) for kind in (InferenceSession, ort.InferenceSession)
        )
        assert not ours.shared_name
        for _ in range(2):
            assert np.array_equal(ours.run(None, {"x": X}), theirs.run(None, {"x": X}))
        assert bool(ours.end_profiling()) == bool(theirs.end_profiling())
    (line,) = capsys.readouterr().err.splitlines()
    assert "runs in process" in line
    assert why in line


def test_custom_operators_run_in_process(optional, capsys):
    library = optional("onnxruntime_extensions").get_library_path()
    assert not InferenceSession(
        relu(), options(("register_custom_ops_library", library))
    ).shared_name
    assert "custom operators" in capsys.readouterr().err


def test_a_provider_that_nobody_has_is_passed_over_as_onnxruntime_does():
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = InferenceSession(
            relu(), providers=["CUDAExecutionProvider", "CPUExecutionProvider"]
        )
    session.set_providers([("CPUExecutionProvider", {})])
    assert (bool(session.shared_name), session.get_providers()) == (True, ["CPUExecutionProvider"])


def test_a_model_whose_files_have_gone_can_still_be_pickled_or_move_in_process(tmp_path):
    source = onnx.load_from_string(small_models.matmul(64))
    onnx.save(source, single := tmp_path / "single.onnx")
    onnx.save(source, split := tmp_path / "split.onnx", save_as_external_data=True)
    sessions, feed = [*map(InferenceSession, (single, split))], {"x": np.ones((1, 64), "f")}
    expected = ort.InferenceSession(split).run(None, feed)
    for file in tmp_path.iterdir():
        file.unlink()
    assert np.array_equal(pickle.loads(pickle.dumps(sessions[0])).run(None, feed), expected)
    assert sessions[1].get_tuning_results() == []
    assert (sessions[1].shared_name, sessions[1]._model_path) == (None, str(split))
    assert np.array_equal(sessions[1].run(None, feed), expected)


class Labelled(InferenceSession):
    def __init__(self, source, label):
        super().__init__(source, options(("add_free_dimension_override_by_name", "batch", 1)))
        self.label = label

    def predict(self):
        return self.label, self.get_inputs()[0].shape, self.run(None, {"x": X})[0].tolist()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_subclass_can_be_copied_and_sent_to_another_process():
    session = Labelled(relu(), "a")
    assert copy.deepcopy(session).predict() == ("a", [1, 4], Y)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map(Labelled.predict, [session] * 4) == [session.predict()] * 4


def test_run_async_calls_back_with_outputs_or_the_error():
    session, answers = InferenceSession(relu()), queue.Queue()
    for feed in X, X[0]:
        session.run_async(None, {"x": feed}, lambda *answer: answers.put(answer), "mine")
        outputs, data, error = answers.get(timeout=30)
        expected = ([Y], "mine", False) if feed is X else ([], "mine", True)
        assert ([each.tolist() for each in outputs], data, bool(error)) == expected


def test_terminate_stops_the_run_in_the_daemon(client):
    session, run_options = InferenceSession(small_models.counter()), ort.RunOptions()
    feed = {session.get_inputs()[0].name: np.array(2**60)}
    threading.Timer(0.2, setattr, [run_options, "terminate", True]).start()
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.Fail, match="terminate flag"):
        session.run(None, feed, run_options)
    wait_until(lambda: client.model(session.shared_name).errors)


@pytest.mark.parametrize("moves", [False, True])
@pytest.mark.parametrize("way", ["allocated", "address", "value"])
def test_a_binding_reads_and_writes_the_programs_own_memory(way, moves):
    session, x, y = InferenceSession(relu()), X.copy(), np.empty_like(X)
    binding = session.io_binding()
    if way == "allocated":
        binding.bind_cpu_input("x", x)
        binding.bind_output("y")
    elif way == "address":
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    else:
        binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(x))
        binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(y))
    if moves:
        session.get_tuning_results()
    for scale in 1, 2:
        x[:] = X * scale
        session.run_with_iobinding(binding)
        (value,), (array,) = binding.get_outputs(), binding.copy_outputs_to_cpu()
        assert isinstance(value, ort.OrtValue)
        for output in value.numpy(), array, array if way == "allocated" else y:
            assert output.tolist() == (np.array(Y) * scale).tolist()
    assert bool(session.shared_name) != moves


@pytest.mark.parametrize("kind", [ort.InferenceSession, InferenceSession])
def test_a_binding_copies_and_reuses_what_onnxruntimes_does(kind):
    binding, x = (session := kind(relu())).io_binding(), np.ones((1, 8), "f")
    with pytest.raises(RuntimeError):
        binding.bind_cpu_input("z", X)
    binding.bind_cpu_input("x", x[:, ::2])
    binding.bind_output("y")
    x += 1
    session.run_with_iobinding(binding)
    (held,) = binding.get_outputs()
    assert held.numpy().tolist() == [[1] * 4]
    binding.bind_cpu_input("x", X)
    session.run_with_iobinding(binding)
    assert held.numpy().tolist() == Y
    assert len(binding.get_outputs_as_ortvaluevector()) == 1
    assert binding._iobinding
    session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0].tolist() == Y
    assert isinstance(binding, IOBinding)
    assert isinstance(session.get_inputs()[0], ort.NodeArg)


def test_a_subclass_may_use_any_private_name():
    class Own(InferenceSession):
        _arguments = _tally = _share = _either = None

    first, second = Own(relu()).run(["y", "y"], {"x": X})
    assert first.tolist() == second.tolist() == Y
    assert not np.shares_memory(first, second)


def test_an_output_bound_with_the_wrong_shape_is_refused_and_not_written():
    session, y = InferenceSession(relu()), np.zeros((1, 2), "f")
    (binding := session.io_binding()).bind_cpu_input("x", X + 5)
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(y))
    with pytest.raises(RuntimeError, match="is bound to float32"):
        session.run_with_iobinding(binding)
    assert not y.any()


@pytest.mark.parametrize(
    ("source", "x"),
    [(relu(), X), (relu(), X[:0]), (SCALAR, np.array(2, "f"))],
    ids=["2d", "empty", "0d"],
)
def test_ort_values_go_in_and_come_out(source, x):
    feed, ours = {"x": ort.OrtValue.ortvalue_from_numpy(x)}, InferenceSession(source)
    arrays = [
        s.run_with_ort_values(None, feed)[0].numpy() for s in (ours, ort.InferenceSession(source))
    ]
    assert repr(arrays[0]) == repr(arrays[1])
    assert ours.shared_name


def test_a_call_past_the_daemons_limits_moves_in_process_under_other_threads(
    start_daemon, shared_cache, monkeypatch, capsys
):
    own = start_daemon(max_run_memory="2MB", max_queue=1, cache_dir=shared_cache)
    monkeypatch.setenv("INFERD_ADDRESS", own.address)
    session = InferenceSession(small_models.hungry())
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda n: session.run(None, {"n": [n]})[0] == 2, [10_000] * 200))
        assert session.shared_name  # A full queue was waited out.
        sizes = [10] * 50 + [10**6] * 2 + [10] * 50
        assert all(pool.map(lambda n: session.run(None, {"n": [n]})[0] == 2, sizes))
    assert capsys.readouterr().err.count("max_run_memory") == 1
