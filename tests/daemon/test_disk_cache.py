"""The disk cache never gives a wrong answer, whatever happens to it."""

import itertools
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import inferd
import other_machine
import small_models
from command_line import InProcess
from harness import Daemon, wait_until
from traffic import traffic

SIZE = 128
FEED = {"x": np.ones((1, SIZE), np.float32)}
_seeds = itertools.count()


class Loaded:
    """A model with weights that no other has, and its entry in the cache."""

    def __init__(self, daemon, name="m"):
        self.client, self.name = daemon.connect(), name
        self.source = small_models.matmul(SIZE, seed=next(_seeds))
        self.expected = small_models.in_process(self.source, FEED)["y"]
        digest = self.client.load(self.source, name).digest
        (self.key,) = (entry.key for entry in self.client.cache_entries() if entry.digest == digest)
        self.entry = daemon.cache_dir / "v1" / self.key

    def answers_rightly(self):
        return self.client.infer(self.name, FEED)["y"].tobytes() == self.expected.tobytes()


@pytest.fixture(scope="module")
def daemon():
    with closing(Daemon()) as own:
        yield own.start()


def overwrite(path):
    """Change bytes all through a file, and leave its size and its time as they were."""
    before = path.stat()
    path.chmod(0o600)
    with path.open("r+b") as file:
        for offset in range(50, before.st_size, 5000):
            os.pwrite(file.fileno(), b"\x42", offset)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate(path):
    path.chmod(0o600)
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("damage", [overwrite, truncate, os.remove])
@pytest.mark.parametrize("file", ["model.onnx", "model.onnx.data"])
def test_a_damaged_entry_is_rebuilt_before_use(daemon, name, damage, file):
    model = Loaded(daemon, name)
    model.client.unload(name)

    damage(model.entry / file)

    assert model.answers_rightly()
    assert not model.client.model(name).cache_hit
    assert daemon.logs("a cache entry is damaged, and will be rebuilt")[-1]["key"] == model.key


def test_damage_done_while_the_daemon_was_down_is_noticed(daemon):
    models = [Loaded(daemon, name) for name in ("weights", "manifest", "intact")]
    daemon.stop()
    overwrite(models[0].entry / "model.onnx.data")
    overwrite(models[1].entry / "manifest")

    daemon.start()

    assert [model.answers_rightly() for model in models] == [True] * 3
    assert [model.client.model(model.name).cache_hit for model in models] == [False, False, True]


@pytest.mark.parametrize("damage", [overwrite, truncate])
def test_weights_damaged_under_a_warm_model_give_no_wrong_answer(daemon, name, damage):
    model = Loaded(daemon, name)

    damage(model.entry / "model.onnx.data")

    assert model.answers_rightly()


def test_the_cache_may_be_deleted_at_any_time(daemon, name):
    model = Loaded(daemon, name)

    with traffic(model.answers_rightly, model.answers_rightly) as answers:
        for _ in range(10):
            shutil.rmtree(daemon.cache_dir, ignore_errors=True)
            model.client.unload(name)
            seen = len(answers[0])
            wait_until(lambda seen=seen: len(answers[0]) > seen + 1)

    assert all(answers[0] + answers[1])


def test_deleting_the_cache_during_a_compile_fails_no_load(daemon, client, name):
    deleted = []

    def delete_once(event):
        if event.stage == "compiling" and not deleted:
            deleted.append(shutil.rmtree(daemon.cache_dir, ignore_errors=True))

    model = client.load(small_models.matmul(2048, seed=900), name, progress=delete_once)

    assert deleted
    assert not model.uncompiled_reason
    assert client.infer(name, {"x": np.zeros((1, 2048), np.float32)})["y"].shape == (1, 2048)


def test_a_compile_cut_short_by_kill_9_leaves_no_entry(daemon):
    source = small_models.matmul(2048)

    def kill(event):
        if event.stage == "compiling":
            daemon.stop(signal.SIGKILL)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        daemon.connect().load(source, "m", progress=kill)
    assert list((daemon.cache_dir / "partial").iterdir())
    client = daemon.start().connect()

    wait_until(lambda: not list((daemon.cache_dir / "partial").iterdir()))
    assert not client.load(source, "m").cache_hit


