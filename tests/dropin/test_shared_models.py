"""What becomes of the models that programs share, and who sees them."""

import signal

import numpy as np
import pytest

import inferd
import small_models
from harness import find, wait_until
from programs import User, ask, finish

HOLD = """
import contextlib, gc, onnxruntime
gc.disable()  # An idle program collects no garbage.
source = "{0}" if {1} else open("{0}", "rb").read()
session = onnxruntime.InferenceSession(source)
with contextlib.suppress(Exception):
    session.run(None, dict(x=np.zeros([1] * 5, np.int8)))
for line in sys.stdin:
    if line == "drop\\n":
        session = None
    print(session and session.shared_name, flush=True)
"""


@pytest.fixture
def serve(start_daemon):
    """Starts a daemon, and gives it with a client and a user of it."""
    users = []

    def start(**settings):
        daemon = start_daemon(**settings)
        users.append(User(daemon.address))
        return daemon, daemon.connect(), users[-1]

    yield start
    for user in users:
        user.close()


def hold(user, source, *, as_file=True):
    (file := user.home / f"m{hash(source) % 1000}.onnx").write_bytes(source)
    program = user.start_python(HOLD.format(file.name, as_file))
    return program, ask(program)


def stored_files(daemon):
    return [*find(daemon.state_dir, "blobs/*"), *find(daemon.folder, "*.onnx*")]


def test_a_file_stays_while_it_is_held_then_leaves_memory_and_then_the_disk(serve):
    daemon, client, user = serve(shared_keep_alive="1s", shared_retention="3s")
    held, name = hold(user, small_models.add(1))
    program, other = hold(user, small_models.add(2))
    program.kill()
    wait_until(lambda: client.model(other).state == "cold")
    wait_until(lambda: [each.name for each in client.models()] == [name])
    assert client.model(name).state == "warm"
    assert "shared" in daemon.ctl("model", "list").stdout
    assert ask(held, "drop") == "None"
    wait_until(lambda: not client.models() and not stored_files(daemon))


def test_the_unused_keep_to_their_disk_newest_first_unless_pinned(serve):
    _, client, user = serve(shared_store_size=len(small_models.add(1)))
    names = []
    for amount in 1, 2, 3:
        program, name = hold(user, small_models.add(amount))
        names.append(client.update(name, pin=amount == 1).name)
        finish(program)
    wait_until(lambda: {each.name for each in client.models()} == {names[0], names[2]})


def test_bytes_leave_the_disk_with_their_last_user_and_a_tuning_comes_back(serve):
    daemon, client, user = serve()
    source = small_models.dequantizing()
    (first, name), (second, _) = (hold(user, source, as_file=False) for _ in range(2))
    tuning = client.tune(name, {"x": [7]}, duration="300ms").best
    finish(first)
    assert client.model(name).temporary
    second.kill()
    wait_until(lambda: not client.models() and not stored_files(daemon))
    daemon.restart()
    assert hold(user, source, as_file=False)[1] == name
    assert client.model(name).tuning == tuning is not None


def test_a_caller_that_may_only_run_models_cannot_tell_that_they_are_there(serve, optional):
    triton = optional("tritonclient.grpc")
    daemon, client, user = serve(anonymous_admin=False)
    _, name = hold(user, small_models.add(1))
    client.start_trace(name)
    guest, feed = daemon.connect("grpc"), {"x": [1]}
    assert (guest.models(), name in repr(guest.status())) == ([], False)
    with guest.session() as session:
        for call in guest.infer, guest.submit, session.infer, lambda name, _: guest.model(name):
            with pytest.raises(inferd.NotFound) as refusal:
                call(name, feed)
            assert str(refusal.value).count(name) == 1
    with triton.InferenceServerClient(daemon.tcp_address) as kserve:
        assert not kserve.is_model_ready(name)
        assert not kserve.get_model_repository_index().models
        assert not kserve.get_inference_statistics().model_stats
        x = triton.InferInput("x", [1], "FP32").set_data_from_numpy(np.ones(1, "f"))
        for call in (
            kserve.get_model_metadata,
            kserve.get_inference_statistics,
            lambda name: kserve.infer(name, [x]),
        ):
            with pytest.raises(triton.InferenceServerException, match="there is no model"):
                call(name)
    user.env["INFERD_ADDRESS"] = daemon.tcp_address
    program, name = hold(user, small_models.add(1))
    assert name == "None"
    assert "takes an administrator" in finish(program)[1]


def test_an_operators_swap_reaches_the_program_and_outlasts_it(serve):
    daemon, client, user = serve(shared_store_size=0)
    program, name = hold(user, small_models.add(1))
    client.load(small_models.add(2), name)
    finish(program)
    unused, _ = hold(user, small_models.add(3))
    finish(unused)
    wait_until(lambda: [each.name for each in client.models()] == [name])
    daemon.restart(signal.SIGKILL)
    program, again = hold(user, small_models.add(1))
    assert again == name
    assert "which an operator chose" in finish(program)[1]
    assert client.infer(name, {"x": [1]})["y"] == 3


def test_a_forked_child_lets_its_model_go_and_keeps_the_descriptors_that_it_reuses(serve):
    _, client, user = serve()
    (user.home / "add.onnx").write_bytes(small_models.add(1))
    program = user.start_python("""
        import onnxruntime
        sources = "relu.onnx", open("add.onnx", "rb").read()
        sessions = [*map(onnxruntime.InferenceSession, sources)]
        if os.fork():
            sessions.clear()
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        os.closerange(3, 256)
        files = [open(os.devnull, "wb", 0) for _ in range(20)]
        check(sessions[0]), sessions[1].run(None, {"x": [1]})
        sessions.clear()
        print(input(), flush=True)
        input(), [file.write(b"kept") for file in files]
    """)
    ask(program)
    wait_until(lambda: [each.temporary for each in client.models()] == [False])
    program.stdin.write("\n")
    finish(program)
