"""The states of jobs, and every change that may happen to them. Each function is one `Step`.

queued -> running -> succeeded | failed       queued | running -> cancelled
running -> queued, when the daemon stopped before the job ended
"""

import secrets
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from sqlite3 import Connection
from typing import Any, NamedTuple

from inferd import names
from inferd.errors import (
    Cancelled,
    Error,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
)
from inferd.types import JobFilter, JobInfo, JobState
from inferd.units import format_size
from inferd.wire.frames import PRIORITIES
from inferd_daemon.jobs.bodies import Body
from inferd_daemon.storage.database import Schema

_FORMAT_1 = """
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY AUTOINCREMENT, salt TEXT, state TEXT, model TEXT, version INT,
    priority INT, key TEXT, label TEXT, owner TEXT, created REAL, started REAL, ended REAL,
    error_reason TEXT DEFAULT '', error TEXT DEFAULT '', size INT, request TEXT,
    interruptions INT DEFAULT 0
);
CREATE UNIQUE INDEX jobs_by_key ON jobs (owner, key) WHERE key != '';
CREATE INDEX jobs_in_line ON jobs (priority, model, owner) WHERE state = 'queued';
CREATE INDEX jobs_by_end ON jobs (ended) WHERE ended IS NOT NULL;
CREATE TABLE bodies (number INTEGER PRIMARY KEY, file TEXT, checksum TEXT, head BLOB, payload BLOB);
CREATE TABLE tallies (
    state TEXT, priority INT, model TEXT, owner TEXT, count INT, size INT,
    PRIMARY KEY (state, priority, model, owner)
) WITHOUT ROWID;
CREATE TRIGGER added AFTER INSERT ON jobs BEGIN {add} END;
CREATE TRIGGER changed AFTER UPDATE ON jobs BEGIN {add} {subtract} END;
CREATE TRIGGER removed AFTER DELETE ON jobs BEGIN {subtract} END;
""".format(
    add="""INSERT INTO tallies VALUES (new.state, new.priority, new.model, new.owner, 1, new.size)
        ON CONFLICT DO UPDATE SET count = count + 1, size = size + new.size;""",
    subtract="""UPDATE tallies SET count = count - 1, size = size - old.size WHERE
        (state, priority, model, owner) = (old.state, old.priority, old.model, old.owner);
        DELETE FROM tallies WHERE count = 0;""",
)
SCHEMA = Schema("jobs.db", [_FORMAT_1])

ANONYMOUS_OWNER = "anonymous"
"""The one owner that all callers without credentials share."""
RECORD_SIZE = 512
"""The bytes that a job counts for, besides its inputs or outputs."""
_BY_KEY = "owner = ? AND key = ? AND key != ''"
_INFO = """number, salt, state, model, version, priority, key, label, owner,
    created, started, ended, error_reason, error, size"""


class QueueKey(NamedTuple):
    """Identifies a queue. A queue's jobs start in order, and queues are served round-robin."""

    priority: int
    model: str
    owner: str


class Tally(NamedTuple):
    state: JobState
    queue: QueueKey
    jobs: int
    size: int


class Submission(NamedTuple):
    queue: QueueKey
    version: int
    key: str
    group: str
    body: Body
    size: int


class Claim(NamedTuple):
    job: JobInfo
    body: Body
    interruptions: int
    """How often the daemon died while it ran."""


class Ending(NamedTuple):
    """Outputs from a version, or else an error."""

    body: Body | None = None
    size: int = 0
    version: int = 0
    error: Error | None = None


class Ended(NamedTuple):
    job: JobInfo
    just_now: bool
    unused_files: list[str]


def tallies(db: Connection) -> list[Tally]:
    return [
        Tally(row[0], QueueKey(*row[1:4]), *row[4:]) for row in db.execute("SELECT * FROM tallies")
    ]


