import contextlib
import json
import random
import re

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

import inferd
from inferd.inputs.files import read_input, read_inputs, read_typed
from inferd.inputs.saving import check_output_path, to_jsonable, write_outputs
from inferd.transport.credentials import read_secret
from inferd.types import ValueSpec
from inferd.wire import dtypes

X = ValueSpec("x", "float32", ("batch", "features"))
MATRIX = np.array([[1.5, -2, 3], [0.25, 5, 600]], np.float32)
IDS = ValueSpec("ids", "int64", ("batch", "sequence"))
MASK = ValueSpec("mask", "int64", ("batch", "sequence"))
TEXT = ValueSpec("text", "string", ("batch",))


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def assert_same(actual, expected):
    if isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert type(actual) is type(expected)
    assert json.dumps(to_jsonable(actual)) == json.dumps(to_jsonable(expected))


TABLES = {
    "plain": "1.5,-2,3\n0.25,5,600",
    "excel": "\ufeffa,b,c\r\n1.5,-2,3\r\n0.25,5,600\r\n,,\r\n\r\n",
    "utf-16": "a\tb\tc\r\n1.5\t-2\t3\r\n0.25\t5\t600\r\n".encode("utf-16"),
    "big-endian utf-16": "\ufeff1.5,-2,3\n0.25,5,600\n".encode("utf-16-be"),
    "latin-1 header": "größe,b,c\n1.5,-2,3\n0.25,5,600\n".encode("latin-1"),
    "old mac": "1.5,-2,3\r0.25,5,600\r",
    "decimal commas": "a;b;c\n1,5;-2;3\n0,25;5;600\n",
    "quoted decimal commas": '"1,5",-2,3\n"0,25",5,600\n',
    "separator line": "sep=;\n1.5;-2;3\n0.25;5;600\n",
    "pandas index": ",a,b,c\n7,1.5,-2,3\n9,0.25,5,600\n",
    "pandas index saved twice": ",Unnamed: 0,a,b,c\n0,0,1.5,-2,3\n1,1,0.25,5,600\n",
    "pandas unnamed": ",0,1,2\n0,1.5,-2,3\n1,0.25,5,600\n",
    "pandas unnamed, no index": "0,1,2\n1.5,-2.0,3.0\n0.25,5.0,600.0\n",
    "r": '"a" "b" "c"\n"1" 1.5 -2 3\n"2" 0.25 5 600\n',
    "title": "Results; final\n\na,b,c\n1.5, \u22122, 3\n  \n0.25, 5, 6e2\n# end\n",
    "title in a spreadsheet": "Results,,\na,b,c\n1.5,-2,3\n,,\n0.25,5,600\n",
    "title and no header": "Results\n1.5,-2,3\n0.25,5,600\n",
    "comments": '#Made by hand\n#\n1.5,-2,3\n# 7,8,9\n# odd,"quote\n0.25,5,600\n## end"\n',
    "numbered rows": "#,a,b,c\n1,1.5,-2,3\n2,0.25,5,600\n",
    "a label like a comment": "label,x[0],x[1],x[2]\n# 1,1.5,-2,3\nb,0.25,5,600\n# end\n",
    "a quoted one": 'label,x[0],x[1],x[2]\n"# 1, best",1.5,-2,3\nb,0.25,5,600\n',
    "groups above names": "who,size,size,size\nid,x[0],x[1],x[2]\n7,1.5,-2,3\n8,0.25,5,600\n",
    "trailing commas": "1.5,-2,3,\n0.25,5,600,\n",
    "aligned": "  1.5   -2    3\n 0.25    5  600  \n",
    "subscripts": "label,x[2],x[0],x[1]\ncat,3,1.5,-2\ndog,600,0.25,5\n",
}


@pytest.mark.parametrize("content", TABLES.values(), ids=TABLES)
def test_a_table_is_read_however_it_was_saved(saved, content):
    path = saved("X.CSV", content)
    assert_same(read_input(path, X), MATRIX)
    assert_same(read_inputs(path, [X])["x"], MATRIX)


def test_savetxt_gives_integers_and_a_column_is_one_sequence(tmp_path):
    np.savetxt(tmp_path / "ids.txt", [101, 2023, 102], header="token ids, from a tokenizer")
    assert_same(read_input(tmp_path / "ids.txt", IDS), np.array([[101, 2023, 102]]))


