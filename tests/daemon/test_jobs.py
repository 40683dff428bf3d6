"""Jobs, through the library: their outcomes, their keys, and what they survive."""

import asyncio
import pickle
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import grpc
import numpy as np
import pytest

import inferd
import small_models
from harness import Daemon, wait_until
from inferd.v1 import jobs_pb2, jobs_pb2_grpc
from inferd_daemon.ipc.payloads import chunks_of
from inferd_daemon.jobs import ledger
from inferd_daemon.jobs.bodies import Bodies, Head
from small_models import FATAL

FOREVER = {"n": 2**62}
LARGE = np.arange(1 << 20, dtype=np.float32)


@pytest.fixture(scope="module")
def daemon(shared_cache):
    with closing(Daemon(drain_timeout="0.2s", cache_dir=shared_cache)) as own:
        load_models(own.start())
        yield own


def load_models(daemon):
    client = daemon.connect()
    client.load(small_models.add(1), "plus-one")
    client.load(small_models.counter(), "counter", options={"parallel_runs": 1})
    return client


def running(client, **how):
    """A job that never ends, and so holds up the model's others."""
    job = client.submit("counter", FOREVER, **how)
    return next(each for each in job.watch(30) if each.state == "running")


def files(daemon):
    return list((daemon.state_dir / "jobs").iterdir())


@pytest.mark.parametrize("size", [0, 3, 5000, len(LARGE)])
def test_another_client_fetches_the_result_any_number_of_times(daemon, either_client, size):
    job = either_client.submit("plus-one", {"x": LARGE[:size]})
    assert (job.model, job.priority, job.state) == ("plus-one", "low", "queued")
    for _ in range(2):
        found = daemon.connect().job(job.id)
        np.testing.assert_array_equal(found.result(timeout=30)["y"], LARGE[:size] + 1, strict=True)
    ended = job.wait()
    assert (ended.state, ended.version, ended.error) == ("succeeded", 1, "")
    assert ended.create_time <= ended.start_time <= ended.end_time
    assert either_client.remove_jobs(job.id) == 1
    assert not files(daemon)


def test_a_job_fails_with_the_error_that_a_call_would_get(client):
    with pytest.raises(inferd.InvalidArgument) as direct:
        client.infer("plus-one", {"z": [1]})
    job = client.submit("plus-one", {"z": [1]}).wait(30)
    assert (job.state, job.error) == ("failed", str(direct.value))
    with pytest.raises(inferd.InvalidArgument, match="has no input 'z'"):
        job.result()
    assert job.cancel().state == "failed"


def test_what_cannot_become_a_job_is_refused(client):
    with pytest.raises(inferd.NotFound, match="no model 'nothing'"):
        client.submit("nothing", {})
    with pytest.raises(inferd.NotFound, match="no version 9"):
        client.submit("plus-one", {}, version=9)
    with pytest.raises(inferd.InvalidArgument, match="at most 256 characters"):
        client.submit("plus-one", {}, key="k" * 257)
    with pytest.raises(inferd.InvalidArgument, match="not a state"):
        client.jobs(state="done")
    real = client.submit("plus-one", {"x": [1]}).id
    for id in ("", "x", "9" * 30, real + "0", real.partition("-")[0]):
        with pytest.raises(inferd.NotFound, match="no job"):
            client.job(id)


def test_a_key_makes_one_job_of_many_submits_and_is_bound_to_its_inputs(daemon, client, name):
    with ThreadPoolExecutor(6) as pool:
        jobs = list(pool.map(lambda _: client.submit("plus-one", {"x": LARGE}, key=name), range(6)))
    assert len({job.id for job in jobs}) == 1
    jobs[0].wait(30)
    assert client.submit("plus-one", {"x": LARGE}, key=name).state == "succeeded"
    with pytest.raises(inferd.InvalidArgument, match=f"belongs to job {jobs[0].id}"):
        client.submit("plus-one", {"x": LARGE * 2}, key=name)
    client.remove_jobs(jobs[0].id)
    assert not files(daemon)


def test_cancelling_stops_a_run_and_a_timeout_does_not(client):
    job, behind = running(client), client.submit("counter", {"n": 2})
    with pytest.raises(inferd.DeadlineExceeded):
        job.result(timeout=0.05)
    with pytest.raises(inferd.FailedPrecondition, match="cancel it first"):
        client.remove_jobs(job.id)
    assert job.cancel().state == "cancelled"
    assert behind.result(timeout=30)["total"] == 2
    with pytest.raises(inferd.Cancelled, match=job.id):
        job.result()


