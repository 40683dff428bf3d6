"""The ledger of jobs against a model of it, under any order of changes."""

import sqlite3
from collections import Counter
from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import inferd
from inferd.types import JobFilter
from inferd_daemon.jobs import ledger
from inferd_daemon.jobs.bodies import Body
from inferd_daemon.jobs.ledger import RECORD_SIZE, Ending, QueueKey, Submission

ROOM = 8 * RECORD_SIZE
OWNERS = st.sampled_from(["", "token:a"])
LINES = st.sampled_from([QueueKey(2, "m", ""), QueueKey(2, "m", "token:a"), QueueKey(0, "n", "")])
SIZES = st.sampled_from([0, 100, 2 * RECORD_SIZE])
ERRORS = {"failed": inferd.RunFailed("no"), "cancelled": inferd.Cancelled("no")}


@dataclass
class Job:
    id: str
    line: QueueKey
    key: str
    inputs: str
    body: Body | None
    size: int
    state: str = "queued"
    interruptions: int = 0

    @property
    def done(self):
        return self.state not in ("queued", "running")


class Ledger(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.db = sqlite3.connect(":memory:", isolation_level=None)
        self.db.executescript("".join(ledger.SCHEMA.migrations))
        self.jobs, self.removed, self.bodies = [], [], 0

    def teardown(self):
        self.db.close()

    def body(self, checksum):
        self.bodies += 1
        return Body(b"head", b"", f"file{self.bodies}", checksum)

    def refused(self, kind, step, *arguments):
        """A refusal shares its transaction with other steps, so it must write nothing."""
        before = self.db.total_changes
        with pytest.raises(kind):
            step(*arguments, self.db)
        assert self.db.total_changes == before

    @rule(line=LINES, key=st.sampled_from(["", "", "k"]), inputs=st.sampled_from("xy"), size=SIZES)
    def submit(self, line, key, inputs, size):
        new = Submission(line, 0, key, "", self.body(inputs), size)
        known = [job for job in self.jobs if key and (job.line.owner, job.key) == (line.owner, key)]
        if known and (known[0].line.model, known[0].inputs) != (line.model, inputs):
            self.refused(inferd.InvalidArgument, ledger.add, new, ROOM)
        elif known:
            info, is_new = ledger.add(new, ROOM, self.db)
            assert (info.id, info.state, is_new) == (known[0].id, known[0].state, False)
        elif sum(job.size for job in self.jobs) + size + RECORD_SIZE > ROOM:
            self.refused(inferd.ResourceExhausted, ledger.add, new, ROOM)
        else:
            info, is_new = ledger.add(new, ROOM, self.db)
            numbers = [ledger.number_of(job.id) for job in self.jobs + self.removed]
            assert is_new
            assert ledger.number_of(info.id) > max(numbers, default=0)
            self.jobs.append(Job(info.id, line, key, inputs, new.body, size + RECORD_SIZE))

    @rule(line=LINES, most=st.integers(1, 3), room=st.sampled_from([1, 2 * RECORD_SIZE, ROOM]))
    def claim(self, line, most, room):
        claims, expected = ledger.claim(line, most, room, self.db), []
        for job in self.jobs:
            if (job.state, job.line) == ("queued", line) and len(expected) < most and room > 0:
                job.state, room = "running", room - job.size
                expected.append((job.id, job.body, job.interruptions))
        assert [(each.job.id, each.body, each.interruptions) for each in claims] == expected

    @precondition(lambda self: self.jobs)
    @rule(
        choice=st.integers(0, 7),
        state=st.sampled_from(["succeeded", *ERRORS]),
        owner=st.none() | OWNERS,
        size=SIZES,
    )
    def end(self, choice, state, owner, size):
        job = self.jobs[choice % len(self.jobs)]
        ending = Ending(error=ERRORS[state]) if state in ERRORS else Ending(self.body("y"), size, 1)
        if owner not in (None, job.line.owner):
            return self.refused(inferd.NotFound, ledger.end, job.id, owner, ending)
        ended = ledger.end(job.id, owner, ending, self.db)
        unused = ending.body if job.done else job.body
        assert ended.just_now != job.done
        assert ended.unused_files == ([unused.file] if unused else [])
        if not job.done:
            job.state, job.body, job.size = state, ending.body, ending.size + RECORD_SIZE
        assert ended.job.state == job.state
        return None

    @rule(died=st.booleans())
    def restart(self, died):
        ledger.requeue(died, self.db)
        for job in self.jobs:
            if job.state == "running":
                job.state, job.interruptions = "queued", job.interruptions + died

    @rule(model=st.sampled_from([None, "m"]), owner=st.none() | OWNERS, old=st.booleans())
    def remove(self, model, owner, old):
        gone = [
            job
            for job in self.jobs
            if old and job.done and model in (None, job.line.model)
            if owner in (None, job.line.owner)
        ]
        count, files = ledger.remove(JobFilter(model=model), owner, 1e12 * old, 100, self.db)
        assert (count, set(files)) == (len(gone), {job.body.file for job in gone if job.body})
        self.jobs = [job for job in self.jobs if job not in gone]
        self.removed += gone
        for job in gone:
            self.refused(inferd.NotFound, ledger.get, job.id, None)

    @invariant()
    def the_jobs_are_as_modelled(self):
        found = ledger.find(JobFilter(), None, 0, 100, self.db)[::-1]
        assert [(job.id, job.state, job.size, bool(job.end_time)) for job in found] == [
            (job.id, job.state, job.size, job.done) for job in self.jobs
        ]
        for job in self.jobs:
            outputs = ledger.get_with_outputs(job.id, job.line.owner, self.db)[1]
            assert outputs == (job.body if job.state == "succeeded" else None)
        assert ledger.files(self.db) == {job.body.file for job in self.jobs if job.body}

    @invariant()
    def the_tallies_add_up(self):
        counts, sizes = Counter(), Counter()
        for job in self.jobs:
            counts[job.state, job.line] += 1
            sizes[job.state, job.line] += job.size
        expected = {(*key, counts[key], sizes[key]) for key in counts}
        assert set(ledger.tallies(self.db)) == expected


TestLedger = Ledger.TestCase
TestLedger.settings = settings(max_examples=30, stateful_step_count=40)