def test_a_full_disk_leaves_no_entry_and_fails_no_load(small_disk, start_daemon):
    disk = small_disk("1m")
    client, source = start_daemon(cache_dir=disk).connect(), small_models.matmul(1024)
    feed = {"x": np.ones((1, 1024), np.float32)}

    model = client.load(source, "m")

    assert model.uncompiled_reason == "the cache's disk is full"
    assert (
        client.infer("m", feed)["y"].tobytes()
        == small_models.in_process(source, feed)["y"].tobytes()
    )
    assert not [path for path in disk.rglob("*") if path.is_file()]
    assert not client.load(small_models.relu(), "small").uncompiled_reason


def test_a_cache_that_cannot_be_made_fails_no_load(start_daemon, tmp_path):
    (tmp_path / "file").touch()

    model = start_daemon(cache_dir=tmp_path / "file/cache").connect().load(small_models.relu(), "m")

    assert (model.state, model.uncompiled_reason) == (
        "warm",
        "the cache's folder cannot be written",
    )


@pytest.mark.parametrize("difference", ["cpu", "flag", "runtime"])
def test_a_cache_from_another_machine_is_not_used(daemon, start_daemon, tmp_path, name, difference):
    model = Loaded(daemon, name)
    other = start_daemon(
        cache_dir=daemon.cache_dir, env=other_machine.environment(tmp_path, difference)
    )

    assert not other.connect().load(model.source, "m").cache_hit


def test_the_administrators_provider_options_are_part_of_the_key(daemon, start_daemon):
    daemon.connect().load(source := small_models.add(303), "optioned")
    config = '[providers.cpu]\noptions = { use_arena = "0" }'
    other = start_daemon(config=config, cache_dir=daemon.cache_dir)
    assert not other.connect().load(source, "m").cache_hit


def test_two_daemons_share_a_cache(daemon, start_daemon):
    clients = [daemon.connect(), start_daemon(cache_dir=daemon.cache_dir).connect()]
    clients[0].load(first := small_models.add(301), "first")
    assert clients[1].load(first, "first").cache_hit

    with ThreadPoolExecutor(2) as pool:
        models = list(
            pool.map(lambda each: each.load(small_models.matmul(512, 302), "both"), clients)
        )

    assert [model.uncompiled_reason for model in models] == ["", ""]
    assert [entry.digest for entry in clients[0].cache_entries()].count(models[0].digest) == 1


def test_the_cache_keeps_to_its_size_by_last_use(start_daemon):
    daemon = start_daemon(cache_size="300kB")  # Room for two.
    first, second = Loaded(daemon, "first"), Loaded(daemon, "second")
    client = first.client
    client.unload("second")
    client.unload("first")

    third = Loaded(daemon, "third")

    assert [entry.key for entry in client.cache_entries()] == [third.key, first.key]
    assert second.answers_rightly()


def test_an_entry_stays_for_as_long_as_any_model_uses_it(daemon):
    model = Loaded(daemon, "by-default")
    client = model.client
    assert client.load(model.source, "by-name", device="cpu", options={"provider": "cpu"}).cache_hit

    client.remove("by-default")
    client.prune_cache()
    assert model.entry.exists()
    client.remove("by-name")
    assert not model.entry.exists()


def test_a_damaged_source_is_reported_and_can_be_sent_again(daemon, name):
    model = Loaded(daemon, name)
    model.client.unload(name)
    shutil.rmtree(model.entry)
    overwrite(blob := daemon.state_dir / "blobs" / model.client.model(name).digest)
    blob.touch()

    with pytest.raises(inferd.FailedPrecondition, match="damaged or gone; load the model again"):
        model.answers_rightly()

    assert model.client.load(model.source, name).version == 1
    assert model.answers_rightly()


def test_the_commands_list_verify_and_prune(start_daemon, capsys):
    daemon = start_daemon()
    ctl = InProcess(capsys, "--address", daemon.address)
    kept, damaged = Loaded(daemon, "kept"), Loaded(daemon, "damaged")
    unused = Loaded(daemon, "unused")
    shutil.copytree(unused.entry, aside := daemon.folder / "aside")
    kept.client.remove("unused")
    aside.rename(unused.entry)

    assert "3 entries" in ctl("cache", "list").out
    assert "No damage in 3 entries" in ctl("cache", "verify").out
    overwrite(damaged.entry / "model.onnx.data")
    assert "model.onnx.data has changed" in ctl("cache", "verify", status=1).out
    assert [entry["key"] for entry in ctl.json("cache", "prune")] == [unused.key]
    assert [entry["key"] for entry in ctl.json("cache", "list")] == [kept.key]
    assert "Deleted 1 entry" in ctl("cache", "prune", "--max-size", "0").out
    assert kept.answers_rightly()
    assert damaged.answers_rightly()