@pytest.mark.parametrize(
    ("name", "content", "declared", "shape"),
    [
        ("x.csv", "1,2,3,4\n5,6,7,8\n", ("batch", 1, 2, 2), (2, 1, 2, 2)),
        ("x.csv", "0,1,2,3\n4,5,6,7\n", (1, 1, 2, 4), (1, 1, 2, 4)),
        ("x.csv", "petal width\n1\n2\n3\n", ("batch", 1), (3, 1)),
        ("x.csv", "1\n2\n3\n", ("batch", 3), (1, 3)),
        ("x.csv", "1,2,3\n", ("n",), (3,)),
        ("x.csv", "x,y,z\n1,2,3\n", ("batch", 3), (1, 3)),
        ("x.txt", "7\n", (), ()),
        ("x.json", "[1,2,3]", ("batch", "n"), (1, 3)),
        ("x.json", "1", (1,), (1,)),
        ("x.json", "[]", ("batch", 4), (0, 4)),
    ],
)
def test_values_take_the_shape_that_the_model_declares(saved, name, content, declared, shape):
    assert read_input(saved(name, content), ValueSpec("x", "float32", declared)).shape == shape


@pytest.mark.parametrize(
    ("name", "content", "spec", "message"),
    [
        ("x.csv", "1,2\n3,four\n", X, "line 2, column 2: 'four' is not a number"),
        ("x.csv", "1,two\n3,4\n", X, "line 1, column 2: 'two' is not a number"),
        ("x.csv", "NA,NA\n3,4\n", X, "line 1, column 1: 'NA' is not a number"),
        ("x.csv", "1,2\n,4\n", X, "line 2, column 1: the value is missing"),
        ("x.csv", 'a\n1\n""\n3\n', IDS, "line 3, column 1: the value is missing"),
        ("x.csv", "1,2\n3\n", X, "line 2 has 1 values, but line 1 has 2"),
        ("x.csv", "weight\n1,5\n2,5\n", X, "line 1 names 1 columns"),
        ("x.csv", '1,"1,234"\n', X, "line 1, column 2: .* decimals or thousands"),
        ("x.csv", "0,5;1.200\n", X, "line 1, column 2: .* decimals or thousands"),
        ("x.csv", "0,1,2\n7,8,9\n", IDS, "line 1 may be data or pandas'"),
        ("x.csv", "1\n2\n", X, r"may be \[2,1\] or \[1,2\]"),
        ("x.csv", "1,2.5\n", IDS, "line 1, column 2: 2.5 is not a whole number"),
        ("x.csv", f"1,{2**63}\n", IDS, "line 1, column 2: .* outside the range of int64"),
        ("x.csv", "1,1e39\n", X, "line 1, column 2: 1e.39 is not a float32"),
        ("x.csv", "a,b\n", X, "no rows"),
        ("x.csv", "lost,lost\n3,4\n", X, "line 1, column 1: 'lost' is not a number"),
        ("x.csv", "a,b\nlost,gone\n3,4\n", X, r"line 1 or line 2 \('lost'\) may be the header"),
        ("x.csv", "a,b,c\nlost,,\n3,4,5\n", X, "line 1 or line 2 .* may be the header"),
        ("x.csv", "ids\n\nlost\n3\n", IDS, "line 1 or line 3 .* may be the header"),
        ("x.csv", "€5\n6\n", IDS, "line 1, column 1: '€5' is not a number"),
        ("x.csv", "ids\n1\n\n3\n", IDS, "line 3 is blank, and may be a missing value"),
        ("x.csv", "1,,3\n4,,6\n", X, "line 1, column 2: the value is missing"),
        ("x.csv", ",b,c\n1.5,2,3\n", X, "column 1 is headed like an index, but holds fractions"),
        ("x.csv", "x[0],x[2]\n1,3\n", X, "a column is missing or repeated"),
        ("x.csv", ",a,b\n0,1,2\n1,3,4\nTotal,4,6\n", X, "line 4 looks like totals"),
        ("x.csv", 'x,note\n1,"open\n2,b\n3,c\n', X, "line 2 is not CSV"),
        ("x.csv", "sentence\nHello\n", TEXT, r"line 1 \('sentence'\) names no input.*\.txt"),
        ("x.csv", "some\ntext\nhere\n", TEXT, "line 1 or line 2 .* may be the header"),
        ("x.csv", "text\na\ntext\nb\n", TEXT, "line 3 repeats the header"),
        ("x.csv", "text\n\nb\n", TEXT, "line 2 is blank"),
        ("x.csv", "text\na\n\nb\n", TEXT, "line 3 is blank"),
        ("x.txt", "id\ttext\n1\tHello\n".encode("utf-16"), TEXT, "line 1 names the input"),
        ("x.txt", "Hello".encode("utf-16-le"), TEXT, "control character .* save the file as UTF-8"),
        ("x.txt", "Hello".encode("utf-16")[:-1], TEXT, "its UTF-16 is damaged"),
        ("x.jsonl", '{"text": "a"}\n{"text": "b"}\n', TEXT, "line 2, column 1: .* JSON Lines"),
        ("x.txt", "ok\ngrün\n".encode("latin-1"), TEXT, "line 2: the text is not UTF-8"),
        ("x.json", "[[1,2],\n[3,]]", X, r"line 2, column \d: this is not JSON"),
        ("x.json", "[[1,2],[3]]", X, r"x\[1\] is not a list of 2 items"),
        ("x.json", "[[1,null]]", X, r"x\[0\]\[1\]: the value is missing"),
        ("x.json", "[[1e999]]", X, "too large"),
        ("x.json", '{"x": [1], "x": [2]}', X, "more than once"),
        ("x.json", "[[[1,2]]]", X, r"its shape is \[1,1,2\]"),
        ("x.json", '["a", 1]', TEXT, r"text\[1\]: 1 is not a string"),
        ("x.npy", "1,2\n", X, "not a whole .npy"),
        ("x.npz", b"PK\x03\x04", X, "not a whole .npz"),
        ("x.pb", "1,2\n", X, "TensorProto"),
    ],
)
def test_an_error_names_the_file_the_place_and_what_is_taken(saved, name, content, spec, message):
    path = saved(name, content)
    with pytest.raises(inferd.InvalidArgument, match=message) as caught:
        read_input(path, spec)
    assert str(caught.value).startswith(str(path))
    assert str(caught.value).endswith(spec.describe())


