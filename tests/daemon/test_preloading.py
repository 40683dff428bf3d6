"""What an operator does to a model of the config file or of the repository outlasts a restart."""

import signal
import subprocess
from contextlib import closing

import grpc
import pytest

import inferd
from harness import Daemon, environment, wait_until
from inferd.v1 import status_pb2, status_pb2_grpc
from small_models import FATAL, add, divide

TABLES = ["rolled", "swapped", "updated", "removed", "edited", "unreadable", "lost", "fatal"]
FOLDERS = ["r-rolled", "r-removed", "r-edited", "r-half"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def config(folder, names):
    return "".join(
        f'[models.{name}]\nsource = "{folder}/{name}.onnx"\n'
        + ('pin = true\nkeep_alive = "1h"\n' if name == "updated" else "")
        for name in names
    )


def reload(daemon):
    before = len(daemon.logs("reloaded"))
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: daemon.logs("reloaded")[before:])


def added(client, name):
    return client.infer(name, {"x": [0]})["y"].item()


@pytest.fixture(scope="module")
def daemon(folder):
    """One that has been restarted after an operator had a hand in each of its models."""
    repository = folder / "repository"
    for name in TABLES:
        put(folder / f"{name}.onnx", divide() if name == "fatal" else add(1))
    for name in FOLDERS:
        put(repository / name / "2/model.onnx", add(1))
    put(repository / "r-half/1/model.onnx", b"not a model")
    put(repository / "r-half/config.pbtxt", b"version_policy { all {} }")
    with closing(Daemon(config(folder, TABLES), model_repository=repository, max_crashes=1)) as own:
        client = own.start().connect()
        put(folder / "rolled.onnx", add(2))
        put(repository / "r-rolled/3/model.onnx", add(2))
        reload(own)
        for name in ("rolled", "r-rolled"):
            client.rollback(name)
        for name in ("swapped", "edited", "r-edited", "r-half"):
            client.load(add(2), name)
        for name in ("removed", "lost", "r-removed"):
            client.remove(name)
        client.update("updated", pin=False, keep_alive="10m")
        with pytest.raises(inferd.EngineCrashed):
            client.infer("fatal", FATAL)
        wait_until(lambda: client.model("fatal").set_aside)
        own.stop()
        put(folder / "edited.onnx", add(3))
        put(repository / "r-edited/2/model.onnx", add(3))
        for name in ("unreadable", "lost"):
            (folder / f"{name}.onnx").unlink()
        yield own.start()


def test_the_models_are_warm_in_the_versions_that_the_operator_chose(client):
    expected = {"rolled": 1, "r-rolled": 1, "swapped": 2, "r-half": 2, "unreadable": 1}
    assert {client.model(name).state for name in expected} == {"warm"}
    assert {name: added(client, name) for name in expected} == expected


def test_an_update_and_a_quarantine_stand(client):
    assert (client.model("updated").pinned, client.model("updated").keep_alive) == (False, 600)
    assert "killed the engine" in client.model("fatal").set_aside


def test_a_file_that_changed_while_the_daemon_was_down_is_loaded(client):
    assert (added(client, "edited"), added(client, "r-edited")) == (3, 3)


def test_a_removed_model_is_left_out_and_drains_no_balancer_until_it_is_wanted(
    daemon, client, folder
):
    assert not {"removed", "lost", "r-removed"} & {model.name for model in client.models()}
    left_out = daemon.logs("model left out, since it was removed")
    assert [line["model"] for line in left_out] == ["removed", "r-removed"]
    with grpc.insecure_channel(daemon.address) as channel:
        ask = status_pb2_grpc.StatusServiceStub(channel).GetStatus
        assert ask(
            status_pb2.GetStatusRequest(), metadata=[("x-inferd-balancer", "1")]
        ).status.ready

    daemon.settings["config"].write_text(config(folder, set(TABLES) - {"removed"}))
    reload(daemon)
    daemon.settings["config"].write_text(config(folder, TABLES))
    put(folder / "repository/r-removed/2/model.onnx", add(3))
    reload(daemon)
    assert (added(client, "removed"), added(client, "r-removed")) == (1, 3)


def test_a_new_pin_in_its_table_undoes_no_swap(daemon, client, folder):
    pinned = config(folder, TABLES).replace('swapped.onnx"\n', 'swapped.onnx"\npin = true\n')
    daemon.settings["config"].write_text(pinned)
    reload(daemon)
    assert (client.model("swapped").pinned, added(client, "swapped")) == (True, 2)


def test_a_repositorys_model_rolls_back_to_its_next_lower_version(daemon, client, folder):
    for number in (1, 4):
        put(folder / f"repository/r-both/{number}/model.onnx", add(number))
    put(folder / "repository/r-both/config.pbtxt", b"version_policy { all {} }")
    reload(daemon)
    assert client.rollback("r-both").version == added(client, "r-both") == 1


def test_a_new_daemon_refuses_a_repository_that_is_not_there(folder):
    with closing(Daemon(model_repository=folder / "misspelt")) as new:
        done = subprocess.run(new.command(), env=environment(), capture_output=True, text=True)
    assert done.returncode
    assert "misspelt: No such file" in done.stderr
