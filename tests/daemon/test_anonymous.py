"""A TCP caller with no credentials runs models, and that is all."""

import re
from contextlib import closing

import pytest

import inferd
import small_models
from harness import Daemon, infer_ctl
from traffic import X


@pytest.fixture(scope="module")
def daemon(shared_cache):
    with closing(Daemon(insecure=True, cache_dir=shared_cache)) as own:
        del own.settings["anonymous_admin"]
        own.start().connect().load(small_models.relu(), "m")
        yield own


@pytest.fixture
def stranger(daemon):
    return daemon.connect("grpc")


def test_it_runs_models_in_calls_sessions_and_jobs(stranger):
    with stranger.session() as session:
        answers = [stranger.infer("m", X), session.infer("m", X), stranger.submit("m", X).result()]
    assert [answer["y"].sum() for answer in answers] == [3, 3, 3]
    assert stranger.model("m").version == 1


def test_it_is_no_administrator_and_is_told_how_to_become_one(daemon, client, stranger):
    with client.trace(keep_inputs=True) as capture:
        client.infer("m", X)
    for attempt in (
        lambda: stranger.load(small_models.add(1), "m"),
        lambda: stranger.remove("m"),
        lambda: stranger.pull_trace(capture.id),
        lambda: stranger.profile("m", X),
        stranger.start_trace,
        stranger.sessions,
    ):
        with pytest.raises(
            inferd.PermissionDenied, match=r"socket.*--token-file.*--anonymous-admin"
        ):
            attempt()
    refusal = infer_ctl("model", "remove", "m", address=daemon.tcp_address, status=1).stderr
    assert "--anonymous-admin" in refusal


def test_it_reaches_no_job_of_the_sockets_even_by_its_id_or_key(client, stranger):
    job = client.submit("m", X, key="the socket's").wait()
    for attempt in (stranger.job, stranger.remove_jobs):
        with pytest.raises(inferd.NotFound):
            attempt(job.id)
    assert stranger.submit("m", X, key="the socket's").id != job.id


def test_it_reaches_a_job_only_by_an_id_that_cannot_be_guessed(daemon, client, stranger):
    job = daemon.connect("grpc").submit("m", X, key="order-1", group="g").wait()
    assert re.fullmatch(r"\d+-[0-9a-f]{32}", job.id)
    for attempt in (
        stranger.jobs,
        stranger.remove_jobs,
        lambda: stranger.remove_jobs(group="g"),
        lambda: stranger.submit("m", X, key="order-1"),
        lambda: stranger.submit("m", {"x": X["x"] + 1}, key="order-1"),
    ):
        with pytest.raises(inferd.PermissionDenied, match="a token") as refusal:
            attempt()
        assert job.id not in str(refusal.value)
    with pytest.raises(inferd.NotFound):
        stranger.job(job.id.partition("-")[0])

    assert [each.owner for each in client.jobs(group="g")] == ["anonymous"]
    assert stranger.job(job.id).result()["y"].sum() == 3
    assert stranger.remove_jobs(job.id) == 1


def test_the_librarys_own_retry_of_a_submit_finds_its_job(stranger):
    job = stranger.submit("m", X)
    assert stranger.submit("m", X, key=job.key).id == job.id


def test_such_callers_are_told_apart_by_their_connections(daemon, client):
    with daemon.connect("grpc").session() as session:
        session.infer("m", X)
        assert "127.0.0.1" in client.sessions()[0].caller
