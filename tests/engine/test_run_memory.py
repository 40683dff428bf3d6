"""A run that needs too much memory fails alone."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest

import inferd
import small_models
from faults import Faults
from harness import BIN, Daemon, memory_of, wait_until
from inferd_daemon.devices.cpu import usable_memory
from traffic import traffic

ZEROS = small_models.model("(int64[1] n) => (float[N] y) { y = ConstantOfShape(n) }")


def needing(megabytes):
    """Inputs for which `hungry` holds so much at once."""
    return {"n": [megabytes * 10**6 // 8]}


@pytest.fixture(scope="module")
def limited():
    with closing(Daemon(max_run_memory="200MB")) as own:
        client = own.start().connect()
        client.load(small_models.hungry(), "hungry")
        client.load(ZEROS, "zeros")
        yield own
        assert own.status().engines[0].restarts == 0


def test_by_default_a_call_cannot_take_the_machines_memory(daemon, either_client, name):
    either_client.load(ZEROS, name)
    pid = daemon.engine_pid
    with pytest.raises(inferd.ResourceExhausted, match=r"for one tensor.*max_run_memory is"):
        either_client.infer(name, {"n": [usable_memory() * 3 // 4 // 4]})
    assert either_client.infer(name, {"n": [3]})["y"].tolist() == [0, 0, 0]
    assert daemon.engine_pid == pid


@pytest.mark.parametrize("megabytes", [260, 1000])
def test_every_way_in_fails_alone_and_names_the_limit(limited, megabytes):
    client, feed = limited.connect(), needing(megabytes)
    with (
        client.session() as session,
        traffic(lambda: client.infer("hungry", needing(1))) as (done,),
    ):
        for call in (client.infer, limited.connect("grpc").infer, session.infer):
            with pytest.raises(inferd.ResourceExhausted, match=r"max_run_memory is 200\.0 MB"):
                call("hungry", feed)
        assert "max_run_memory" in client.submit("hungry", feed).wait(30).error
        assert session.infer("hungry", needing(1))["y"] == 2
    assert all(answer["y"] == 2 for answer in done)


def test_a_run_that_fits_works_whatever_ran_before_it_or_beside_it(limited):
    client, before = limited.connect(), memory_of(limited.engine_pid)
    sizes = [20, 60, 120, 190, 190, 150, 150, 1]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda size: client.infer("hungry", needing(size))["y"], sizes))
    assert answers == [2] * len(sizes)
    wait_until(lambda: memory_of(limited.engine_pid) < before + 30e6)


def test_a_tuning_and_a_warm_up_keep_to_the_limit_too(limited):
    client = limited.connect()
    with pytest.raises(inferd.ResourceExhausted, match="max_run_memory"):
        client.tune("hungry", needing(1000))
    client.load(small_models.model("(float[9000,9000] x) => (float[1,1] y) { y = ReduceMax(x) }"))
    assert "max_run_memory" in wait_until(lambda: limited.logs("warm-up run skipped"))[-1]["reason"]


def test_outputs_count_with_their_copy(limited):
    client = limited.connect()
    assert client.infer("zeros", {"n": [20_000_000]})["y"].nbytes == 80e6
    with pytest.raises(inferd.ResourceExhausted, match=r"gives 120\.0 MB, which with its copy"):
        client.infer("zeros", {"n": [30_000_000]})


def test_weights_on_the_heap_neither_count_nor_lift_the_limit(start_daemon):
    client = start_daemon(max_run_memory="8MB", cache_size=0).connect()
    text = """(float[1,2048] x, int64[2] n) => (float[1,1] y) {
        h = MatMul(x, w)  wide = Expand(h, n)  y = ReduceMax(wide)
    }"""
    source = small_models.model(text, {"w": np.eye(2048, dtype=np.float32)})
    assert client.load(source, "m").uncompiled_reason
    x = np.ones((1, 2048), np.float32)
    assert client.infer("m", {"x": x, "n": [500, 1]})["y"] == 1
    with pytest.raises(inferd.ResourceExhausted, match="max_run_memory"):
        client.infer("m", {"x": x, "n": [20_000, 1]})


def test_a_load_that_ends_after_a_large_run_does_not_lift_the_limit(start_daemon, tmp_path):
    faults = Faults(tmp_path)
    client = start_daemon(max_run_memory="64MB", cache_size=0, env=faults.env).connect()
    faults.inject("load", "hang", "arguments[0].recipe.options.max_batch == 13")
    with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        stack.callback(faults.clear)
        slow = pool.submit(client.load, small_models.matmul(256), "slow", options={"max_batch": 13})
        wait_until(faults.was_met)
        client.load(small_models.hungry(), "hungry")
        assert client.infer("hungry", needing(40), timeout=20)["y"] == 2
    slow.result()
    with pytest.raises(inferd.ResourceExhausted, match="max_run_memory"):
        client.infer("hungry", needing(200))


def test_a_limit_that_lacks_its_unit_is_refused(tmp_path):
    done = subprocess.run(
        [BIN / "inferd", "--max-run-memory=4", "--check-config"], capture_output=True
    )
    assert (done.returncode, b"4 bytes, which no run fits in" in done.stderr) == (2, True)
