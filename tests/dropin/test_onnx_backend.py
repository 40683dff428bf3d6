"""onnx's own tests of each operator, through `inferd.InferenceSession` and through onnxruntime's.

Some of them fail in onnxruntime, so the two must agree with each other, errors included.
"""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.backend.test.loader import load_model_tests

from inferd import InferenceSession

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3000)]


def cases():
    with warnings.catch_warnings(action="ignore"):
        for case in load_model_tests(kind="node"):
            yield case.name, case.model, case.data_sets[0][0]


def outcome(kind, source, inputs):
    """The session, if one could be made, and what it describes and gives, or raises."""
    session = None
    try:
        session = kind(source)
        described = [str(each) for each in (*session.get_inputs(), *session.get_outputs())]
        feed = {each.name: value for each, value in zip(session.get_inputs(), inputs, strict=False)}
        return session, [described, session.run(None, feed)]
    except Exception as error:
        return session, type(error)


def as_fed(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def is_same(ours, theirs):
    if isinstance(theirs, np.ndarray):
        is_alike = isinstance(ours, np.ndarray) and ours.dtype == theirs.dtype
        return is_alike and np.array_equal(ours, theirs, equal_nan=theirs.dtype.kind == "f")
    if isinstance(theirs, list):
        is_alike = isinstance(ours, list) and len(ours) == len(theirs)
        return is_alike and all(map(is_same, ours, theirs))
    return ours == theirs


def test_every_case_gives_or_raises_what_it_does_in_process(daemon, monkeypatch, capsys):
    monkeypatch.setenv("INFERD_ADDRESS", daemon.address)
    onnxruntime.set_default_logger_severity(4)
    different, counts = {}, dict.fromkeys(["shared", "in process", "refused by both"], 0)
    for name, model, inputs in cases():
        source, inputs = model.SerializeToString(), [*map(as_fed, inputs)]
        _, theirs = outcome(onnxruntime.InferenceSession, source, inputs)
        session, ours = outcome(InferenceSession, source, inputs)
        if not is_same(ours, theirs):
            different[name] = ours, theirs
        elif isinstance(theirs, type):
            counts["refused by both"] += 1
        else:
            counts["shared" if session.shared_name else "in process"] += 1
    with capsys.disabled():
        print(counts)
    assert not different, "\n".join(f"{name}: {pair!s:.600}" for name, pair in different.items())
    assert counts["shared"] > 1000
