"""The fuzzer's targets, without the fuzzer."""

import numpy as np
import pytest

from fuzz.seeds import PBTXT, models
from fuzz.targets import TARGETS
from inferd.wire.dtypes import cast


@pytest.mark.parametrize("name", TARGETS)
def test_each_target_accepts_its_seeds(name, tmp_path):
    assert {TARGETS[name].feed(seed, tmp_path) for seed in TARGETS[name].seeds()} == {True}


def test_an_empty_array_of_text_serves_as_an_empty_array_of_any_type():
    assert cast(np.array([], "U15"), "int4").dtype.name == "int4"


BAD = [
    ("address", b"unix:~nobody-at-all/a"),
    ("address", b"unix:/\xff"),
    ("config", b"listen = " + b"[" * 2000),
    ("config", b"max_lanes = " + b"1" * 5000),
    ("config", b'state_dir = "~\\u0000/a"'),
    ("config", b'state_dir = "/a\\u0000"'),
    ("pbtxt", b"a {" * 2000),
    ("pbtxt", PBTXT.replace(b'"2"', b'"%s"' % (b"2" * 5000))),
    ("stamp", b'\n\x10inferd.built_for\x12\xff\x7f{"a":' + b"[" * 9000),
    ("model", models()[0].replace(b"weights", b"weight\xff")),
    ("json", b"\0" + b"[" * 9000),
    ("json", b"\0[[1," + b"1" * 5000 + b"]]"),
    ("csv", b"\1" + b"1" * 5000),
]


@pytest.mark.parametrize(("name", "data"), BAD, ids=[name for name, _ in BAD])
def test_bad_input_gets_an_error_that_is_meant_for_users(name, data, tmp_path):
    assert not TARGETS[name].feed(data, tmp_path)
