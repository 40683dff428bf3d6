"""Each check of the soak can fail. The daemon is given a fault, and the soak must name it."""

import textwrap

import pytest

from soak.gauges import Reading
from soak.run import Soak

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

SITE = """
import itertools, os, sys, time

def after(count, owner, name, fault):
    real, calls = getattr(owner, name), itertools.count()
    setattr(owner, name, lambda *args: fault(real, *args) if next(calls) > count else real(*args))

if "inferd_daemon.engine" in sys.orig_argv:
    from inferd_daemon.runtime.runner import Runner
    from inferd_daemon.runtime.signature import Signature
    {engine}
elif sys.orig_argv[1].endswith("/inferd"):
    from inferd_daemon.jobs import ledger
    {daemon}
"""
FAULTS = {
    "wrong answer": (
        "after(300, Signature, 'feed', lambda real, *args: {'x': real(*args)['x'] // 2})",
        "pass",
    ),
    "hang": ("after(300, Signature, 'feed', lambda *_: time.sleep(1000))", "pass"),
    "lost job": (
        "pass",
        """
        def forget(real, new, room, db):
            added = real(new, room, db)
            db.execute("DELETE FROM jobs WHERE key = '11'")
            return added
        after(0, ledger, 'add', forget)
        """,
    ),
    "second job": (
        "pass",
        """
        def repeat(real, new, room, db):
            if new.key == "11":
                real(new._replace(key=""), room, db)
            return real(new, room, db)
        after(0, ledger, 'add', repeat)
        """,
    ),
    "second outcome": (
        "pass",
        """
        def relabel(real, new, room, db):
            if new.key == "50":
                db.execute("UPDATE jobs SET state = 'cancelled' WHERE key = '0'")
            return real(new, room, db)
        after(0, ledger, 'add', relabel)
        """,
    ),
    "crash": ("after(500, Runner, 'run', lambda *_: os._exit(1))", "pass"),
    "failed call": ("after(300, Signature, 'feed', lambda *_: 1 / 0)", "pass"),
    "leaked session": (
        """
        from inferd_daemon.engine.sessions.state import Sessions
        Sessions.forget = lambda *_: None
        """,
        "pass",
    ),
    "leaked model": (
        "pass",
        """
        from inferd_daemon.models.leases import ModelLeases
        ModelLeases._is_abandoned = lambda *_: False
        """,
    ),
    "logged exception": (
        "pass",
        """
        from inferd_daemon.logs import log
        def complain(real, *args):
            log.error("a bug", exc_info=ValueError())
            return real(*args)
        after(0, ledger, 'add', complain)
        """,
    ),
    "memory grows": (
        """
        kept = []
        after(0, Signature, 'feed', lambda real, *args: kept.append(b"x" * 30_000) or real(*args))
        """,
        "pass",
    ),
    "descriptors grow": (
        """
        def leak(real, *args, calls=itertools.count()):
            if next(calls) % 4 == 0:
                os.dup(2)
            return real(*args)
        after(0, Signature, 'feed', leak)
        """,
        "pass",
    ),
}


@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_becomes_a_violation(kind, tmp_path):
    engine, daemon = (textwrap.dedent(code).replace("\n", "\n    ") for code in FAULTS[kind])
    (tmp_path / "sitecustomize.py").write_text(SITE.format(engine=engine, daemon=daemon))
    patience = 10 if kind == "hang" else 60
    violations = Soak(3, 10_000, Reading(40e6, 300), patience, env={"PYTHONPATH": tmp_path}).run()
    assert kind in [each.partition(":")[0] for each in violations], violations
