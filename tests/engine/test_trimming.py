"""`trim_padding`, and the finding that advises it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import inferd
from command_line import InProcess
from small_models import encoder, in_process, model, padded, relu

TRIM = {"trim_padding": "mask"}
MEAN = "m = ReduceMean<keepdims = 0>(kept, one)"


def run_lengths(client, name, *feeds):
    """The outputs of each call, and the lengths at which the model ran."""
    with client.trace(model=name) as capture:
        outputs = [client.infer(name, feed) for feed in feeds]
    trace = client.pull_trace(capture.id)
    casts = (each for each in trace.events if each.args.op_type == "Cast")
    return outputs, [int(each.args.inputs.rstrip("]").split(",")[1]) for each in casts]


def test_a_length_runs_whole_once_and_then_trimmed_with_the_same_outputs(either_client, name):
    either_client.load(encoder(), name, options=TRIM)
    feeds = padded(3, 5), padded(5, seed=1), padded(6), padded(32)
    outputs, lengths = run_lengths(either_client, name, *feeds)
    assert lengths == [32, 5, 32, 32]
    for feed, found in zip(feeds, outputs, strict=True):
        expected = in_process(encoder(), feed)
        expected["h"] = expected["h"] * feed["mask"].max(0)[:, None]
        np.testing.assert_array_equal(found["h"], expected["h"].astype(np.float32), strict=True)
        np.testing.assert_allclose(found["y"], expected["y"], atol=1e-5)


@pytest.mark.parametrize("mask", [[0, 1, 1, 0], [1, 0, 1, 0], [0, 0, 0, 0], [2, 1, 0, 0]])
def test_any_other_mask_runs_whole(client, name, mask):
    client.load(encoder(), name, options=TRIM)
    feed = {"ids": np.array([[4, 5, 6, 7]]), "mask": np.array([mask])}
    outputs, lengths = run_lengths(client, name, feed, feed)
    assert lengths == [4, 4]
    np.testing.assert_array_equal(outputs[1]["h"], in_process(encoder(), feed)["h"])


@pytest.mark.parametrize(
    "source",
    [
        encoder(pooled="ReduceMean<keepdims = 0>(kept, one)"),
        # Padding's id is 0, so only a made-up input shows that this one ignores the mask.
        encoder(
            "f = Cast<to = 1>(ids)  g = Unsqueeze(f, two)  all = Mul(h, g)",
            "ReduceSum<keepdims = 0>(all, one)",
        ),
        encoder(
            f"{MEAN}  ban = Constant<value = float[8] {{-1e9, 0, 0, 0, 0, 0, 0, 0}}>()",
            "Add(m, ban)",
        ),
        encoder(MEAN, "Sign(m)"),
    ],
    ids=["divides by the length", "ignores the mask", "has a huge constant", "gives labels"],
)
def test_a_model_that_padding_affects_is_never_trimmed(client, name, source):
    client.load(source, name, options=TRIM)
    outputs, lengths = run_lengths(client, name, padded(5), padded(5))
    assert {*lengths} == {32}
    for each in outputs:
        np.testing.assert_array_equal(each["h"], in_process(source, padded(5))["h"])


def test_one_length_proves_nothing_of_another(client, name):
    first_four = "four = Add(two, two)  zero = Sub(one, one)  part = Slice(h, zero, four, one)"
    client.load(encoder(first_four, "ReduceSum<keepdims = 0>(part, one)"), name, options=TRIM)
    assert run_lengths(client, name, *[padded(9)] * 2, *[padded(3)] * 2)[1] == [32, 9, 32, 32]


def test_calls_of_different_lengths_share_a_batch_if_they_are_padded(client, name):
    loaded = client.load(encoder(), name, options=TRIM | {"pad_batches": True, "parallel_runs": 1})
    assert loaded.batching.any_shape  # In spite of its Range.
    feeds = [padded(n, whole=whole, seed=n) for n, whole in [(3, 40), (9, 9), (12, 64), (16, 20)]]
    alone, _ = run_lengths(client, name, *feeds)
    assert run_lengths(client, name, *feeds)[1] == [16] * 4
    with client.trace(model=name) as capture, ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda feed: client.infer(name, feed), feeds * 100))
    for found, expected in zip(together, alone * 100, strict=True):
        np.testing.assert_array_equal(found["h"], expected["h"], strict=True)
    events, shapes = client.pull_trace(capture.id).events, {}
    asked = {each.args.request_id: each.args.inputs for each in events if each.cat == "request"}
    for each in events:
        if each.cat == "run" and each.args.batch_id:
            shapes.setdefault(each.args.batch_id, set()).add(asked[each.args.request_id])
    assert max(map(len, shapes.values())) > 1


def test_the_finding_gives_the_share_and_a_command_that_ends_it(daemon, client, name, capsys):
    def findings(feed):
        return [f for f in client.profile(name, feed)[1].report().findings if f.kind == "padding"]

    ctl = InProcess(capsys, "--address", daemon.address)
    client.load(encoder(), name)
    assert not findings(padded(30))
    assert "same length in one call" in findings(padded(32, 2, 2))[0].advice
    (finding,) = findings(padded(8))
    assert finding.share == pytest.approx(0.75)
    assert "trims its padding, as version 2" in ctl(*finding.advice.split("`")[1].split()[1:]).out
    assert client.infer(name, padded(8))["h"][0, 8:].max() == 0
    assert not findings(padded(8))
    ctl("model", "update", name, "--trim-padding", "")
    assert client.infer(name, padded(8))["h"][0, 8:].all()


def test_an_input_that_is_no_mask_is_refused_and_changes_nothing(client, name):
    client.load(encoder(), name)
    with pytest.raises(inferd.InvalidArgument, match="'msak' is not one; it could be ids or mask"):
        client.update(name, trim_padding="msak")
    assert client.model(name).version == 1
    with pytest.raises(inferd.InvalidArgument, match="the model has none"):
        client.load(relu(), name, options={"trim_padding": "x"})
    labels = model("(int64[N,M] mask) => (int64[N,1] y) { y = ArgMin<axis = 1>(mask) }")
    with pytest.raises(inferd.InvalidArgument, match="could agree by chance"):
        client.load(labels, name, options=TRIM)
    with pytest.raises(inferd.InvalidArgument, match="works with trim_padding"):
        client.load(encoder(), name, options={"pad_batches": True})
    with pytest.raises(inferd.InvalidArgument, match="no programs share"):
        client.update(name, trim_padding="mask", programs="a.py")
