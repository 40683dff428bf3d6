"""Sessions in traces and reports."""

import json
import re
from collections import Counter

import numpy as np
import pytest

import decoders
from command_line import InProcess
from decoders import CARRY
from inferd.analysis.trace.columns import Call
from inferd.analysis.trace.reporting import summarise


@pytest.fixture(scope="module")
def pair(daemon):
    return decoders.load(daemon.connect(), "traced")


def requests(trace):
    return [event.args for event in trace.events if event.cat == "request"]


def test_sampling_takes_whole_sessions_whatever_else_is_called(either_client, pair):
    ids = []
    with either_client.trace(model=pair, sample=2) as capture:
        for _ in range(6):
            either_client.infer(pair[0], {"audio": decoders.AUDIO})
            with either_client.session(CARRY) as session:
                list(decoders.decode(session, pair, 4))
            ids.append(session.id)
    trace = either_client.pull_trace(capture.id)
    assert Counter(each.session_id for each in requests(trace)) == {"": 3} | dict.fromkeys(
        ids[::2], 5
    )
    steps = [each for each in requests(trace) if each.session_id == ids[0]]
    assert [each.step for each in steps] == [1, 2, 3, 4, 5]
    assert "past.0.key=float32[3,16]" in steps[-1].inputs
    tracks = [event.args.name for event in trace.events if event.name == "thread_name"]
    assert sum(name.startswith("session ") for name in tracks) == 3
    report = trace.report()
    assert (report.sessions.count, report.sessions.partial, report.profiled_runs) == (3, 0, 18)
    assert "One request and one session in 2 was recorded." in report.notes


def test_the_report_has_the_time_by_model_and_by_step(client, pair, tmp_path, capsys):
    with client.session(CARRY) as early:
        steps = decoders.decode(early, pair, 2)
        next(steps)
        with client.trace(model=pair) as capture, client.session(CARRY) as session:
            list(steps), list(decoders.decode(session, pair, 6))
    trace = client.pull_trace(capture.id, path := tmp_path / "trace.json")
    ctl = InProcess(capsys)
    text = ctl("trace", "report", path).out
    assert re.search(r"Time in 2 sessions \(a median of .*, 1 traced only in part\)", text)
    rows = re.findall(r"^traced-(\w+) v1 +(\d) .*%", text.partition("Time in")[2], re.M)
    assert sorted(rows) == [("decoder", "7"), ("encoder", "1")]
    by_step = ctl("trace", "report", path, "--by", "step").out
    assert re.search(
        r"1  traced-encoder v1 +1 .*\n +2  traced-decoder v1 +1 .*\n +3 .* v1 +2 ", by_step
    )
    rows = json.loads(ctl("trace", "report", path, "--json").out)["sessions"]["steps"]
    assert [row["step"] for row in rows] == list(range(1, 8))
    assert "Shares are of the sessions" in trace.to_html()


def test_shares_leave_out_the_writing_of_profiles_and_the_steps_that_are_missing():
    def call(step, model, start, latency, writing=0):
        times = {"start_us": start, "latency_us": latency, "writing_us": writing}
        return Call("", model, 1, session_id="s", step=step, **times)

    calls = [call(1, "encoder", 0, 15, 5), call(2, "decoder", 25, 30), call(4, "decoder", 900, 50)]
    found = summarise([*calls, Call("", "other", 1, latency_us=99)])
    decoder, encoder = found.models
    assert (found.duration.total_us, found.between_us, found.partial) == (100, 10, 1)
    assert np.allclose([decoder.share, encoder.share], [0.8, 0.1])
    assert (decoder.calls, decoder.first_us, decoder.last_us) == (2, 30, 50)