def test_a_flood_of_slow_jobs_holds_up_no_other_model_or_priority(client, name):
    running(client, group=name)
    for _ in range(80):
        client.submit("counter", FOREVER, group=name)
    assert client.submit("plus-one", {"x": [1]}).result(timeout=30)["y"] == 2
    urgent = client.submit("counter", {"n": 3}, priority="high")
    assert client.status().jobs.queued >= 16
    for job in client.jobs(group=name):
        job.cancel()
    assert urgent.result(timeout=30)["total"] == 3


def test_listing_filters_and_pages_newest_first(client, name, monkeypatch):
    monkeypatch.setattr("inferd.client.jobs._PAGE", 2)
    ids = [client.submit("plus-one", {key: [1]}, group=name).wait(30).id for key in "xxzxx"]
    assert [job.id for job in client.jobs(group=name, limit=None)] == ids[::-1]
    assert [job.id for job in client.jobs(group=name, limit=3)] == ids[:1:-1]
    assert [job.id for job in client.jobs(group=name, state="failed")] == [ids[2]]
    assert client.jobs(group=name, model="counter") == []
    assert client.remove_jobs(group=name, state="succeeded") == 4


def test_jobs_are_batched_and_traced_under_their_ids(client, name):
    client.load(small_models.relu(), name)
    with client.trace(name) as capture, ThreadPoolExecutor(8) as pool:
        jobs = list(pool.map(lambda n: client.submit(name, {"x": [[n] * 4]}), range(40)))
        assert [job.result(30)["y"][0, 0] for job in jobs] == list(range(40))
    runs = [event for event in client.pull_trace(capture.id).events if event.cat == "run"]
    assert {event.args.request_id for event in runs} == {job.id for job in jobs}


def test_the_async_client_has_the_same_calls(daemon):
    async def main():
        async with inferd.aio.connect(daemon.address) as client:
            job = await client.submit("plus-one", {"x": LARGE})
            states = [each.state async for each in job.watch(30)]
            outputs = await (await client.job(job.id)).result(timeout=10)
            await client.remove_jobs(job.id)
            return states, outputs

    states, outputs = asyncio.run(main())
    assert (states[0], states[-1], outputs["y"][5]) == ("queued", "succeeded", 6)


def test_the_stubs_alone_submit_wait_and_fetch_with_no_stream(daemon):
    x = {"tensor": {"data_type": "DATA_TYPE_FLOAT32", "shape": [5000], "data": bytes(20_000)}}
    request = jobs_pb2.SubmitJobRequest(head={"call": {"model": "plus-one", "inputs": {"x": x}}})
    with grpc.insecure_channel(daemon.address) as channel:
        stub = jobs_pb2_grpc.JobServiceStub(channel)
        job = stub.SubmitJob(request).job
        assert stub.SubmitJob(request).job.id != job.id
        stub.WaitJob(jobs_pb2.WaitJobRequest(id=job.id))
        result = stub.GetJobResult(jobs_pb2.GetJobResultRequest(id=job.id))
    assert result.outputs.outputs["y"].tensor.data == np.ones(5000, np.float32).tobytes()


def test_a_pickled_job_keeps_its_fields_and_says_how_to_reach_it(client):
    copy = pickle.loads(pickle.dumps(job := client.submit("plus-one", {"x": [1]})))
    assert copy == job
    with pytest.raises(inferd.FailedPrecondition, match="has no client"):
        copy.result()


