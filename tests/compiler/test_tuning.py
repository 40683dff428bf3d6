"""`model tune`. Which options are faster depends on the machine, so most tests plant the answer."""

import os
from functools import partial

import numpy as np
import pytest

import inferd
import small_models
from command_line import InProcess
from harness import Daemon, wait_until
from inferd import ModelOptions
from traffic import traffic

X = {"x": np.random.default_rng(0).standard_normal((1, 64), np.float32)}
QUICK = {"duration": "40ms"}

# Only the clock is faked: every contender still runs, and its answers are still checked.
ONE_THREAD_WINS = """
import sys

if "inferd_daemon.compiler" in sys.orig_argv:
    from inferd_daemon.compiler.tuning.contender import Contender

    def speed(self, mix, real=Contender.speed):
        real(self, mix)
        return 2.0 if self.artifact.recipe.options.threads == 1 else 1.0

    Contender.speed = speed
"""

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("site")).joinpath("sitecustomize.py").write_text(
        ONE_THREAD_WINS
    )
    own = Daemon(env={"PYTHONPATH": folder}, cores=2)
    yield own.start()
    own.close()


def tried(report, field):
    return {getattr(trial.options, field) for trial in report.trials}


def test_the_best_is_stored_and_swapped_in_with_no_failed_call(client, name):
    client.load(small_models.matmul(64), name)
    with traffic(partial(client.infer, name, X)) as (answers,):
        report = client.tune(name, X, **QUICK)
    assert report.best == client.model(name).tuning
    assert not [trial for trial in report.trials if trial.options.config]  # One thread has no pool.
    assert (report.best.options, report.best.speed) == (ModelOptions(threads=1), 2)
    assert client.model(name).options == ModelOptions()
    assert (client.model(name).version, client.model(name).state) == (1, "warm")
    assert all(np.allclose(each["y"], answers[0]["y"], atol=1e-4) for each in answers)


def test_a_tuning_is_what_the_engine_runs_and_holds_only_on_a_like_device(daemon, name):
    def threads():
        return len(os.listdir(f"/proc/{daemon.engine_pid}/task"))  # noqa: PTH208

    client = daemon.connect()
    client.load(small_models.matmul(64, seed=1), name)
    client.tune(name, X, **QUICK)
    daemon.restart()
    assert client.model(name).tuning
    assert client.load(small_models.matmul(64, seed=1), name).tuning
    tuned = threads()
    assert client.reset_tuning(name).tuning is None
    wait_until(lambda: threads() == tuned + 1)

    client.tune(name, X, **QUICK)
    daemon.cores = 1
    daemon.restart()
    assert client.model(name).tuning is None
    daemon.cores = 2
    daemon.restart()
    assert client.model(name).tuning


def test_a_dry_run_changes_nothing_and_a_new_version_starts_untuned(client, name):
    client.load(small_models.matmul(64), name)
    assert client.tune(name, X, dry_run=True, **QUICK).best
    assert client.model(name).tuning is None
    client.tune(name, X, **QUICK)
    assert client.load(small_models.matmul(64, seed=2), name).tuning is None
    assert client.rollback(name).tuning


def test_throughput_tries_runs_and_batches_but_not_what_the_user_set(client, name):
    client.load(small_models.matmul(64), name)
    free = client.tune(name, X, goal="throughput", concurrency=4, dry_run=True, **QUICK)
    assert tried(free, "max_batch") == {0, 1, 2, 4}
    assert {1, 2} <= tried(free, "parallel_runs")
    assert not [trial for trial in free.trials if trial.verdict == "rejected"]

    own = {"threads": 2, "max_batch": 3, "config": {"session.dynamic_block_base": "2"}}
    client.load(small_models.matmul(64), name, options=own)
    bound = client.tune(name, X, goal="throughput", concurrency=4, **QUICK)
    assert (tried(bound, "threads"), tried(bound, "max_batch"), bound.best) == ({0}, {0}, None)
    assert {key for t in bound.trials for key in t.options.config} == {
        "session.intra_op.allow_spinning"
    }


def test_an_option_that_changes_the_outputs_is_rejected(client, name, quantized):
    import quantized_models

    client.load(quantized["mlp_weight_dq_fallback"], name)
    first = client.tune(name, quantized_models.feed("mlp"), dry_run=True, **QUICK).trials[0]
    assert first.options.config == {"session.disable_quant_qdq": "1"}
    assert (first.verdict, first.speed) == ("rejected", None)
    assert "output 'y' changes by" in first.reason


def test_a_model_that_answers_at_random_is_refused(client, name):
    graph = "(float[1,64] x) => (float[1,64] y) { y = RandomUniformLike(x) }"
    client.load(small_models.model(graph), name)
    with pytest.raises(inferd.FailedPrecondition, match="from one run to the next"):
        client.tune(name, X, **QUICK)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ({"inputs": {"z": [1]}}, "has no input 'z'"),
        ({"goal": "speed"}, "latency or throughput"),
        ({"concurrency": 4}, "tuned for one caller"),
        ({"duration": 0}, "must take some time"),
    ],
)
def test_a_wrong_argument_is_explained(client, arguments, says):
    client.load(small_models.matmul(64), "wrong")
    with pytest.raises(inferd.InvalidArgument, match=says):
        client.tune("wrong", **{"inputs": X} | arguments)


def test_inputs_that_kill_the_tuner_leave_the_engine_alone(client, name):
    client.load(small_models.divide(), name)
    with pytest.raises(inferd.RunFailed, match="the process that tuned"):
        client.tune(name, small_models.FATAL, **QUICK)
    assert client.status().engines[0].restarts == 0


def test_the_command_reports_stores_and_resets(daemon, client, name, capsys):
    ctl = InProcess(capsys, "--address", daemon.address)
    client.load(small_models.matmul(64), name)
    printed = ctl("model", "tune", name, "--duration", "40ms").out
    assert "Stored, and in use: --threads 1, 2.00 times as fast." in printed
    assert "for latency, 2.00 times as fast" in ctl("model", "show", name).out
    assert ctl.json("model", "tune", name, "--reset")["tuning"] is None
