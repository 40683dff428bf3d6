"""This process's way to the daemon, which is started if there is none and none was named."""

import importlib.util
import os
import shutil
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from inferd import hook
from inferd.client.inference import InferenceCalls
from inferd.errors import Cancelled, Unavailable
from inferd.forks import late_import, no_fork
from inferd.transport import addresses, credentials, on_demand
from inferd.transport.addresses import Address, UnixAddress
from inferd.transport.channel import Channel
from inferd.transport.waiting import BlockingWaiter, Deadline, finish, time_left, within
from inferd.v1 import status_pb2

T = TypeVar("T")

_RETURN_SECONDS = 60.0
"""How long a daemon that has gone is waited for. It may drain for half of that."""
_PAUSE_SECONDS = 0.2
_TERMINATE_SECONDS = 0.01


class _Waiter(BlockingWaiter):
    """Gives up a call once its `RunOptions` are told to terminate, which cancels the run."""

    def __init__(self) -> None:
        super().__init__()
        self.current = threading.local()

    async def until_ready(
        self, sock: socket.socket, deadline: Deadline, *, to_write: bool = False
    ) -> bool:
        if (run_options := getattr(self.current, "run_options", None)) is None:
            return await super().until_ready(sock, deadline, to_write=to_write)
        while time_left(deadline) != 0:
            check_terminate(run_options)
            soon = within(_TERMINATE_SECONDS, deadline)
            if await super().until_ready(sock, soon, to_write=to_write):
                return True
        return False


def check_terminate(run_options: Any) -> None:
    if run_options.terminate:
        raise Cancelled("Exiting due to terminate flag being set to true.")


waiter = _Waiter()


class Daemon:
    """A connection, which finds its way back to its address by itself."""

    def __init__(self, address: Address) -> None:
        shown = credentials.find(address, None, None)
        self.channel = Channel(address, shown, waiter, _PAUSE_SECONDS)
        finish(self.channel.open())
        self.calls, self.named = InferenceCalls(self.channel), addresses.named()


_last: Daemon | None = None
_finding = threading.Lock()


def attempt(work: Callable[[Daemon], T]) -> T:
    """Do some work with the daemon. One that has gone is waited for, or started again."""
    global _last
    daemon = _last if _last and _last.named == addresses.named() else None
    give_up = time.monotonic() + (_RETURN_SECONDS if daemon else 0)
    while True:
        try:
            return work(daemon or _find())
        except Unavailable:
            if time.monotonic() > give_up:
                _last = None
                if not daemon or daemon.named:
                    raise
                daemon = None
            elif daemon and not daemon.named and daemon.channel.address == _own_address():
                daemon = None  # Nothing else may be there to start this one.
            else:
                time.sleep(_PAUSE_SECONDS)


def devices() -> list[str]:
    answer = attempt(lambda to: finish(to.channel.call(status_pb2.GetStatusRequest(), None)))
    return [engine.device for engine in answer.status.engines]


def _own_address() -> UnixAddress:
    return UnixAddress(addresses.user_socket())


def _find() -> Daemon:
    global _last
    with _finding:
        try:
            address = addresses.find(None)
            if addresses.named():
                _last = Daemon(address)
                return _last
            if isinstance(address, UnixAddress) and address.probe():
                _start(address := _own_address())
        except OSError as error:
            raise Unavailable(f"no daemon answers, and none can be started: {error}") from None
        if not (_last and _last.channel.address == address):
            _last = Daemon(address)
        return _last


def _start(address: UnixAddress) -> None:
    """Start a daemon for this user, unless another process does so first."""
    command, variables = _command()
    with on_demand.starting():
        if not address.probe():
            return
        if limit := _hard_limit():
            raise Unavailable(
                f"no daemon is running, and none was started, since it would inherit this "
                f"process's {limit}; start one with `inferd`"
            )
        with no_fork:  # A child's copy of the far end would hide the daemon's death.
            ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            with theirs, (log := on_demand.folder() / "inferd.log").open("w") as file:
                subprocess = late_import("subprocess")
                process = subprocess.Popen(
                    [*command, "--on-demand", f"--lifeline={theirs.fileno()}"],
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=file,
                    cwd="/",
                    env=variables,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
        with ours:
            process.wait()
            outcome, _, detail = ours.recv(1 << 16).decode().partition(" ")
    if outcome != "ready" and address.probe():
        raise Unavailable(f"no daemon answers, and one did not start: {detail or f'see {log}'}")


def _hard_limit() -> str:
    """One that a daemon could not lift, and would pass on to every program that uses it."""
    resource = late_import("resource")
    for name, what in on_demand.LIMITS.items():
        if resource.getrlimit(getattr(resource, name))[1] != resource.RLIM_INFINITY:
            return f"limit on {what}"
    return ""


def _command() -> tuple[list[str], dict[str, str]]:
    """The daemon of `infer-ctl exec`, or of this environment, or else the one on the path."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("NOTIFY_SOCKET", "WATCHDOG_", "JOURNAL_STREAM", hook.PREFIX))
    }
    if config := variables.get("INFERD_CONFIG"):
        variables["INFERD_CONFIG"] = str(Path(config).absolute())
    own = sys.executable if importlib.util.find_spec("inferd_daemon") else ""
    python = os.environ.get(hook.DAEMON_PYTHON) or own
    if not own:  # These are for the program's environment.
        variables = {n: v for n, v in variables.items() if n not in ("PYTHONPATH", "PYTHONHOME")}
    if python:
        return [python, "-P", "-m", "inferd_daemon"], variables
    if program := shutil.which("inferd"):
        return [program], variables
    raise Unavailable(
        "no daemon answers, and only inferd's client is installed, which cannot start one; "
        "install the whole of inferd, or name a daemon in INFERD_ADDRESS"
    )


def _forget_lock() -> None:
    global _finding
    _finding = threading.Lock()


os.register_at_fork(after_in_child=_forget_lock)