def why_no_room(used: int, size: int, max_size: int) -> ResourceExhausted | None:
    if used + size + RECORD_SIZE <= max_size:
        return None
    return ResourceExhausted(
        f"the job takes {format_size(size + RECORD_SIZE)}, and the store of jobs holds "
        f"{format_size(used)} of its job_store_size of {format_size(max_size)}; "
        "wait, or remove jobs that have ended"
    )


def has_key(owner: str, key: str, db: Connection) -> bool:
    return bool(db.execute(f"SELECT 1 FROM jobs WHERE {_BY_KEY}", (owner, key)).fetchone())


def add(new: Submission, max_size: int, db: Connection) -> tuple[JobInfo, bool]:
    """Add a job, or find the one with the same key. Return it, and whether it is new."""
    queue, request = new.queue, f"{new.queue.model} {new.version} {new.body.checksum}"
    is_anonymous = queue.owner == ANONYMOUS_OWNER  # Then only the id keeps others from the job.
    query = f"SELECT request, {_INFO} FROM jobs WHERE {_BY_KEY}"
    if known := db.execute(query, (queue.owner, new.key)).fetchone():
        if is_anonymous and not names.is_secret_key(new.key):
            raise PermissionDenied(
                f"the key {new.key!r} is in use, and a caller with no credentials cannot find a "
                "job by its key; keep the job's id, or give the daemon and the caller a token"
            )
        if known[0] != request:
            raise InvalidArgument(
                f"the key {new.key!r} belongs to job {_info(known[1:]).id}, "
                "which has another model, version, inputs or outputs"
            )
        return _info(known[1:]), False
    if refusal := why_no_room(sum(tally.size for tally in tallies(db)), new.size, max_size):
        raise refusal
    values = (*queue, new.version, new.key, new.group, request, new.size + RECORD_SIZE)
    row = db.execute(
        f"""INSERT INTO jobs (state, salt, created, priority, model, owner, version, key, label,
        request, size) VALUES ('queued', ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) RETURNING {_INFO}""",
        (secrets.token_hex(16 if is_anonymous else 3), time.time(), *values),
    ).fetchone()
    _put_body(db, row[0], new.body)
    return _info(row), True


def get(id: str, owner: str | None, db: Connection) -> JobInfo:
    """Find a job by id: among one owner's jobs, or with None among all."""
    if not (found := find(JobFilter(id), owner, 0, 1, db)):
        raise NotFound(f"there is no job {id!r:.60}; it may have been removed, or have expired")
    return found[0]


def get_with_outputs(id: str, owner: str | None, db: Connection) -> tuple[JobInfo, Body | None]:
    job = get(id, owner, db)
    return job, _body(db, number_of(id)) if job.state == "succeeded" else None


def find(
    wanted: JobFilter, owner: str | None, before: int, limit: int, db: Connection
) -> list[JobInfo]:
    where, values = _matching(wanted, owner)
    query = f"SELECT {_INFO} FROM jobs WHERE {where} AND number < ? ORDER BY number DESC LIMIT ?"
    return [_info(row) for row in db.execute(query, (*values, before or 2**63 - 1, limit))]


def claim(queue: QueueKey, most: int, most_bytes: int, db: Connection) -> list[Claim]:
    """Start the first jobs of a queue, and at least one even if it exceeds `most_bytes`."""
    query = """SELECT number, size, interruptions FROM jobs WHERE state = 'queued'
        AND priority = ? AND model = ? AND owner = ? ORDER BY number LIMIT ?"""
    change = f"UPDATE jobs SET state = 'running', started = ? WHERE number = ? RETURNING {_INFO}"
    claims = []
    for number, size, interruptions in db.execute(query, (*queue, most)).fetchall():
        job = _info(db.execute(change, (time.time(), number)).fetchone())
        claims.append(Claim(job, _body(db, number), interruptions))
        if (most_bytes := most_bytes - size) <= 0:
            break
    return claims


