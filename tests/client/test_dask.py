"""Bulk inference on a real Dask scheduler, with two worker processes."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import clusters
import inferd
import small_models
from harness import environment, is_running, wait_until
from processes import children

X = np.random.default_rng(0).standard_normal((1000, 64), dtype=np.float32)
MODEL = small_models.matmul(64)


@pytest.fixture(scope="module")
def cluster(optional):
    """Its workers find no daemon, and so start one."""
    optional("distributed"), optional("inferd.dask")
    with (
        tempfile.TemporaryDirectory(prefix="dask-") as folder,
        clusters.cluster(XDG_RUNTIME_DIR=folder, INFERD_ADDRESS="") as client,
    ):
        yield client


@pytest.fixture
def da(optional):
    return optional("dask.array")


@pytest.fixture(scope="module")
def model(cluster):
    with inferd.dask.load(MODEL) as loaded:
        yield loaded


def private_daemons(cluster):
    """Each with the worker that started it."""
    return {
        int(child): worker
        for worker in cluster.run(os.getpid).values()
        for thread in Path(f"/proc/{worker}/task").iterdir()
        for child in children(worker, "inferd_daemon", thread.name)
    }


def fetches(cluster, model):
    return sum(event["model"] == model.name for _, event in cluster.get_events("inferd"))


def test_an_array_gives_the_local_results_in_order_from_one_daemon_and_one_fetch(
    cluster, model, da
):
    seen = []
    outputs = model.map_array(da.from_array(X, (70, 16)))
    assert (outputs["y"].shape, outputs["y"].dtype) == (X.shape, np.float32)
    found = inferd.dask.gather(outputs, progress=seen.append)
    assert_allclose(found["y"], small_models.in_process(MODEL, {"x": X})["y"], atol=1e-4)
    assert (len(seen), seen[-1]) == (15, inferd.Progress("running", 15, 15, "chunks"))
    assert all(cluster.run(lambda: bool(inferd.dask.machine._attached)).values())
    assert len(private_daemons(cluster)) == fetches(cluster, model) == 1


def test_nothing_of_the_cluster_listens_beyond_loopback(cluster, model, optional):
    own = optional("psutil").Process()
    sockets = (each for process in (own, *own.children(True)) for each in process.net_connections())
    listening = {
        each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == "LISTEN"
    }
    assert listening == {"127.0.0.1"}


def test_several_inputs_and_outputs_and_a_fixed_batch(cluster, da):
    source = small_models.model("""(float[1,2] a, int64[1] b)
        => (float[1,2] y, int64[1] z, seq(map(int64,float)) p, int64 n) {
        y = Neg(a) z = Neg(b) n = Size(a) p = ai.onnx.ml.ZipMap<classlabels_int64s=[7,8]>(a) }""")
    inputs = {"a": da.from_array(X[:50, :2], 7), "b": np.arange(50)}
    with inferd.dask.load(source, options={"threads": 1}) as model:
        found = inferd.dask.gather(model.map_array(inputs, outputs=["y", "z", "p"]))
        with pytest.raises(inferd.InvalidArgument, match=r"output 'n' is \[\] for 1 rows"):
            model.map_array(inputs)
        with pytest.raises(inferd.InvalidArgument, match="dict of arrays, for a, b"):
            model.map_array(X)
        with pytest.raises(inferd.InvalidArgument, match=r"a is \[50,2\], b is \[3\]"):
            model.map_array(inputs | {"b": np.arange(3)})
    assert_array_equal(found["y"], -X[:50, :2])
    assert_array_equal(found["z"], -np.arange(50))
    assert found["p"][49] == {7: X[49, 0], 8: X[49, 1]}
    with pytest.raises(inferd.FailedPrecondition, match="closed"):
        model.map_array(inputs)


def test_wrong_inputs_and_broken_models_fail_at_once_as_they_do_locally(cluster, model):
    with pytest.raises(inferd.InvalidArgument, match=r"is float64\[32,64\], but the model takes"):
        model.map_array(X.astype(float))
    with pytest.raises(inferd.LoadFailed):
        inferd.dask.load(b"not a model")


def test_files_come_back_in_order_and_a_bad_one_is_named_in_its_place(model, tmp_path):
    paths, seen = [tmp_path / f"{n}.npz" for n in range(60)], []
    for row, path in enumerate(paths):
        np.savez(path, x=X[row : row + 1])
    expected = small_models.in_process(MODEL, {"x": X[:60]})["y"]
    found = [each["y"][0] for each in model.map_files(paths, progress=seen.append)]
    assert_allclose(found, expected, atol=1e-4)
    assert seen[-1] == inferd.Progress("running", 60, 60, "files")

    def write(path, outputs):
        np.save(path.with_suffix(".npy"), outputs["y"])
        return path.stem

    written = model.map_files(
        paths[:9], read=lambda path: {"x": np.load(path)["x"] * 2}, write=write
    )
    assert list(written) == list("012345678")
    assert_allclose(np.load(tmp_path / "8.npy")[0], 2 * expected[8], atol=1e-4)

    np.savez(paths[40], x=X[:1, :3])
    paths[50].unlink()
    for start, bad, error in (0, 40, inferd.InvalidArgument), (41, 50, inferd.NotFound):
        results = model.map_files(paths[start:])
        assert len([next(results) for _ in range(start, bad)]) == bad - start
        with pytest.raises(error, match=f"{bad}.npz"):
            next(results)


@pytest.mark.parametrize("kind", ["array", "files"])
def test_killing_the_worker_that_owns_the_daemon_half_way_changes_no_result(
    cluster, model, da, kind
):
    ((daemon, owner),), killed = private_daemons(cluster).items(), []

    def slowly(rows):
        import time

        time.sleep(0.05)
        return rows

    def kill_half_way(progress):
        if 2 * progress.done >= progress.total and not killed:
            killed.append(os.kill(owner, signal.SIGKILL))

    if kind == "array":
        outputs = model.map_array(da.from_array(X, (20, 64)).map_blocks(slowly, dtype=X.dtype))
        found = inferd.dask.gather(outputs, progress=kill_half_way)["y"]
    else:
        answers = model.map_files(
            map(str, range(0, 1000, 20)),
            read=lambda name: {"x": slowly(X[int(name) :][:20])},
            progress=kill_half_way,
        )
        found = np.concatenate([each["y"] for each in answers])
    assert_allclose(found, small_models.in_process(MODEL, {"x": X})["y"], atol=1e-4)
    assert killed
    wait_until(lambda: not is_running(daemon) and len(cluster.nthreads()) == 2)


def test_workers_use_their_machines_daemon_undo_no_swap_and_leave_nothing(cluster, start_daemon):
    daemon = start_daemon()
    cluster.run(lambda address: os.environ.update(INFERD_ADDRESS=address), daemon.address)
    try:
        with inferd.dask.load(small_models.add(1)) as model:
            assert_array_equal(model.map_array(X[:, 0])["y"].compute(), X[:, 0] + 1)
            assert daemon.connect().model(model.name).calls
            daemon.connect().load(small_models.add(2), model.name)
            cluster.run(lambda: inferd.dask.machine._attached.clear())  # As in a new worker.
            assert_array_equal(model.map_array(X[:, 0])["y"].compute(), X[:, 0] + 2)
            cluster.run(lambda: inferd.dask.machine._attached.clear())
    finally:
        cluster.run(lambda: os.environ.update(INFERD_ADDRESS=""))
    assert not daemon.connect().models()
    held = cluster.run_on_scheduler(
        lambda dask_scheduler: [*dask_scheduler.extensions["variables"].variables]
    )
    assert not any(model.name in key for key in held)


@pytest.mark.parametrize("is_private", [False, True])
def test_a_killed_program_leaves_nothing_on_a_cluster_that_lives_on(cluster, daemon, is_private):
    def held(dask_scheduler):
        names = dask_scheduler.extensions["variables"].variables, dask_scheduler.plugins
        return set().union(*names, dask_scheduler.get_metadata(["inferd"], {}))

    def state():
        locks = set(Path(folder).rglob("*.lock"))
        attached = cluster.run(lambda: set(inferd.dask.machine._attached))
        on_scheduler = cluster.run_on_scheduler(held)
        names = {each.name for each in observer.models()}
        return locks, attached, on_scheduler, set(private_daemons(cluster)), names

    code = f"""
