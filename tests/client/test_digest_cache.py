"""An unchanged model is not hashed again, and a changed one always is."""

import hashlib
import mmap
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import onnx
import onnx.parser
import pytest

from inferd import sources
from inferd.sources import digests

SIZE = 1 << 15
COUNT_HASHES = """if True:
    import hashlib, sys
    from inferd import sources

    hashes, real = [], hashlib.file_digest
    hashlib.file_digest = lambda *arguments: hashes.append(1) or real(*arguments)
    files = sources.resolve(sys.argv[1]).files
    print(len(hashes), "onnx" in sys.modules, *(local.file.digest for local in files))
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    (tmp_path / "probe").touch()
    with (tmp_path / "probe").open("rb") as probe:
        if digests._file_system(probe) not in digests._RELIABLE_FILE_SYSTEMS:
            pytest.skip("digests are not remembered on this file system")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "inferd-digests"


@pytest.fixture
def hashes(monkeypatch):
    """Resolves a model, checks its digests, and gives the number of files that were hashed."""
    hashed, real = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *given: hashed.append(1) or real(*given))

    def count(path):
        hashed.clear()
        for local in sources.resolve(path).files:
            assert local.file.digest == sha256(local.content)
        return len(hashed)

    return count


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def save(path, value=1.0, **options):
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 21]> add (float[1] x) => (float[{SIZE}] y) '
        "{ y = Add(x, w) }"
    )
    weights = np.full(SIZE, value, np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, path, **options)
    return path


def settled(path):
    """Wait until the files that were just written are old enough to be remembered."""
    time.sleep(2 * digests._CLOCK_TICK_NS / 1e9)
    return path


def edit_in_disguise(path, old=1.0, new=2.0):
    """Change the weights in place, keeping the size and the mtime."""
    before = path.stat()
    with path.open("r+b") as file:
        data = file.read().replace(np.float32(old).tobytes() * 4, np.float32(new).tobytes() * 4)
        file.seek(0)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def model(tmp_path):
    return settled(save(tmp_path / "model.onnx"))


@pytest.fixture
def split_model(tmp_path):
    return settled(save(tmp_path / "split.onnx", save_as_external_data=True, location="weights"))


def test_an_unchanged_file_is_hashed_once(model, hashes):
    assert [hashes(model) for _ in range(3)] == [1, 0, 0]


def test_new_processes_neither_hash_nor_parse_it_again(split_model):
    def resolve_in(processes):
        command = [sys.executable, "-c", COUNT_HASHES, split_model]
        started = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(processes)]
        return [each.communicate()[0].decode().split() for each in started]

    expected = [sha256(split_model), sha256(split_model.with_name("weights"))]
    assert [words[2:] for words in resolve_in(3)] == [expected] * 3
    assert resolve_in(1) == [["0", "False", *expected]]


def test_the_daemon_serves_an_edit_that_keeps_the_size_and_the_mtime(client, name, model):
    assert client.load(model, name).version == client.load(model, name).version
    edit_in_disguise(model)
    client.load(settled(model), name)
    assert client.infer(name, {"x": [0.0]})["y"][SIZE // 2] == 2


def test_only_the_side_file_that_was_edited_is_hashed_again(split_model, hashes):
    assert hashes(split_model) == 2
    edit_in_disguise(split_model.with_name("weights"))
    assert hashes(settled(split_model)) == 1


def test_an_edit_through_a_mapping_that_was_written_before_is_noticed(model, hashes):
    with model.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        data[SIZE] = 1
        assert hashes(settled(model)) == 1
        data[SIZE] = 2
        assert hashes(model) == 1


def test_a_file_that_changed_in_this_tick_is_not_remembered(model, hashes, monkeypatch):
    just_after = model.stat().st_ctime_ns + 10_000_000
    monkeypatch.setattr(digests, "time", SimpleNamespace(time_ns=lambda: just_after))
    assert [hashes(model), hashes(model)] == [1, 1]


def test_a_file_that_changes_while_it_is_hashed_is_not_remembered(model, cache, monkeypatch):
    real = hashlib.file_digest
    monkeypatch.setattr(
        hashlib, "file_digest", lambda *given: edit_in_disguise(model) or real(*given)
    )
    sources.resolve(model)
    assert not cache.exists()


def test_nothing_is_remembered_on_a_file_system_that_may_miss_a_change(model, hashes, monkeypatch):
    monkeypatch.setattr(digests, "_file_system", lambda _: "vfat")
    assert [hashes(model), hashes(model)] == [1, 1]


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda data: data[:-9], lambda data: data.replace(b'256":"', b'256":"0')],
    ids=["empty", "cut short", "another digest"],
)
def test_a_damaged_entry_is_replaced(model, hashes, cache, damage):
    hashes(model)
    [entry] = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [hashes(model), hashes(model)] == [1, 0]


def test_a_cache_that_others_can_write_is_not_used(model, hashes, cache):
    hashes(model)
    cache.chmod(0o777)
    assert hashes(model) == 1


def test_another_users_cache_is_not_used(model, hashes, monkeypatch):
    hashes(model)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert hashes(model) == 1


def test_a_cache_that_cannot_be_created_only_costs_the_hashing(model, hashes, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(model / "below-a-file"))
    assert [hashes(model), hashes(model)] == [1, 1]


def test_the_cache_is_bounded(tmp_path, hashes, cache, monkeypatch):
    monkeypatch.setattr(digests, "_MAX_ENTRIES", 4)
    for model in settled([save(tmp_path / f"{number}.onnx") for number in range(10)]):
        assert [hashes(model), hashes(model)] == [1, 0]
        assert len(list(cache.iterdir())) <= 4