@pytest.mark.parametrize(
    "error",
    ["#REF!", "#NUM!", "#N/A", "#BEZUG!", "#ССЫЛКА!", "#¡REF!", "#NV", "#Num!", "####", "Err:502"],
)
def test_a_spreadsheets_error_is_named_wherever_it_stands(saved, error):
    for content, line in [
        ("1,2\n{},4\n5,6\n", 2),
        ("{},2\n3,4\n", 1),
        ("a;b\n{0};{0}\n3;4\n", 2),
        ("{}\n2\n3\n", 1),
        ("1\n2\n{}\n", 3),
    ]:
        message = re.escape(f"line {line}, column 1: {error!r} is not a number")
        with pytest.raises(inferd.InvalidArgument, match=message):
            read_input(saved("x.csv", content.format(error)), IDS)


@pytest.mark.parametrize(
    "content",
    [
        'text\n"a, b"\n# c\n',
        'Text\r\r\n"a, b"\r\r\n# c\r\r\n',
        'Reviews\n\ntext\n"a, b"\n# c\n\n',
        "Reviews, 2025\nid;text\n1;a, b\n;\n2;# c\n",
        "text\tid\r\na, b\t1\r\n# c\t2\r\n".encode("utf-16"),
    ],
)
def test_text_is_read_from_below_the_name_of_its_input(saved, content):
    assert read_input(saved("x.csv", content), TEXT).tolist() == ["a, b", "# c"]


def test_a_wide_text_input_is_split_as_its_header_is(saved):
    pairs = ValueSpec("text", "string", ("batch", "n"))
    assert read_input(saved("x.csv", "text[0];text[1]\na;b\n"), pairs).tolist() == [["a", "b"]]


