"""The released client works with this daemon, and this daemon with what the released one left."""

import os
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

import released
import small_models
from harness import Daemon, environment, wait_until
from small_models import FRAMES, TWO_EQUAL_WEIGHTS
from traffic import traffic

PROGRAM = """
import asyncio, sys
import inferd, numpy as np

assert inferd.__version__ == "0.1.0"
x = np.array([[-1, 0, 1, 2]], np.float32)
for address in sys.argv[1:]:
    with inferd.connect(address) as client:
        assert client.load("model.onnx", "released").batching.enabled
        with client.trace("released") as capture:
            answers = [client.infer("released", {"x": x})]
            answers += client.infer_many("released", [{"x": x}] * 3)
        assert client.pull_trace(capture.id).report().operators[0].op_type == "Relu"
        with client.session({"y": "x"}) as session:
            session.infer("released", {"x": x})
            answers.append(session.infer("released", {}, outputs=["y"]))
        answers.append(client.job(client.submit("released", {"x": x}).id).result())
        assert client.status().ready and client.models() and client.jobs() and client.history()

    async def call():
        async with inferd.aio.connect(address) as client:
            return await client.infer("released", {"x": x})

    print(sum(answer["y"].sum() for answer in [*answers, asyncio.run(call())]))
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Variables under which Python imports the released code."""
    folder = released.unpack(tmp_path_factory.mktemp("release"))
    return {"PYTHONPATH": f"{folder}/client{os.pathsep}{folder}/daemon"}


def test_the_released_library_and_command_work_with_this_daemon(daemon, release, tmp_path):
    (tmp_path / "model.onnx").write_bytes(small_models.relu())
    command = [sys.executable, "-c", PROGRAM, daemon.address, daemon.tcp_address]
    done = subprocess.run(
        command, env=environment(**release), cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.split() == ["21.0", "21.0"], done.stderr
    assert "batching" in daemon.ctl("model", "show", "released", env=release).stdout
    assert "float32[1,4]" in daemon.ctl("run", "released", "--random", env=release).stdout


def test_no_verdict_or_signature_that_the_released_daemon_stored_is_trusted(release):
    with closing(Daemon(env=release)) as daemon:
        del daemon.settings["anonymous_admin"]
        client = daemon.start().connect()
        assert client.status().version == "0.1.0"
        assert client.load(FRAMES, "frames").batching.enabled
        assert len(client.load(TWO_EQUAL_WEIGHTS, "old").inputs) == 2
        client.load(small_models.relu(), "misspelt", options={"config": {"session.tpyo": "1"}})
        daemon.env = {}
        client = daemon.restart().connect()

        assert [spec.name for spec in client.model("old").inputs] == ["x"]
        assert client.infer("misspelt", {"x": [[-1, 0, 1, 2]]})["y"].sum() == 3

        def call():
            s = np.random.default_rng().random((1, 64), np.float32)
            y = client.infer("frames", {"x": np.zeros((1, 128), np.float32), "s": s})["y"]
            assert np.array_equal(y, np.tile(s, 2))

        with traffic(*[call] * 12):
            wait_until(lambda: daemon.logs("shape not batched"))
        assert [len(each.inputs) for each in daemon.restart().connect().models()] == [2, 1, 1]
