import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

import inferd
import small_models
from command_line import InProcess
from inferd.inputs.random import random_inputs
from inferd.types import ValueSpec
from inferd.wire import dtypes

TOKENS = ("batch", "sequence")
ENCODER = [
    ValueSpec("input_ids", "int64", TOKENS, index_limit=7),
    ValueSpec("attention_mask", "int64", TOKENS),
    ValueSpec("token_type_ids", "int64", TOKENS, index_limit=2),
    ValueSpec("position_ids", "int64", TOKENS, index_limit=512),
]


def shapes_of(inputs):
    return {name: value.shape for name, value in inputs.items()}


def test_an_encoder_gets_valid_ids_masks_and_positions():
    inputs = random_inputs(ENCODER, sizes={"batch": 20})
    assert set(shapes_of(inputs).values()) == {(20, 16)}
    assert set(inputs["input_ids"].flat) == set(range(7))
    assert (inputs["attention_mask"] == 1).all()
    assert (inputs["token_type_ids"] == 0).all()
    assert (inputs["position_ids"] == np.arange(16)).all()


def test_a_voice_gets_its_length_and_scales_near_one():
    specs = [
        ValueSpec("input", "int64", ("batch", "phonemes")),
        ValueSpec("input_lengths", "int64", ("batch",)),
        ValueSpec("scales", "float32", (3,)),
    ]
    inputs = random_inputs(specs, sizes={"phonemes": 40})
    assert inputs["input_lengths"].tolist() == [40]
    assert np.abs(inputs["scales"] - 1).max() < 0.2
    assert inputs["input"].min() > 0


@pytest.mark.parametrize("total", ["past + sequence", "total_sequence_length"])
def test_a_decoders_mask_and_positions_follow_its_past(total):
    specs = [
        ValueSpec("position_ids", "int64", TOKENS),
        ValueSpec("attention_mask", "int64", ("batch", total)),
        ValueSpec("key", "float32", ("batch", 2, "past", 8)),
    ]
    assert random_inputs(specs)["key"].shape == (1, 2, 0, 8)
    inputs = random_inputs(specs, sizes={"past": 5, "sequence": 2})
    assert inputs["attention_mask"].shape == (1, 7)
    assert inputs["position_ids"].tolist() == [[5, 6]]


@pytest.mark.parametrize(
    ("declared", "shape"),
    [
        (("N", "num_channels", "height", "width"), (1, 3, 224, 224)),
        ((None, 3, None, None), (1, 3, 224, 224)),
        (("unk_1", "unk_2", "unk_3", 3), (1, 224, 224, 3)),
        (("batch", "2*seq - 1", "seq//4"), (1, 31, 4)),
        (("batch", "floor(odd/2)"), (1, 16)),
        ((), ()),
        (None, (1,)),
    ],
)
def test_free_dimensions_get_usual_sizes(declared, shape):
    assert random_inputs([ValueSpec("x", "float32", declared)])["x"].shape == shape


@pytest.mark.parametrize("shape", [(), (50,)])
@pytest.mark.parametrize("dtype", dtypes.CODES)
def test_every_element_type_is_made(dtype, shape):
    value = random_inputs([ValueSpec("x", dtype, shape)])["x"]
    assert (value.dtype, value.shape) == (dtypes.named(dtype), shape)
    if "int" in dtype:
        assert (value.astype(np.int64) > 0).all()
    if "float" in dtype:
        assert np.isfinite(value.astype(np.float64)).all()


def test_onnxruntime_accepts_strings_sequences_maps_and_optionals():
    model = small_models.model("""(
        string[N] text, seq(float[2]) items, map(string, float) scores, optional(float[2]) extra
    ) => (string[N] same, int64 count, float[1,1] vector, bool present) {
        same = Identity(text)
        count = SequenceLength(items)
        vector = ai.onnx.ml.DictVectorizer<string_vocabulary = ["alder", "birch", "cedar"]>(scores)
        present = OptionalHasElement(extra)
    }""")
    specs = [
        ValueSpec("text", "string", ("N",)),
        ValueSpec("items", "sequence(float32)", (2,)),
        ValueSpec("scores", "map(string,float32)"),
        ValueSpec("extra", "optional(float32)", (2,)),
    ]
    outputs = small_models.in_process(model, random_inputs(specs))
    assert outputs["count"] == 3
    assert not outputs["present"]
    assert small_models.in_process(model, random_inputs(specs, shapes={"extra": (2,)}))["present"]


def test_the_seed_alone_decides_a_value():
    specs = [ValueSpec("a", "float32", (8,)), ValueSpec("b", "float32", (8,))]
    first = random_inputs(specs, seed=3)
    assert (random_inputs(specs, seed=3, given={"a": np.zeros(8)})["b"] == first["b"]).all()
    assert (random_inputs(specs, seed=4)["b"] != first["b"]).all()
    assert (first["a"] != first["b"]).all()