def test_typed_digits_for_a_text_input_need_no_header():
    assert read_typed("007,42", TEXT).tolist() == ["007", "42"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_and_tokens_are_read_as_windows_saves_them(saved, encoding):
    assert read_input(saved("x.json", '["grün"]\r\n'.encode(encoding)), TEXT).tolist() == ["grün"]
    assert read_secret(saved("token", "secret\r\n".encode(encoding))) == "secret"


def test_a_header_names_inputs_of_different_types(saved):
    specs = [ValueSpec("age", "int64", ("batch", 1)), TEXT]
    path = saved(
        "people.csv", '# Exported today\n,Text,age,label\n0,"a, b",31,y\n \n1,007,45.0,n\n'
    )
    inputs = to_jsonable(read_inputs(path, specs))
    assert inputs == {"age": [[31], [45]], "text": ["a, b", "007"]}


def test_each_line_of_a_text_file_is_a_string(saved):
    path = saved("lines.txt", "\ufeff[1] Hello, world\r\n\r\ngrün\r\n")
    assert read_input(path, TEXT).tolist() == ["[1] Hello, world", "grün"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.json", '{"ids": [1], "maks": [1]}', "no input 'maks'; the model takes 'ids' as"),
        ("in.csv", "ids,maks\n1,1\n", "no input 'maks'; the model takes 'ids' as"),
        ("in.json", "[1]", "--input NAME=FILE"),
        ("in.csv", "5,6\n", "--input NAME=FILE"),
    ],
)
def test_values_that_name_no_input_are_refused(saved, name, content, message):
    with pytest.raises(inferd.InvalidArgument, match=message):
        read_inputs(saved(name, content), [IDS, MASK])


def test_numpys_default_types_are_converted_where_nothing_is_lost(tmp_path):
    np.save(tmp_path / "x.npy", np.asfortranarray(MATRIX.astype(">f8")))
    np.savez_compressed(tmp_path / "x.npz", MATRIX.astype(np.float64))
    assert_same(read_input(tmp_path / "x.npy", X), MATRIX)
    assert_same(read_inputs(tmp_path / "x.npz", [X])["x"], MATRIX)
    with pytest.raises(inferd.InvalidArgument, match=r"1\.5 is not an int64"):
        read_input(tmp_path / "x.npy", IDS)


def test_bfloat16_saved_by_numpy_is_read(tmp_path):
    array = MATRIX.astype(ml_dtypes.bfloat16)
    np.save(tmp_path / "x.npy", array)
    assert_same(read_input(tmp_path / "x.npy", ValueSpec("x", "bfloat16")), array)


def test_pickles_are_refused(tmp_path):
    np.save(tmp_path / "text.npy", np.array(["a"], dtype=object))
    with pytest.raises(inferd.InvalidArgument, match=r"pickled.*astype\(str\)"):
        read_input(tmp_path / "text.npy", TEXT)


def test_onnx_test_data_is_matched_by_name_or_else_by_number(saved, tmp_path):
    for names, first in [(("", ""), "ids"), (("mask", "ids"), "mask")]:
        for number, name in enumerate(names):
            tensor = numpy_helper.from_array(np.array([[number]]), name)
            saved(f"input_{number}.pb", tensor.SerializeToString())
        inputs = read_inputs(tmp_path, [IDS, MASK])
        assert len(inputs) == 2
        assert inputs[first].item() == 0


def test_a_missing_file_is_not_found(tmp_path):
    with pytest.raises(inferd.NotFound, match=r"absent\.npy"):
        read_input(tmp_path / "absent.npy", X)


SUFFIXES = [".npz", ".npy", ".json", ".pb", ".csv"]


def extremes(dtype):
    if dtype == "string":
        values = ["", ' a,"b";\r\n', "日本", "1", "x", "nan"]
    elif dtype == "bool":
        values = [True, False]
    elif "int" in dtype:
        limits = ml_dtypes.iinfo(dtypes.named(dtype))
        values = [int(limits.min), int(limits.max)]
    else:
        limits = ml_dtypes.finfo(dtypes.named(dtype))
        values = [limits.max, limits.smallest_subnormal, -0.0, 0.1, np.inf, np.nan]
    return np.array(values, dtypes.named(dtype)).reshape(-1, 2)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("dtype", dtypes.CODES)
