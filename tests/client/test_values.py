"""Every value that onnxruntime takes or gives, by lane and by gRPC."""

import enum

import ml_dtypes
import numpy as np
import pytest

import inferd
from small_models import in_process, model

ORDINARY = {
    "float": np.float32,
    "double": np.float64,
    "float16": np.float16,
    "bool": np.bool_,
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
SMALL = {
    "bfloat16": (ml_dtypes.bfloat16, 16),
    "float8e4m3fn": (ml_dtypes.float8_e4m3fn, 8),
    "float8e4m3fnuz": (ml_dtypes.float8_e4m3fnuz, 8),
    "float8e5m2": (ml_dtypes.float8_e5m2, 8),
    "float8e5m2fnuz": (ml_dtypes.float8_e5m2fnuz, 8),
    "float8e8m0": (ml_dtypes.float8_e8m0fnu, 8),
    "int4": (ml_dtypes.int4, 4),
    "uint4": (ml_dtypes.uint4, 4),
    "int2": (ml_dtypes.int2, 2),
    "uint2": (ml_dtypes.uint2, 2),
}
SHAPES = [(), (0,), (2, 0), (1,), (3, 5), (3, 7, 401)]
TEXT = ["", "plain", "naïve café", "日本語", "🙂", "line\nbreak", "nul\0inside", "x" * 5000]


def graph(inputs, outputs, nodes, **options):
    return model(f"({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {nodes} }}", **options)


def identities(**types):
    """For each name, an input of that type and an output `NAME_out` that repeats it."""
    return graph(
        [f"{kind} {name}" for name, kind in types.items()],
        [f"{kind} {name}_out" for name, kind in types.items()],
        " ".join(f"{name}_out = Identity({name})" for name in types),
    )


def casts_and_repeats(kinds):
    """Each input is an output too, and `NAME_float` shows what onnxruntime took it for."""
    inputs = [f"{kind}[] x_{kind}" for kind in kinds]
    outputs = inputs + [f"float[] x_{kind}_float" for kind in kinds]
    nodes = " ".join(f"x_{kind}_float = Cast<to = 1>(x_{kind})" for kind in kinds)
    return graph(inputs, outputs, nodes, opset=25, ir_version=13)


ZIP_MAPS = """by_number = ai.onnx.ml.ZipMap<classlabels_int64s = [7, -1, 3]>(x)
    by_name = ai.onnx.ml.ZipMap<classlabels_strings = ["cat", "chien", "ネコ"]>(x)"""
ZIPPED = ["seq(map(int64, float)) by_number", "seq(map(string, float)) by_name"]

MODELS = {
    "ordinary": identities(**{f"x_{kind}": f"{kind}[]" for kind in ORDINARY}),
    "small": casts_and_repeats(SMALL),
    "floats": identities(x="float[]"),
    "strings": identities(x="string[]"),
    "sequences": identities(numbers="seq(float[])", words="seq(string[])"),
    "zipmap": graph(["float[N,3] x"], ZIPPED, ZIP_MAPS),
    "maps": graph(
        ["map(string, float) scores", "map(int64, float) counts"],
        ["float[1,2] dense", "float[1,2] placed"],
        """dense = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "é"]>(scores)
        placed = ai.onnx.ml.DictVectorizer<int64_vocabulary = [5, 1]>(counts)""",
    ),
    "optionals": graph(
        ["optional(float[]) x", "optional(seq(int64[])) items"],
        ["bool has_x", "optional(float[]) x_out", "optional(seq(int64[])) items_out"],
        "has_x = OptionalHasElement(x) x_out = Identity(x) items_out = Identity(items)",
    ),
    "mixed": graph(
        ["float[N,3] x", "string[] text", "seq(float[]) items", "optional(float[]) maybe"],
        [
            "bfloat16[N,3] half",
            "string[] text_out",
            "seq(float[]) items_out",
            "optional(float[]) maybe_out",
            *ZIPPED,
        ],
        f"""half = Cast<to = 16>(x) text_out = Identity(text) items_out = Identity(items)
        maybe_out = Identity(maybe) {ZIP_MAPS}""",
    ),
    "default": model(
        "(float[2] x, float[2] k) => (float[2] y) { twice = Add(k, k) y = Add(x, twice) }",
        {"k": np.float32([1, 2])},
    ),
    "constant": model("() => (int64[2] y) { y = Constant<value = int64[2] {4, 2}>() }"),
    "wide": identities(**{f"input_with_a_long_name_{n}": "int32[]" for n in range(2000)}),
}


@pytest.fixture(scope="module")
def loaded():
    return set()


@pytest.fixture
def run(either_client, loaded):
    def infer(key, feed, **options):
        if key not in loaded:
            either_client.load(MODELS[key], f"values-{key}")
            loaded.add(key)
        return either_client.infer(f"values-{key}", feed, **options)

    return infer


@pytest.fixture
def check(run):
    """Asserts that the daemon answers as onnxruntime does, and returns the answer."""

    def compare(key, feed):
        outputs = run(key, feed)
        assert_same(outputs, in_process(MODELS[key], feed))
        return outputs

    return compare


def assert_same(actual, expected):
    """Equal in kind, order, type, shape and bits."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs)
    elif isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype == object:
            assert actual.tolist() == expected.tolist()
        else:
            assert actual.tobytes() == expected.tobytes()
    else:
        assert actual == expected


def random_bits(dtype, shape, bits=None):
    """Any pattern of bits, so that NaNs, infinities and subnormals are among them."""
    width = np.dtype(dtype).itemsize
    bits = bits or (1 if dtype is np.bool_ else 8 * width)
    return np.random.default_rng(0).integers(2**bits, size=shape, dtype=f"u{width}").view(dtype)


def strings(value):
    return np.array(value, dtype=object)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_ordinary_types_come_back_bit_exact_in_any_shape(check, shape):
    feed = {f"x_{kind}": random_bits(dtype, shape) for kind, dtype in ORDINARY.items()}
    assert_same(list(check("ordinary", feed).values()), list(feed.values()))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_small_and_packed_types_come_back_bit_exact_and_mean_the_same(run, shape):
    feed = {f"x_{kind}": random_bits(dtype, shape, bits) for kind, (dtype, bits) in SMALL.items()}
    outputs = run("small", feed)
    for name, array in feed.items():
        assert_same(outputs[name], array)
        np.testing.assert_array_equal(outputs[f"{name}_float"], array.astype(np.float32), name)


def test_lists_and_rows_become_small_types(run):
    expected = {f"x_{kind}": np.ones((2, 3), dtype) for kind, (dtype, _) in SMALL.items()}
    for value in (lambda _: [[1, 1, 1], [1, 1, 1]], list, np.asfortranarray):
        feed = {name: value(array) for name, array in expected.items()}
        assert_same(run("small", feed, outputs=list(feed)), expected)


@pytest.mark.parametrize(
    "text", [TEXT, [TEXT[:4], TEXT[4:]], "日本語", [], [[], []]], ids=lambda text: np.shape(text)
)
def test_strings_come_back_exact(check, text):
    assert_same(check("strings", {"x": strings(text)})["x_out"], strings(text))


def test_every_spelling_of_text_means_the_same(run):
    words = ["é", "full", "", "日本"]
    encoded = [word.encode() for word in words]
    spellings = [
        words,
        encoded,
        strings(encoded),
        np.array(words),
        np.array(words, ">U4"),
        np.array(encoded),
        np.array(words, np.dtypes.StringDType()),
        np.array(words[::-1])[::-1],
    ]
    for spelling in spellings:
        assert_same(run("strings", {"x": spelling})["x_out"], strings(words))


LAYOUTS = {
    "fortran": np.asfortranarray,
    "transposed": np.transpose,
    "strided": lambda a: a[::2, 1::3],
    "reversed": lambda a: a[::-1, ::-1],
    "big-endian": lambda a: a.astype(">f4"),
    "big-endian-strided": lambda a: a.astype(">f4").T[::-2],
    "read-only": lambda a: np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape),
    "misaligned": lambda a: np.frombuffer(b"?" + a.tobytes(), a.dtype, offset=1),
    "broadcast": lambda a: np.broadcast_to(a[0], (9, *a.shape)),
    "field": lambda a: np.rec.fromarrays([a.astype("u1"), a]).f1,
    "unmasked": np.ma.array,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_memory_layout_makes_no_difference(run, layout):
    for side in (4, 200):  # In the frame, and in the payload.
        array = LAYOUTS[layout](np.arange(side * side, dtype=np.float32).reshape(side, side) % 251)
        assert_same(run("floats", {"x": array})["x_out"], np.array(array, np.float32))


@pytest.mark.parametrize("count", [0, 1, 3, 6000])
def test_sequences_of_any_length_keep_each_item_its_shape(check, count):
    shapes = [(2, 3), (), (0,), (5,)]
    numbers = [np.full(shapes[n % 4], n, np.float32) for n in range(count)]
    words = [np.full(shapes[n % 4], f"é{n}", object) for n in range(count)]
    outputs = check("sequences", {"numbers": numbers, "words": words})
    assert_same(outputs, {"numbers_out": numbers, "words_out": words})


@pytest.mark.parametrize("rows", [[[1, 2], [3, 4]], [[1], [2, 3.5], []], [1, 2], [[], []]], ids=str)
def test_a_list_given_for_a_sequence_is_split_into_its_items(run, rows):
    outputs = run("sequences", {"numbers": rows, "words": ["a", "bc"]})
    assert_same(outputs["numbers_out"], [np.array(row, np.float32) for row in rows])
    assert_same(outputs["words_out"], [strings("a"), strings("bc")])


@pytest.mark.parametrize("rows", [0, 1, 2000])
def test_zipmap_gives_a_list_of_dicts(check, rows):
    outputs = check("zipmap", {"x": np.random.default_rng(0).random((rows, 3), np.float32)})
    assert [set(row) for row in outputs["by_name"]] == [{"cat", "chien", "ネコ"}] * rows


def test_maps_are_taken_as_dicts(check):
    feed = {"scores": {"é": 0.1, "a": 2.0}, "counts": {1: 3}}
    assert check("maps", feed)["placed"].tolist() == [[0, 3]]


@pytest.mark.parametrize(
    "feed",
    [
        {},
        {"x": None, "items": None},
        {"x": np.float32([1, 2]), "items": None},
        {"x": np.float32([]), "items": [np.int64([3]), np.int64([])]},
        {"items": []},
    ],
    ids=["omitted", "none", "tensor", "sequence", "empty"],
)
def test_optionals_are_their_value_or_none(run, feed):
    x, items = feed.get("x"), feed.get("items")
    expected = {"has_x": np.array(x is not None), "x_out": x, "items_out": items}
    assert_same(run("optionals", feed), expected)


@pytest.mark.parametrize("items", [[np.float32([1, 2]), np.float32([])], []], ids=["two", "none"])
@pytest.mark.parametrize("maybe", [None, np.float32([5])], ids=["absent", "present"])
def test_a_small_typed_output_can_stand_beside_any_other_value(run, items, maybe):
    x = np.float32([[0.5, 1, -3]])
    outputs = run("mixed", {"x": x, "text": strings(TEXT), "items": items, "maybe": maybe})
    assert_same(
        outputs,
        {
            "half": x.astype(ml_dtypes.bfloat16),
            "text_out": strings(TEXT),
            "items_out": items,
            "maybe_out": maybe,
            **in_process(MODELS["zipmap"], {"x": x}),
        },
    )


def test_an_initializer_that_is_an_input_can_be_overridden_for_one_call(check, run):
    x = np.float32([10, 20])
    assert check("default", {"x": x, "k": np.float32([5, 5])})["y"].tolist() == [20, 30]
    assert check("default", {"x": x})["y"].tolist() == [12, 24]
    assert run("default", {"x": x, "k": None})["y"].tolist() == [12, 24]


def test_a_model_needs_no_inputs(check):
    assert check("constant", {})["y"].tolist() == [4, 2]


def test_thousands_of_inputs_outgrow_a_frame_and_still_arrive(run):
    feed = {f"input_with_a_long_name_{n}": np.full(n % 9, n, np.int32) for n in range(2000)}
    assert_same(run("wide", feed), {f"{name}_out": array for name, array in feed.items()})


@pytest.mark.parametrize("megabytes", [5, 70, pytest.param(1100, marks=pytest.mark.slow)])
def test_large_tensors_arrive_intact_with_nothing_to_configure(run, megabytes):
    x = np.arange(megabytes * 250_000, dtype=np.uint32).view(np.float32)
    y = run("floats", {"x": x})["x_out"]
    assert np.array_equal(y.view(np.uint32), x.view(np.uint32))


def test_lists_take_the_type_that_the_model_declares(run):
    feed = {f"x_{kind}": [[0, 1], (True, 0.0)] for kind in ORDINARY}
    feed |= {"x_float": 0.1, "x_uint64": [1, 2**64 - 1], "x_int64": [-(2**63)], "x_int8": []}
    expected = [np.array(feed[f"x_{kind}"], dtype) for kind, dtype in ORDINARY.items()]
    assert_same(list(run("ordinary", feed).values()), expected)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("int64", 1.5),
        ("int64", 2**63),
        ("int32", float("nan")),
        ("uint8", 256),
        ("uint64", -1),
        ("bool", 2),
        ("float", 2**24 + 1),
        ("float", 1e39),
        ("float16", 70000.0),
        ("float", "1"),
    ],
)
def test_a_list_is_refused_where_conversion_would_lose_something(run, kind, value):
    feed = {f"x_{each}": [0] for each in ORDINARY} | {f"x_{kind}": [value]}
    with pytest.raises(inferd.InvalidArgument, match=f"input 'x_{kind}' .*; the model takes"):
        run("ordinary", feed)


@pytest.mark.parametrize("size", [4, 100_000])
def test_outputs_own_their_memory(run, size):
    x = np.ones(size, np.float32)
    first = run("floats", {"x": x})["x_out"]
    run("floats", {"x": x * 2})
    assert first.flags.owndata
    assert first.flags.writeable
    assert_same(first, x)


def test_outputs_can_be_chosen_and_come_in_the_order_asked_for(run):
    feed = {"x": [[1, 2, 3]]}
    for wanted, expected in [
        (["by_name", "by_number", "by_name"], ["by_name", "by_number"]),
        (("by_name",), ["by_name"]),
        ("by_name", ["by_name"]),
        (None, ["by_number", "by_name"]),
    ]:
        assert list(run("zipmap", feed, outputs=wanted)) == expected


def test_a_name_may_be_any_kind_of_string(either_client, run):
    run("floats", {"x": 0})
    names = enum.Enum("Names", {"model": "values-floats", "x": "x", "y": "x_out"}, type=str)
    for model_name, x, y in (names, np.array([name.value for name in names])):
        assert either_client.infer(model_name, {x: 3}, outputs=y) == {"x_out": 3}
