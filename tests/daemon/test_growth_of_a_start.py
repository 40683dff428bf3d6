"""The work of a start grows no faster than the models that the daemon has."""

import asyncio
import time
from contextlib import closing
from datetime import UTC, datetime

import pytest
from msgspec import msgpack

from inferd.errors import InvalidArgument, ResourceExhausted
from inferd.types import File, ModelOptions
from inferd_daemon.config import loading
from inferd_daemon.history import queries, store
from inferd_daemon.history.journal import Journal
from inferd_daemon.ipc.artifacts import Description
from inferd_daemon.ipc.tasks import Built
from inferd_daemon.models.leftovers import Leftovers
from inferd_daemon.models.registry import Registration, Version
from inferd_daemon.storage.blobs import Blobs, check_files
from inferd_daemon.storage.cache import DiskCache, Manifest
from inferd_daemon.storage.held import HeldPaths
from inferd_daemon.storage.state import SCHEMA
from work import assert_linear, steps

NOW = datetime.now(UTC)
DESCRIPTION = Description(inputs=(), outputs=(), memory=1, session_memory=1)


def file(name, number=0):
    return File(name=name, digest=f"{number:064x}", size=1)


def version(number):
    files = (file("m.onnx", number),)
    return Version(
        number=1,
        files=files,
        options=ModelOptions(),
        source="",
        create_time=NOW,
        description=DESCRIPTION,
    )


def publish(cache, number):
    manifest = Manifest(
        key=f"key{number}",
        source="",
        digest=version(number).digest,
        options=ModelOptions(),
        provider="cpu",
        runtime_version="1",
        create_time=NOW,
        built=Built(DESCRIPTION, b"", {}),
    )
    with cache.workspace() as folder:
        assert cache.publish(folder, manifest)


@pytest.fixture
def new_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr("inferd_daemon.storage.disk.sync", lambda path: None)

    def make(entries):
        cache = DiskCache(tmp_path_factory.mktemp("cache"), 1 << 30)
        for number in range(entries):
            publish(cache, number)
        return cache

    return make


def test_a_config_file_of_many_models_is_read_in_linear_work(tmp_path):
    def prepare(n):
        path = tmp_path / "inferd.toml"
        path.write_text("".join(f'[models.m{i}]\nsource = "m.onnx"\n' for i in range(n)))
        return lambda: loading.load({}, path)

    assert_linear(prepare, 10)


def test_the_files_of_a_model_are_checked_in_linear_work():
    assert_linear(lambda n: lambda: check_files([file(f"w{i}") for i in range(n)]), 50)


def test_a_file_cannot_have_the_name_of_a_folder_whatever_sorts_between_them():
    with pytest.raises(InvalidArgument, match="'w' cannot be"):
        check_files([file(name) for name in ("m.onnx", "w", "w.bin", "w/a", "w0")])


def test_a_new_cache_entry_does_not_measure_the_others_again(new_cache):
    few, many = new_cache(2), new_cache(42)
    assert steps(lambda: publish(many, 99)) - steps(lambda: publish(few, 99)) < 5 * 40


def test_a_version_of_every_model_is_released_in_linear_work(
    new_cache, tmp_path_factory, monkeypatch
):
    async def in_this_thread(function, *arguments):
        return function(*arguments)

    monkeypatch.setattr(asyncio, "to_thread", in_this_thread)  # Where its steps are counted.

    def prepare(n):
        cache, folder = new_cache(2 * n), tmp_path_factory.mktemp("state")
        registry = {f"m{i}": Registration(name=f"m{i}", versions=(version(i),)) for i in range(n)}
        leftovers = Leftovers(
            registry, Blobs(folder / "blobs", folder, 1, HeldPaths()), cache, None
        )

        async def release():
            async with leftovers.releasing_together():
                for number in range(n, 2 * n):
                    await leftovers.release([version(number)])
            assert {entry.key for entry in cache.entries()} == {f"key{i}" for i in range(n)}

        return lambda: asyncio.run(release())

    assert_linear(prepare, 20)


def test_a_history_is_read_in_pages_and_gets_longer_steps_at_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(queries, "_MAX_ROWS", 10)
    monkeypatch.setattr(store, "_PAGE_ROWS", 4)
    hour, latency = int(time.time()) // 3600 * 3600 - 3600, msgpack.encode({100: 1})
    rows = [(hour + 60 * (i // 3), f"m{i % 3}", latency) for i in range(33)]
    with closing(SCHEMA.open(tmp_path)) as database:
        database.executemany("INSERT INTO periods VALUES (?, ?, 1, 1, 0, ?, 60, x'')", rows)
        statements, journal = [], Journal(store.HistoryStore(database, 7200, 10**9), [], 5)
        database.set_trace_callback(statements.append)

        history = asyncio.run(queries.read(journal, queries.Query("m2")))
        assert [(period.model, period.calls) for period in history.periods] == [
            ("m2", 10),
            ("m2", 1),
        ]
        statements.clear()
        with pytest.raises(ResourceExhausted, match="more than 10 rows"):
            asyncio.run(queries.read(journal, queries.Query(step=60)))

    assert sum(each.startswith("SELECT") for each in statements) == 3