def test_every_type_comes_back_from_every_format(tmp_path, suffix, dtype):
    path, array = tmp_path / f"out{suffix}", extremes(dtype)
    write_outputs({"y": array}, path)
    assert_same(read_input(path, ValueSpec("x", dtype, (None, None))), array)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("shape", [(), (1,), (3,), (3, 1), (1, 3)])
@pytest.mark.parametrize("dtype", ["int64", "string"])
def test_shapes_come_back_from_every_format(tmp_path, suffix, shape, dtype):
    path = tmp_path / f"out{suffix}"
    array = np.full(shape, "" if dtype == "string" else 0, dtypes.named(dtype))
    write_outputs({"495": array}, path)
    assert_same(read_input(path, ValueSpec("x", dtype, (None,) * len(shape))), array)


@pytest.mark.parametrize("suffix", [".npz", ".json", ".csv"])
def test_awkward_names_come_back(tmp_path, suffix):
    names = ["file", "allow_pickle", "/head/Add:0", "a.npy", "7", "Y", "y", "index"]
    outputs = {name: np.array([i, 10]) for i, name in enumerate(names)}
    write_outputs(outputs, tmp_path / f"out{suffix}")
    inputs = read_inputs(tmp_path / f"out{suffix}", [ValueSpec(n, "int64", (2,)) for n in names])
    assert to_jsonable(inputs) == to_jsonable(outputs)


@pytest.mark.parametrize("suffix", [".json", ".pb"])
@pytest.mark.parametrize(
    ("type_", "value"),
    [
        ("sequence(float32)", [MATRIX, MATRIX[:1]]),
        ("sequence(float32)", []),
        ("sequence(map(int64,float32))", [{1: 0.25, 2: 0.75}]),
        ("map(string,string)", {"y": "é", "b": "cc"}),
        ("optional(float32)", None),
        ("optional(float32)", MATRIX),
        ("optional(sequence(float32))", [MATRIX]),
    ],
)
def test_containers_come_back(tmp_path, suffix, type_, value):
    write_outputs({"y": value}, tmp_path / f"out{suffix}")
    assert_same(read_inputs(tmp_path / f"out{suffix}", [ValueSpec("y", type_)])["y"], value)


@pytest.mark.parametrize(
    ("name", "outputs"),
    [
        ("out.npy", {"a": MATRIX, "b": MATRIX}),
        ("out.pb", {"a": MATRIX, "b": MATRIX}),
        ("out.npz", {"a": [MATRIX]}),
        ("out.npz", {"a": np.array(["nul\0"], object)}),
        ("out.csv", {"a": MATRIX[None]}),
        ("out.csv", {"a": MATRIX, "b": MATRIX.T}),
        ("out.json", {"a": MATRIX[:0]}),
    ],
)
def test_a_format_that_would_lose_something_leaves_the_old_file(saved, tmp_path, name, outputs):
    path = saved(name, "old")
    with pytest.raises(inferd.InvalidArgument, match=f"cannot write .*{name}"):
        write_outputs(outputs, path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(("name", "message"), [("a.txt", r"\.npz"), ("no/a.npz", "no folder")])
def test_a_bad_output_path_is_refused_beforehand(tmp_path, name, message):
    with pytest.raises(inferd.InvalidArgument, match=message):
        check_output_path(tmp_path / name)


def test_json_is_strict():
    value = {"y": np.array([np.nan, -np.inf, 1]), "z": [{1: float("inf")}]}
    assert to_jsonable(value) == {"y": ["NaN", "-Infinity", 1.0], "z": [{"1": "Infinity"}]}


@pytest.mark.filterwarnings("ignore")  # numpy warns of headers that damage made look old.
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_damaged_file_raises_nothing_but_our_errors(tmp_path, suffix):
    path, generator = tmp_path / f"x{suffix}", random.Random(0)
    write_outputs({"x": MATRIX}, path)
    whole = path.read_bytes()
    for _ in range(300):
        data = bytearray(whole)
        start = generator.randrange(len(data))
        data[start : start + generator.choice([0, 1, 1, 1000])] = generator.randbytes(1)
        path.write_bytes(data)
        with contextlib.suppress(inferd.InvalidArgument):
            assert read_inputs(path, [X])["x"].dtype == np.float32
