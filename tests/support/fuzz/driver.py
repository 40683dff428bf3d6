"""One target under atheris. It goes on after a failure, and keeps an input for each kind."""

import sys
import traceback
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["inferd", "inferd_daemon"]):
    from fuzz.targets import TARGETS

program, name, findings, *flags = sys.argv


def attempt(data):
    try:
        TARGETS[name].feed(data, scratch)
    except Exception as failure:
        frame = traceback.extract_tb(failure.__traceback__)[-1]
        kind = f"{type(failure).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
        if not (path := Path(findings, kind)).exists():
            path.write_bytes(data)
            traceback.print_exc()


(scratch := Path(findings).with_name("scratch")).mkdir(exist_ok=True)
atheris.Setup([program, *flags], attempt)
atheris.Fuzz()
