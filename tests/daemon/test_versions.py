"""New content under a name in use."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import inferd
import small_models
from command_line import InProcess
from harness import wait_until
from traffic import traffic

ZERO = {"x": np.zeros(1, np.float32)}


def constant_pair(value):
    """Two outputs that agree only if one version computed both."""
    text = "(float[N] x) => (float[N] y, float[N] z) { y = Add(x, a) z = Sub(x, b) }"
    return small_models.model(text, {"a": np.float32(value), "b": np.float32(-value)})


def test_a_swap_under_traffic_fails_no_call_and_mixes_no_versions(daemon, client, name):
    client.load(constant_pair(0), name)

    def call(through):
        outputs = through.infer(name, ZERO)
        return outputs["y"].item(), outputs["z"].item()

    callers = [partial(call, each) for each in (client, client, daemon.connect("grpc"))]
    with traffic(*callers) as answers:
        for value in range(1, 8):
            client.load(constant_pair(value), name)
            assert call(client) == (value, value)
            wait_until(lambda value=value: all(seen[-1][0] == value for seen in answers))

    for seen in answers:
        assert all(y == z for y, z in seen)
        assert seen == sorted(seen)


def test_the_old_version_stays_if_the_new_one_does_not_load(client, name):
    client.load(small_models.add(1), name)

    with pytest.raises(inferd.LoadFailed):
        client.load(small_models.model("(float x) => (float y) { y = Nonsense(x) }"), name)

    assert [each.version for each in client.model(name).versions] == [1]
    assert client.infer(name, ZERO)["y"] == 1


def test_the_same_content_and_options_make_no_new_version(client, name):
    loads = [
        client.load(small_models.add(1), name, options=each) for each in ({}, {}, {"threads": 1})
    ]

    assert [model.version for model in loads] == [1, 1, 2]


def test_a_caller_can_ask_for_a_version(either_client, name):
    for amount in (10, 20):
        either_client.load(small_models.add(amount), name)

    assert [either_client.infer(name, ZERO, version=n)["y"] for n in (1, 2, None)] == [10, 20, 20]
    with pytest.raises(inferd.NotFound, match="has no version 3; it has 1, 2"):
        either_client.infer(name, ZERO, version=3)


def test_rolling_back_retraces_the_versions(client, name):
    for amount in (10, 20, 30):
        client.load(small_models.add(amount), name)

    assert [client.rollback(name).version for _ in range(2)] == [2, 1]
    assert client.infer(name, ZERO)["y"] == 10
    with pytest.raises(inferd.FailedPrecondition, match="no version before 1"):
        client.rollback(name)
    assert client.rollback(name, 3).version == 3
    assert client.load(small_models.add(40), name).version == 4


def test_if_absent_returns_the_model_that_has_the_name_and_reads_no_source(
    daemon, client, name, tmp_path, capsys
):
    (path := tmp_path / f"{name}.onnx").write_bytes(small_models.add(10))
    assert client.load(path, if_absent=True).name == name
    client.load(small_models.add(20), name)
    path.unlink()

    model = client.load(path, options={"threads": 1}, pin=True, if_absent=True)

    assert (model.version, model.options.threads, model.pinned) == (2, 0, False)
    ctl = InProcess(capsys, "--address", daemon.address)
    assert f"Serving {name}, version 2" in ctl("model", "load", path, "--if-absent").out
    assert client.infer(name, ZERO)["y"] == 20


def test_if_absent_knows_the_default_name_of_a_file_on_the_hub_without_fetching_it(client):
    client.load(small_models.add(1), "never-fetched_int8")
    source = "hf://nobody/never-fetched/onnx/model_int8.onnx"
    assert client.load(source, if_absent=True).source == "bytes"


def test_workers_that_load_if_absent_at_once_make_one_version(client, name):
    def start(worker):
        return client.load(small_models.add(510 + worker % 2), name, if_absent=True)

    with ThreadPoolExecutor(8) as pool:
        answers = {(model.version, model.digest) for model in pool.map(start, range(8))}

    assert answers == {(each.version, each.digest) for each in client.model(name).versions}
    assert len(answers) == 1


def test_if_absent_does_not_undo_a_load_that_came_after_it_looked(client, name):
    def operator_steps_in(progress):
        if progress.stage == "sending":
            client.load(small_models.add(20), name)

    model = client.load(small_models.add(520), name, if_absent=True, progress=operator_steps_in)

    assert (len(model.versions), client.infer(name, ZERO)["y"]) == (1, 20)


def test_versions_survive_a_restart_and_only_so_many_are_kept(start_daemon):
    daemon = start_daemon(keep_versions=2)
    client = daemon.connect()
    for amount in (10, 20, 30):
        client.load(small_models.add(amount), "m")
    client.rollback("m")

    daemon.restart()

    assert [each.version for each in client.model("m").versions] == [2, 3]
    assert [client.infer("m", ZERO, version=n)["y"] for n in (None, 3)] == [20, 30]
    assert len(list((daemon.state_dir / "blobs").iterdir())) == len(client.cache_entries()) == 2


def test_a_swap_frees_the_memory_of_the_old_version(start_daemon):
    client = start_daemon().connect()
    client.load(small_models.matmul(1024), "m")

    new = client.load(small_models.add(1), "m")

    wait_until(lambda: client.status().engines[0].memory_used == new.memory)
    assert new.memory < 1e6


def test_removing_frees_only_what_nothing_else_uses(daemon, client):
    shared, own = small_models.add(401), small_models.add(402)
    digests = [client.load(source, "going").digest for source in (shared, own)]
    client.load(shared, "staying")

    client.remove("going")

    cached = {entry.digest for entry in client.cache_entries()}
    assert [digest in cached for digest in digests] == [True, False]
    assert [(daemon.state_dir / "blobs" / digest).exists() for digest in digests] == [True, False]
    assert not (daemon.state_dir / "scratch/sources" / digests[1]).exists()
    client.unload("staying")
    assert client.infer("staying", ZERO)["y"] == 401
    with pytest.raises(inferd.NotFound):
        client.infer("going", ZERO)