def end(id: str, owner: str | None, ending: Ending, db: Connection) -> Ended:
    """Give a job its outcome, unless it has one."""
    if (job := get(id, owner, db)).done:
        return Ended(job, False, [ending.body.file] if ending.body else [])
    number, error = number_of(id), ending.error
    state = "cancelled" if isinstance(error, Cancelled) else "failed" if error else "succeeded"
    files = _drop_bodies(db, [number])
    if ending.body:
        _put_body(db, number, ending.body)
    values = ending.version or job.version, error.reason if error else "", str(error or "")
    row = db.execute(
        f"""UPDATE jobs SET state = ?, ended = ?, size = ?, version = ?, error_reason = ?, error = ?
        WHERE number = ? RETURNING {_INFO}""",
        (state, time.time(), ending.size + RECORD_SIZE, *values, number),
    ).fetchone()
    return Ended(_info(row), True, files)


def requeue(interrupted: bool, db: Connection) -> None:
    """Queue again the jobs that are marked as running. Call this only while none really runs."""
    change = "state = 'queued', started = NULL, interruptions = interruptions + ?"
    db.execute(f"UPDATE jobs SET {change} WHERE state = 'running'", [interrupted])


def remove(
    wanted: JobFilter, owner: str | None, ended_before: float, limit: int, db: Connection
) -> tuple[int, list[str]]:
    """Remove ended jobs. Return their count, and the files that they leave behind."""
    where, values = _matching(wanted, owner)
    query = f"SELECT number FROM jobs WHERE {where} AND ended <= ? LIMIT ?"
    numbers = [number for (number,) in db.execute(query, (*values, ended_before, limit))]
    db.executemany("DELETE FROM jobs WHERE number = ?", zip(numbers))
    return len(numbers), _drop_bodies(db, numbers)


def files(db: Connection) -> set[str]:
    return {file for (file,) in db.execute("SELECT file FROM bodies WHERE file != ''")}


def number_of(id: str) -> int:
    """The number in a job's id, or zero if the id is malformed."""
    number = id.partition("-")[0]
    return int(number) if number.isascii() and number.isdecimal() and len(number) < 19 else 0


def _matching(wanted: JobFilter, owner: str | None) -> tuple[str, list[object]]:
    equal: dict[str, object] = {"model": wanted.model, "state": wanted.state}
    equal |= {"label": wanted.group, "owner": owner}
    if wanted.id is not None:
        equal |= {"number": number_of(wanted.id), "number || '-' || salt": wanted.id}
    given = {column: value for column, value in equal.items() if value is not None}
    return " AND ".join(["true", *(f"{column} = ?" for column in given)]), list(given.values())


def _body(db: Connection, number: int) -> Body:
    query = "SELECT head, payload, file, checksum FROM bodies WHERE number = ?"
    return Body(*db.execute(query, [number]).fetchone())


def _put_body(db: Connection, number: int, body: Body) -> None:
    columns = "number, head, payload, file, checksum"
    db.execute(f"INSERT INTO bodies ({columns}) VALUES (?, ?, ?, ?, ?)", (number, *body))


def _drop_bodies(db: Connection, numbers: Iterable[int]) -> list[str]:
    change = "DELETE FROM bodies WHERE number = ? RETURNING file"
    return [file for number in numbers for (file,) in db.execute(change, [number]).fetchall()]


def _info(row: Any) -> JobInfo:
    number, salt, state, model, version, priority, key, label, owner, *rest = row
    created, started, ended, error_reason, error, size = rest
    return JobInfo(
        id=f"{number}-{salt}",
        state=state,
        model=model,
        version=version,
        priority=PRIORITIES[priority],
        key=key,
        group=label,
        owner=owner,
        create_time=datetime.fromtimestamp(created, UTC),
        start_time=started and datetime.fromtimestamp(started, UTC),
        end_time=ended and datetime.fromtimestamp(ended, UTC),
        error_reason=error_reason,
        error=error,
        size=size,
    )