def test_given_arrays_and_whole_shapes_fix_the_other_inputs():
    ids = np.ones((2, 5), np.int64)
    inputs = random_inputs(ENCODER, given={"input_ids": ids})
    assert inputs["input_ids"] is ids
    assert set(shapes_of(inputs).values()) == {(2, 5)}
    assert set(shapes_of(random_inputs(ENCODER, shapes={"input_ids": (3, 4)})).values()) == {(3, 4)}


def test_an_input_with_a_default_is_left_alone():
    assert random_inputs([ValueSpec("bias", "float32", (4,), has_default=True)]) == {}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sizes": {"seq": 4}}, "no dimension 'seq'; its dimensions are batch, sequence"),
        ({"sizes": {"batch": -1}}, "0 or more"),
        ({"sizes": {"batch": 10**18}}, "does not fit in memory"),
        ({"sizes": {"batch": 4}, "given": {"input_ids": np.ones((2, 5))}}, "makes it 2"),
        ({"shapes": {"ids": (1, 2)}}, "no input 'ids'"),
        ({"shapes": {"input_ids": (2,)}}, r"takes int64\[batch,sequence\]"),
        ({"seed": -1}, "seed"),
    ],
)
def test_wrong_arguments_are_explained(arguments, message):
    with pytest.raises(inferd.InvalidArgument, match=message):
        random_inputs(ENCODER, **arguments)


def test_a_dimension_with_no_name_is_set_by_its_input_and_axis():
    specs = [ValueSpec("x", "float32", (None, 3, "?", "?"))]
    assert random_inputs(specs, sizes={"x.2": 48})["x"].shape == (1, 3, 48, 224)


VOICE_DETECTOR = """(float[?,?] input, float[2,?,4] state) => (float[?,?] y, float[?,?,?] next)
    <int64[4] pads = {0, 0, 0, 64}, int64[1] first = {0}> {
    y = Pad<mode = "reflect">(input, pads)
    means = ReduceMean(y, last)
    frame = Unsqueeze(means, first)
    wide = Concat<axis = 0>(frame, frame)
    next = Concat<axis = 2>(state, wide)
}"""
TEXT_RECOGNIZER = """(float[N,3,?,W] x) => (float[?,?,?] y) <int64[1] height = {2}> {
    row = MaxPool<kernel_shape = [48, 1], strides = [48, 1]>(x)
    y = Squeeze(row, height)
}"""
CLASSIFIER = """(float[?,?] X) => (seq(map(int64, float)) y) {
    y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1, 2]>(X)
}"""


@pytest.fixture
def ctl(capsys, daemon):
    return InProcess(capsys, "--address", daemon.address)


@pytest.mark.parametrize(
    ("graph", "setting"),
    [(VOICE_DETECTOR, "input.1=512"), (TEXT_RECOGNIZER, "x.2=48"), (CLASSIFIER, "X.1=3")],
    ids=["voice detector", "text recognizer", "classifier"],
)
def test_a_size_that_a_model_does_not_declare_is_found(ctl, client, name, graph, setting):
    client.load(small_models.model(graph, {"last": [1]}), name)
    found = ctl("run", name, "--random")
    assert f"--set {setting}\n" in found.err
    assert ctl("run", name, "--set", setting) == (found.out, "")
    assert setting in ctl("bench", name, "--warmup", 0, "--duration", "200ms").err


def test_profile_reports_on_the_size_that_it_found(ctl, tmp_path):
    (path := tmp_path / "classifier.onnx").write_bytes(small_models.model(CLASSIFIER))
    report = ctl.json("profile", path, "--runs", 2)
    assert (report["runs"], report["failed_runs"]) == (2, 0)


def test_sizes_that_are_not_found_are_named_as_flags_that_work(ctl, client, name):
    graph = "(float[N,?,width] x) => (float[N,?,?] y) { y = Add(x, k) }"
    client.load(small_models.model(graph, {"k": np.ones((5, 7), np.float32)}), name)
    advice = re.search("in place of (.*)", ctl("run", name, "--random", status=1).err)[1]
    assert advice == "--set N=1 --set x.1=16 --set width=224"
    corrected = shlex.split(advice.replace("=16", "=5").replace("=224", "=7"))
    assert "float32[1,5,7]" in ctl("run", name, *corrected).out


def test_the_package_imports_neither_onnx_nor_ml_dtypes():
    script = (
        "import sys, inferd.inputs.random, inferd.inputs.files, inferd.inputs.saving\n"
        "assert not {'onnx', 'ml_dtypes'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
