"""How calls are ordered. The scheduler is driven directly, so that every order is certain."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest

import inferd
from harness import wait_until
from inferd.types import Batching, ModelOptions
from inferd.wire.frames import PRIORITIES, Request, Tensor
from inferd_daemon.ipc.artifacts import Description
from inferd_daemon.runtime import policy
from inferd_daemon.runtime import scheduler as scheduling
from inferd_daemon.runtime.calls import Call, Caller
from inferd_daemon.runtime.policy import ProvedShapes, RunPolicy
from inferd_daemon.runtime.scheduler import Scheduler


class Model:
    """What the scheduler reads of a runner."""

    single_threaded, tag = None, 8
    signature = SimpleNamespace(required={"x"})

    def __init__(self, name="m", batches=False, device="cpu", **options):
        recipe = SimpleNamespace(
            options=ModelOptions(**{"parallel_runs": 1} | options),
            provider=SimpleNamespace(name=device, device=device),
        )
        batching = Batching(batches, any_shape=True)
        description = Description(inputs=(), outputs=(), memory=0, batching=batching)
        artifact = SimpleNamespace(recipe=recipe, description=description)
        self.name, self.policy, self.shapes = name, RunPolicy(artifact), ProvedShapes(artifact)


class Stage:
    """One slot, taken until `play`, and calls that queue behind it in the order given."""

    def __init__(self, max_queue=100, slots=1):
        self.scheduler = Scheduler(slots, max_queue)
        self.runs, self.refused, self._threads = [], {}, []
        self._first = self.scheduler.enter(self._call("first", Model()), True)

    def queue(self, label, model, cost_ms=0, **how):
        call = self._call(label, model, **how)

        def wait_and_run():
            try:
                slot = self.scheduler.enter(call, True)
            except inferd.Error as refusal:
                self.refused[label] = refusal
                return
            if slot:
                self.runs.append("+".join(each.request.request_id for each in slot.calls))
                slot.start_ns -= cost_ms * 10**6
                self.scheduler.leave(slot)

        self._threads.append(thread := threading.Thread(target=wait_and_run, daemon=True))
        thread.start()
        wait_until(lambda: call.caller.call or call.refusal or label in self.runs)
        with self.scheduler._lock:
            return call

    def play(self):
        self.scheduler.leave(self._first)
        for thread in self._threads:
            thread.join(30)
        return self.runs

    def _call(self, label, model, who="", priority="normal", shape=(1, 4), suspect=False):
        request = Request(
            model.name, {}, request_id=label, priority=PRIORITIES.index(priority), suspect=suspect
        )
        request.inputs["x"] = Tensor(1, shape, np.zeros(shape, np.float32).tobytes())
        call = Call(request, Caller(who or label), model, 0)
        call.feed, call.names = {"x": np.zeros(shape, np.float32)}, ["y"]
        return call


@pytest.fixture(autouse=True)
def no_starvation_limit(monkeypatch):
    monkeypatch.setattr(scheduling, "_STARVATION_NS", 10**15)


def test_a_higher_priority_goes_first_and_equals_in_order_of_arrival():
    stage, model = Stage(), Model()
    for label in ("low 1", "normal 1", "high 1", "normal 2", "low 2", "high 2"):
        stage.queue(label, model, priority=label.split()[0])
    assert stage.play() == ["high 1", "high 2", "normal 1", "normal 2", "low 1", "low 2"]


def test_a_priority_that_has_waited_long_gets_a_run(monkeypatch):
    stage, model = Stage(), Model()
    stage.queue("low", model, priority="low")
    stage.queue("high", model, priority="high")
    monkeypatch.setattr(scheduling, "_STARVATION_NS", 0)
    assert stage.play() == ["low", "high"]


def test_callers_are_served_round_robin_however_many_calls_each_has():
    stage, model = Stage(), Model()
    for label in ("a1", "a2", "a3", "b1", "b2", "c1"):
        stage.queue(label, model, who=label[0])
    assert stage.play() == ["a1", "b1", "c1", "a2", "b2", "a3"]


def test_models_share_the_time_and_not_the_runs():
    stage, slow, quick = Stage(), Model("slow"), Model("quick")
    for number in range(2):
        stage.queue(f"slow{number}", slow, cost_ms=25_000)
    for number in range(4):
        stage.queue(f"quick{number}", quick, cost_ms=10_000)
    assert stage.play() == ["slow0", "quick0", "quick1", "quick2", "slow1", "quick3"]


def test_a_full_queue_refuses_whoever_has_most_in_it_and_no_other_priority():
    stage, model = Stage(max_queue=3), Model()
    for label in ("a1", "a2", "a3", "a4", "b1"):
        stage.queue(label, model, who=label[0])
    stage.queue("high", model, who="a", priority="high")
    assert sorted(stage.play()) == ["a1", "a2", "b1", "high"]
    assert stage.refused.keys() == {"a3", "a4"}
    assert isinstance(stage.refused["a3"], inferd.Overloaded)


def test_a_call_whose_caller_has_gone_never_runs():
    stage, model = Stage(), Model()
    stage.scheduler.hang_up(stage.queue("gone", model).caller)
    stage.queue("stays", model)
    assert stage.play() == ["stays"]
    assert model.policy.calls == 0


def test_a_batch_has_like_shapes_one_priority_and_at_most_max_batch_rows():
    stage, model = Stage(), Model(batches=True, max_batch=4)
    shapes = {"a": (2, 4), "wide": (1, 8), "b": (1, 4), "c": (2, 4), "d": (1, 4), "huge": (9, 4)}
    for label, shape in shapes.items():
        stage.queue(label, model, shape=shape)
    stage.queue("low", model, priority="low")
    assert stage.play() == ["a+b+d", "wide", "c", "huge", "low"]


def test_a_suspect_goes_first_and_joins_no_batch():
    stage, model = Stage(), Model(batches=True)
    stage.queue("a", model)
    stage.queue("suspect", model, suspect=True)
    stage.queue("b", model)
    assert stage.play() == ["suspect", "a+b"]


def test_calls_pass_a_suspect_only_while_it_waits_for_an_earlier_run():
    stage = Stage(slots=2)
    stage.queue("suspect", Model(), suspect=True)
    stage.queue("a", Model())
    wait_until(lambda: stage.runs == ["a"])
    assert stage.play() == ["a", "suspect"]


def test_the_usual_time_of_a_run_comes_from_runs_with_as_many_cores():
    scheduler, model = Scheduler(1, 1), Model()
    for runner, elapsed_ns in [(model, 10), (Model(), 30), (Model(), 30)]:
        call = Call(Request("m", {}), Caller("a"), model, 0)
        slot = scheduler.enter(call, True)
        slot.runner, call.run_ns = runner, (0, elapsed_ns)
        scheduler.leave(slot)
    assert model.policy.usual_ns(0, single_threaded=False) == 10
    assert model.policy.usual_ns(0, single_threaded=True) == 30


def test_a_batch_that_waits_for_callers_who_never_return_runs_all_the_same(monkeypatch):
    monkeypatch.setattr(policy, "_WINDOW_NS", 200_000_000)
    stage, model = Stage(), Model(batches=True, parallel_runs=2)
    stage.scheduler._max_slots = 3
    endless, ending = (stage.scheduler.enter(stage._call(label, model), True) for label in "ab")
    stage.queue("waiting", model)
    ending.start_ns -= 10**9
    stage.scheduler.leave(ending)
    assert stage.runs == []
    wait_until(lambda: stage.runs == ["waiting"])
    stage.scheduler.leave(endless)


def test_a_gpus_batches_are_as_large_on_a_machine_with_many_cores(monkeypatch):
    monkeypatch.setattr(policy, "usable_cores", lambda: 16)
    stage, model = Stage(), Model(batches=True, device="cuda", parallel_runs=0)
    for label in "abcdefgh":
        stage.queue(label, model, who=label)
    assert stage.play()[0] == "a+b+c+d"


SHORT, LONG = (1, 4), (1, 512)


@pytest.fixture
def mixed(monkeypatch):
    """Two slots, and a batching model whose short and long calls have each run once."""
    monkeypatch.setattr(policy, "usable_cores", lambda: 2)
    stage, model = Stage(), Model(batches=True, parallel_runs=0, max_batch=32)
    monkeypatch.setattr(policy, "_LATELY_NS", 10**15)
    stage.scheduler._max_slots = 2
    for shape, elapsed_ns in ((SHORT, 10**6), (LONG, 10**9), ((16, 4), 10**9)):
        slot = stage.scheduler.enter(call := stage._call("known", model, shape=shape), True)
        call.run_ns = 0, elapsed_ns
        stage.scheduler.leave(slot)
    return stage, model


def test_a_short_call_takes_a_free_core_and_passes_the_long_ones_that_wait(mixed):
    stage, model = mixed
    running = stage.scheduler.enter(stage._call("long 1", model, shape=LONG), True)
    stage.queue("long 2", model, shape=LONG)
    stage.queue("short", model, shape=SHORT)
    stage.scheduler.leave(stage._first)
    wait_until(lambda: stage.runs == ["short"])
    stage.scheduler.leave(running)
    wait_until(lambda: stage.runs == ["short", "long 2"])


def test_beside_short_calls_long_ones_join_neither_them_nor_each_other(mixed):
    stage, model = mixed
    stage.scheduler._max_slots = 1
    for label, shape in {"a": SHORT, "tall": (16, 4), "b": SHORT, "c": LONG, "d": LONG}.items():
        stage.queue(label, model, shape=shape)
    assert stage.play() == ["a+b", "tall", "c", "d"]
