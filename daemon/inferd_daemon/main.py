"""The `inferd` command."""

import argparse
import gc
import os
import shutil
import socket
import sys
from pathlib import Path

from google.protobuf.runtime_version import VersionError

from inferd import Error, FailedPrecondition, InvalidArgument, __version__
from inferd_daemon import logs, memory
from inferd_daemon.config import loading, settings

_EXAMPLES = """\
examples:
  inferd                                   serve on this user's socket
  inferd --listen 127.0.0.1:7070           serve on loopback TCP instead
  inferd --config inferd.toml --memory-budget 8GB

Each flag is also a variable (INFERD_STATE_DIR) and a key in the config file (state_dir).
A flag beats a variable, which beats the file."""

_OLD_PROTOBUF = (
    "another package has installed a protobuf that is too old for gRPC's; to get versions that "
    "fit, run `pip install grpcio-health-checking grpcio-reflection PACKAGE`, where PACKAGE is the "
    "one that needs the old protobuf, such as 'tritonclient[grpc]'"
)
_PLACEHOLDERS = {
    "listen": "ADDRESS",
    "device": "DEVICE",
    **dict.fromkeys(["metrics", "http"], "HOST:PORT"),
    "endpoint": "URL",
    **dict.fromkeys(["insecure", "admin"], "BOOL"),
    "profiler": "KIND",
    "level": "LEVEL",
    **dict.fromkeys(["admins", "hosts"], "NAME"),
    **dict.fromkeys(["dir", "repository"], "DIR"),
    **dict.fromkeys(["size", "budget", "memory"], "SIZE"),
    **dict.fromkeys(["alive", "time", "timeout", "retention", "step"], "TIME"),
    **dict.fromkeys(["file", "cert", "key", "ca"], "FILE"),
}
"""A flag's placeholder in the help, by the last word of its name. Any other flag takes a count."""


def main() -> None:
    gc.disable()  # Imports make little garbage. `memory.finish_starting` enables it again.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # For the children too: numpy only copies here.
    memory.use_one_heap()
    arguments, unknown = _parser().parse_known_args()
    if arguments.on_demand and os.fork():  # The program that starts it must have no child to reap.
        os._exit(0)
    lifeline = None if arguments.lifeline is None else socket.socket(fileno=arguments.lifeline)
    try:
        if unknown:
            hint = "see `inferd --help`" if unknown[0][:1] == "-" else "commands go to `infer-ctl`"
            raise InvalidArgument(f"unrecognized argument {unknown[0]}; {hint}")
        source = loading.Source(vars(arguments), arguments.config)
        if arguments.on_demand:
            from inferd_daemon import on_demand

            on_demand.lift_limits()
            source = on_demand.source(source.flags, source.config)
        chosen = loading.load(*source)
        if arguments.check_config:
            from inferd_daemon.config import checking

            checking.check(chosen, arguments.config, sources=True)
            for refusal in (refusals := [*checking.refusals(chosen)]):
                print(f"inferd: warning: {refusal}", file=sys.stderr)
            partly = f"the daemon can start, but without {len(refusals)} of the repository's models"
            verdict = partly if refusals else "no mistake found"
            print(f"{arguments.config or 'The settings'}: {verdict}")
            return
        import uvloop  # Only now, so that `--help` and a mistake in the settings answer quickly.

        from inferd_daemon.daemon import serve

        logs.configure(chosen.log_level, "daemon")
        if not (source.config or lifeline) and (usual := loading.users_file()).exists():
            logs.log.warning("config file not read; name it with --config", path=str(usual))
        os.umask(0o077)  # Models, inputs and traces are private. Sockets are opened up one by one.
        uvloop.run(serve(chosen, source, lifeline, is_on_demand=arguments.on_demand))
    except* (Error, OSError, VersionError) as failures:
        if isinstance(error := failures.exceptions[0], VersionError):
            error = FailedPrecondition(_OLD_PROTOBUF)
        if lifeline:
            lifeline.send(f"failed {error}".encode())
        else:
            print(f"{logs.journal_prefix('error')}inferd: {error}", file=sys.stderr)
        sys.exit(2 if type(error) is InvalidArgument else 1)
    finally:
        if lifeline and arguments.temporary:  # A parent that was killed cannot delete it.
            shutil.rmtree(arguments.temporary, ignore_errors=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="inferd",
        description="Keep ONNX models warm, run them for other processes, and trace them live.",
        epilog=_EXAMPLES,
        usage="inferd [--config FILE] [--SETTING VALUE]...",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"inferd {__version__}")
    parser.add_argument(
        "--config",
        type=Path,
        default=os.environ.get("INFERD_CONFIG") or None,
        metavar="FILE",
        help="a TOML file of settings",
    )
    parser.add_argument(
        "--check-config", action="store_true", help="look for mistakes in the settings, and exit"
    )
    for name, description in settings.DESCRIPTIONS.items():
        parser.add_argument(
            "--" + name.replace("_", "-"),
            action="append" if settings.is_repeatable(name) else "store",
            nargs="?" if settings.is_switch(name) else None,
            const="true" if settings.is_switch(name) else None,
            metavar=_PLACEHOLDERS.get(name.rpartition("_")[2], "N"),
            help=description + _default_text(name),
        )
    parser.add_argument("--lifeline", type=int, help=argparse.SUPPRESS)  # See inferd.embedded.
    parser.add_argument("--on-demand", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--temporary", help=argparse.SUPPRESS)
    return parser


def _default_text(name: str) -> str:
    """A setting's default for the help, written as a user would write it."""
    value, units = getattr(settings.Settings(), name), dict[str, int]()
    if isinstance(value, settings.Size):
        units = {"GiB": 2**30, "GB": 10**9, "MB": 10**6}
    elif isinstance(value, settings.Seconds):
        units = {"d": 86400, "m": 60, "s": 1}
    whole = (f"{value // size:.0f}{unit}" for unit, size in units.items() if not value % size)
    text = next(whole, ", ".join(value) if isinstance(value, tuple) else value)
    return f" (default: {text})".replace("%", "%%") if value else ""
