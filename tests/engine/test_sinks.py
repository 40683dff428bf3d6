"""Sinks of a user's own, named in the config file."""

import json

import numpy as np

import small_models

SINKS = """
import json
from inferd_daemon.sinks import Interest, RequestEvent, Sink

class Lines(Sink):
    def __init__(self, path):
        self.path, self.seen = path, []

    def sample(self, model):
        return Interest(operators=True)

    def record(self, record):
        if isinstance(record, RequestEvent):
            self.seen.append([record.model, record.inputs, b"Relu" in record.profile.data])

    def close(self):
        with open(self.path, "w") as file:
            json.dump(self.seen, file)

class FailsToRecord(Sink):
    def record(self, record):
        raise ValueError("no")

class FailsToSample(Sink):
    def sample(self, model):
        return True
"""


def test_a_sink_gets_its_models_requests_and_faulty_ones_are_switched_off(
    start_daemon, shared_cache, tmp_path
):
    (tmp_path / "mine.py").write_text(SINKS)
    daemon = start_daemon(
        env={"PYTHONPATH": tmp_path},
        cache_dir=shared_cache,
        config=f"""
        [sinks.lines]
        class = "mine:Lines"
        models = ["watched"]
        options = {{ path = "{tmp_path}/seen.json" }}

        [sinks]
        recording = {{ class = "mine:FailsToRecord" }}
        sampling = {{ class = "mine:FailsToSample" }}
        absent = {{ class = "mine:Absent" }}
        """,
    )
    client = daemon.connect()
    for name in ("watched", "other"):
        client.load(small_models.relu(), name)

    for name, rows in (("watched", 1), ("other", 2), ("watched", 3)):
        assert client.infer(name, {"x": np.ones((rows, 4), np.float32)})["y"].shape == (rows, 4)
    daemon.stop()

    assert json.loads((tmp_path / "seen.json").read_text()) == [
        ["watched", "x=float32[1,4]", True],
        ["watched", "x=float32[3,4]", True],
    ]
    switched_off = daemon.logs("a trace sink raised, and is switched off")
    assert [entry["sink"] for entry in switched_off] == ["recording", "sampling"]
    assert [entry["sink"] for entry in daemon.logs("cannot make a trace sink")] == ["absent"]