import distributed, inferd.dask, sys
with distributed.Client({cluster.scheduler.address!r}):
    model = inferd.dask.load({small_models.add(3)}, settings={{"memory_budget": "2GB"}})
    print(flush=True)
    sys.stdin.read()
"""
    (folder,) = set(cluster.run(os.getenv, "XDG_RUNTIME_DIR").values())
    observer, address = daemon.connect(), "" if is_private else daemon.address
    before, pipes = state(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    cluster.run(lambda: os.environ.update(INFERD_ADDRESS=address))
    try:
        with subprocess.Popen([sys.executable, "-c", code], **pipes) as program:
            assert program.stdout.readline()
            assert state() != before
            program.kill()
        wait_until(lambda: state() == before)
    finally:
        cluster.run(lambda: os.environ.update(INFERD_ADDRESS=""))


def test_a_killed_worker_leaves_no_model_on_its_machines_daemon(cluster, daemon):
    observer, address = daemon.connect(), daemon.address
    cluster.run(lambda: os.environ.update(INFERD_ADDRESS=address))
    try:
        with inferd.dask.load(small_models.add(3)) as model:
            name = model.name
            holders = cluster.run(lambda: name in inferd.dask.machine._attached and os.getpid())
            assert observer.model(name).temporary
            os.kill(max(holders.values()), signal.SIGKILL)
            wait_until(lambda: name not in [each.name for each in observer.models()])
            wait_until(lambda: len(now := cluster.nthreads()) == 2 and set(now) != set(holders))
    finally:
        cluster.run(lambda: os.environ.update(INFERD_ADDRESS=""))


def test_chunks_are_cut_to_suit_the_model_and_the_cluster_and_need_an_open_model(cluster, da):
    with inferd.dask.load(
        small_models.model("(float[4] x) => (float[4] y) { y = Neg(x) }")
    ) as model:
        late = model.map_array(da.from_array(X[:24, 0], 10))["y"]
        assert late.chunks == ((8, 12, 4),)
        assert_array_equal(late.compute(), -X[:24, 0])
        cluster.wait_for_workers(2)  # Earlier tests kill some, and each has its share of chunks.
        assert model.map_array(X[:64, 0])["y"].chunks == ((8,) * 8,)
        with pytest.raises(inferd.InvalidArgument, match="takes 4 rows a call"):
            model.map_array(X[:6, 0])
    with pytest.raises(inferd.FailedPrecondition, match="inside its `with` block"):
        (late + 1).compute()


def test_a_private_daemon_stops_with_its_last_model(cluster):
    before = private_daemons(cluster).keys()
    with inferd.dask.load(MODEL, settings={"memory_budget": "1GB"}):
        (own,) = private_daemons(cluster).keys() - before
    assert not is_running(own)


def test_the_manuals_program_runs(cluster, tmp_path):
    page = (Path(__file__).parents[2] / "docs/dask.md").read_text()
    (tmp_path / "bulk.py").write_text(page.partition("```python script")[2].partition("```")[0])
    (tmp_path / "model.onnx").write_bytes(small_models.relu())
    with tempfile.TemporaryDirectory(prefix="dask-") as folder:
        command, variables = [sys.executable, "bulk.py"], environment(XDG_RUNTIME_DIR=folder)
        printed = subprocess.check_output(command, cwd=tmp_path, env=variables, text=True)
    assert printed.endswith("(10000, 4)\n[[1. 1. 1. 1.]]\n")