def test_a_job_that_kills_the_engine_fails_once_and_takes_no_other_along(daemon, client, name):
    client.load(small_models.divide(), name)
    restarts = client.status().engines[0].restarts
    jobs = [client.submit(name, FATAL if n == 3 else {"a": [n], "b": [1]}) for n in range(8)]
    with pytest.raises(inferd.EngineCrashed, match="killed the engine"):
        jobs.pop(3).result(timeout=60)
    assert [job.result(timeout=60)["y"][0] for job in jobs] == [0, 1, 2, 4, 5, 6, 7]
    wait_until(lambda: client.status().engines[0].restarts == restarts + 2)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_every_job_and_whoever_waits_for_it_outlives_the_daemon(daemon, client, how):
    done = client.submit("plus-one", {"x": LARGE}).wait(30)
    endless, jobs = running(client), [client.submit("counter", {"n": n}) for n in range(70)]
    (daemon.state_dir / "jobs" / "orphan").touch()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(jobs[-1].result, 60)
        daemon.restart(how)
        endless.cancel()
        assert waiting.result()["total"] == 69
    assert [job.result(60)["total"] for job in jobs] == list(range(70))
    assert done.result()["y"][7] == 8
    client.remove_jobs(done.id)
    assert not files(daemon)


def test_a_job_that_the_daemon_keeps_dying_under_is_set_aside(daemon, client):
    job = running(client)
    daemon.stop(signal.SIGKILL)
    with closing(sqlite3.connect(daemon.state_dir / "jobs.db")) as database, database:
        database.execute("UPDATE jobs SET interruptions = 7 WHERE state = 'running'")
    daemon.start()
    assert "the daemon died 8 times" in job.wait(30).error


def test_a_damaged_result_is_never_given_out(daemon, client):
    job = client.submit("plus-one", {"x": LARGE}).wait(30)
    with wait_until(lambda: len(found := files(daemon)) == 1 and found)[0].open("r+b") as file:
        file.write(b"junk")
    with pytest.raises(inferd.Internal, match="damaged"):
        job.result()
    client.remove_jobs(job.id)


def test_a_full_store_refuses_new_jobs_until_old_ones_expire(start_daemon, shared_cache):
    daemon = start_daemon(job_store_size="6MB", job_retention="1s", cache_dir=shared_cache)
    client = load_models(daemon)
    first = client.submit("plus-one", {"x": LARGE}, key="first")
    with pytest.raises(inferd.ResourceExhausted, match="job_store_size of 6"):
        client.submit("plus-one", {"x": LARGE})
    assert client.submit("plus-one", {"x": LARGE}, key="first").id == first.id
    endless = running(client)
    wait_until(lambda: [job.id for job in client.jobs()] == [endless.id])
    assert client.submit("plus-one", {"x": LARGE}).result(30)["y"][0] == 1
    endless.cancel()


def test_a_full_disk_refuses_new_work_keeps_the_old_and_recovers(small_disk, start_daemon):
    daemon = start_daemon(state_dir=(disk := small_disk("64m")) / "state", drain_timeout="0s")
    client = load_models(daemon)
    graph = "(int64[1] n) => (float[N] y) { y = ConstantOfShape(n) }"
    client.load(small_models.model(graph), "zeros", options={"batching": "off"})
    done = client.submit("plus-one", {"x": LARGE}).wait(30)
    endless, behind = running(client), client.submit("counter", {"n": 5})
    large = client.submit("zeros", {"n": [20 << 20]})  # Whose output is larger than the disk.
    wait_until(lambda: daemon.logs("jobs wait for the disk"))
    large.cancel()

    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(64 << 20))
    with pytest.raises(inferd.ResourceExhausted, match="state_dir is full"):
        client.submit("plus-one", {"x": [1]})
    with pytest.raises(inferd.ResourceExhausted):
        client.load(small_models.matmul(64), "new")
    daemon.restart(signal.SIGKILL)
    assert done.result()["y"][1] == client.infer("plus-one", {"x": [1]})["y"] == 2

    (disk / "filler").unlink()
    endless.cancel()
    assert behind.result(30)["total"] == 5
    assert client.submit("plus-one", {"x": [1]}).result(30)["y"] == 2


def test_commits_and_large_inputs_are_flushed_to_the_disk(tmp_path, monkeypatch):
    """No kill shows a missing flush; only a power cut would."""
    with closing(ledger.SCHEMA.open(tmp_path)) as database:
        assert database.execute("PRAGMA synchronous").fetchone() == (2,)  # FULL
    flushed, folder = [], tmp_path / "jobs"
    monkeypatch.setattr(
        "os.fsync", lambda fd: flushed.append(Path(f"/proc/self/fd/{fd}").resolve())
    )
    body = asyncio.run(Bodies(folder).write(Head({}, LARGE.nbytes), chunks_of(LARGE.tobytes())))
    assert flushed == [folder / body.file, folder]
