"""Settings: their three sources, how people write them, and what a mistake is told."""

import os
from pathlib import Path

import pytest

import inferd
import small_models
from inferd_daemon.config import loading


@pytest.fixture
def load(tmp_path, monkeypatch):
    def read(config=None, env=None, **flags):
        for variable in [each for each in os.environ if each.startswith("INFERD_")]:
            monkeypatch.delenv(variable)
        for variable, value in (env or {}).items():
            monkeypatch.setenv(variable, value)
        if config is None:
            return loading.load(flags, None)
        path = tmp_path / "inferd.toml"
        path.write_bytes(config if isinstance(config, bytes) else config.encode())
        return loading.load(flags, path)

    return read


def test_a_flag_beats_a_variable_which_beats_the_file(load):
    config, env = "max_lanes = 1", {"INFERD_MAX_LANES": "2"}
    assert load(config).max_lanes == 1
    assert load(config, env).max_lanes == 2
    assert load(config, env, max_lanes="0").max_lanes == 0


def test_all_three_sources_reach_a_running_daemon(start_daemon, shared_cache, tmp_path):
    (tmp_path / "relu.onnx").write_bytes(small_models.relu())
    config = f"""
        memory_budget = "1GB"
        profiler = "run"
        [models.configured]
        source = "{tmp_path}/relu.onnx"
        [models.missing]
        source = "nowhere.onnx"
    """
    env = {"INFERD_MEMORY_BUDGET": "2GB", "INFERD_PROFILER": "session"}
    daemon = start_daemon(config=config, env=env, memory_budget="3GB", cache_dir=shared_cache)
    (engine,) = daemon.status().engines
    assert (engine.memory_budget, engine.profiler) == (3 * 10**9, "session")
    assert [(m.name, m.state) for m in daemon.connect().models()] == [("configured", "warm")]
    assert [line["model"] for line in daemon.logs("cannot preload a model")] == ["missing"]


def test_an_empty_variable_is_not_set(load):
    assert load("max_lanes = 1", {"INFERD_MAX_LANES": ""}).max_lanes == 1


def test_listen_takes_one_address_or_several_from_any_source(load):
    both = ("unix:/a", "127.0.0.1:1")
    assert load('listen = "unix:/a"').listen == both[:1]
    assert load('listen = ["unix:/a", "127.0.0.1:1"]').listen == both
    assert load(env={"INFERD_LISTEN": "unix:/a, 127.0.0.1:1"}).listen == both
    assert load('listen = "unix:/b"', listen=list(both)).listen == both


@pytest.mark.parametrize(
    ("written", "size"),
    [('"512MB"', 512 * 10**6), ('"2GiB"', 2 << 30), ('"1.5 gb"', 15 * 10**8), ("4_096", 4096)],
)
def test_sizes_read_as_people_write_them(load, written, size):
    assert load(f"cache_size = {written}").cache_size == size


@pytest.mark.parametrize(
    ("written", "seconds"),
    [('"90s"', 90), ('"5m"', 300), ('"1h30m"', 5400), ('"250ms"', 0.25), ("2", 2), ("0.5", 0.5)],
)
def test_durations_read_as_people_write_them(load, written, seconds):
    assert load(f"keep_alive = {written}").keep_alive == seconds


def test_a_path_is_relative_to_the_file_or_else_to_the_working_folder(load, tmp_path):
    chosen = load('state_dir = "state"\nprofile_dir = "~/profiles"', cache_dir="cache")
    assert chosen.state_dir == tmp_path / "state"
    assert chosen.profile_dir == Path.home() / "profiles"
    assert chosen.cache_dir == Path.cwd() / "cache"


def test_under_systemd_the_defaults_are_the_units_folders(load):
    env = {f"{kind}_DIRECTORY": f"/{kind.lower()}" for kind in ("STATE", "CACHE", "RUNTIME")}
    chosen = load(env=env | {"SYSTEMD_EXEC_PID": str(os.getpid())})
    assert (chosen.state_dir, chosen.cache_dir) == (Path("/state"), Path("/cache"))
    assert chosen.listen == ("unix:/runtime/inferd.sock",)
    assert load(env=env | {"SYSTEMD_EXEC_PID": "0"}).state_dir != Path("/state")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(load, encoding):
    assert load("# größe\r\nmax_lanes = 7\r\n".encode(encoding)).max_lanes == 7


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('memory_budgit = "1GB"', "no setting 'memory_budgit'; did you mean 'memory_budget'"),
        ('state-dir = "x"', "did you mean 'state_dir'"),
        ("memory_budget = 1GB", "is not valid TOML.*line 1"),
        ('memory_budget = "1,5GB"', "memory_budget: '1,5GB' is not a size; write it like 512MB"),
        ("memory_budget = -1", "is not a size"),
        ("memory_budget = true", "is not a size"),
        ('keep_alive = "soon"', "keep_alive: 'soon' is not a duration"),
        ("keep_versions = 0", "keep_versions: .*>= 1"),
        ('profiler = "fast"', "'fast'.*auto, run or session"),
        ("listen = []", "listen: .*unix:PATH"),
        ("state_dir = 3", "3 is not a path"),
        ('state_dir = "~nobody-at-all/state"', "state_dir: .*nobody-at-all"),
        ('[models.m]\nsorce = "m.onnx"', "sorce"),
        ('[models.m]\nsource = "m.onnx"\nthread = 2', "thread"),
    ],
)
def test_a_mistake_in_the_file_is_named_with_the_file(load, config, message):
    with pytest.raises(inferd.InvalidArgument, match=rf"inferd\.toml.*{message}"):
        load(config)


def test_a_mistake_in_a_flag_or_a_variable_is_named_with_its_source(load):
    with pytest.raises(inferd.InvalidArgument, match=r"^--max-lanes: "):
        load(max_lanes="many")
    with pytest.raises(inferd.InvalidArgument, match=r"^INFERD_KEEP_ALIVE: '5 parsecs'"):
        load(env={"INFERD_KEEP_ALIVE": "5 parsecs"})


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(inferd.InvalidArgument, match=r"cannot read .*absent\.toml: No such file"):
        loading.load({}, tmp_path / "absent.toml")
