"""Where daemons listen, and where clients look for them."""

import ipaddress
import os
import re
import socket
from pathlib import Path
from typing import NamedTuple

from inferd.errors import InvalidArgument

SYSTEM_SOCKET = Path("/run/inferd/inferd.sock")
MAX_SOCKET_PATH = 107
_HOST_AND_PORT = re.compile(r"([\w.-]+|\[[\w:.%]+\]):([0-9]{1,5})")


class UnixAddress(NamedTuple):
    path: Path

    def __str__(self) -> str:
        return f"unix:{self.path}"

    def probe(self) -> OSError | None:
        """Why nobody can be reached here, or None if something is listening."""
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(1)
            try:
                probe.connect(str(self.path))
            except OSError as error:
                return error
        return None


class TcpAddress(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


Address = UnixAddress | TcpAddress


def parse(text: str) -> Address:
    """Read `unix:PATH` or `HOST:PORT`."""
    plain = text.strip() if isinstance(text, str) and "\0" not in text else ""
    if plain.startswith(("unix:", "/")):
        name = plain.removeprefix("unix://").removeprefix("unix:")
        try:
            path = Path(name).expanduser().absolute()
            str(path).encode()
        except RuntimeError:
            raise InvalidArgument(f"{text!r} is in the home folder of no known user") from None
        except UnicodeError:
            raise InvalidArgument(f"{text!r} is not in UTF-8, as gRPC needs it to be") from None
        if re.search("%[0-9A-Fa-f]{2}", str(path)):
            raise InvalidArgument(f"{text!r} has a %, which gRPC would take for an escape")
        if len(bytes(path)) > MAX_SOCKET_PATH:
            raise InvalidArgument(
                f"the socket path {path} is longer than the {MAX_SOCKET_PATH} bytes Linux allows"
            )
        if name:
            return UnixAddress(path)
    elif (match := _HOST_AND_PORT.fullmatch(plain)) and int(match[2]) < 65536:
        return TcpAddress(match[1].strip("[]"), int(match[2]))
    raise InvalidArgument(f"{text!r} is not an address; write unix:PATH or HOST:PORT")


def split(text: str) -> list[str]:
    """The addresses of a fleet, which has commas between them. A path may have a comma too."""
    pieces = [piece for piece in text.split(",") if piece.strip()]
    try:
        return list(dict.fromkeys(str(parse(piece)) for piece in pieces or [text]))
    except InvalidArgument:
        if text.lstrip().startswith(("unix:", "/")) and not re.search(",.*:", text):
            return [str(parse(text))]
        raise


def named(address: str | None = None) -> str:
    """The address that the user gave, or else put in the environment. It may be empty."""
    return address or os.environ.get("INFERD_ADDRESS", "")


def fleet(address: str | None) -> list[str]:
    """Those that the argument or else `INFERD_ADDRESS` names, if there are several."""
    found = split(chosen) if (chosen := named(address)) else []
    return found if len(found) > 1 else []


def boot_id() -> str:
    """Equal for the processes that could share memory. Empty if it is hidden."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def user_socket() -> Path:
    """The socket of a daemon that this user started with no flags."""
    if runtime := os.environ.get("XDG_RUNTIME_DIR"):
        return Path(runtime, "inferd", "inferd.sock")
    return Path(f"/tmp/inferd-{os.getuid()}", "inferd.sock")


def is_own(folder: Path) -> bool:
    """Whether this user owns a folder. In /tmp, anybody could have made it first."""
    try:
        return folder.lstat().st_uid == os.getuid()
    except OSError:
        return False


def find(address: str | None) -> Address:
    """The given address, else `INFERD_ADDRESS`, else the user's socket, else the system's."""
    if chosen := named(address):
        first, *others = split(chosen) if isinstance(chosen, str) else [chosen]
        if others:
            raise InvalidArgument(
                f"give one address, not {1 + len(others)}; only infer-ctl's status, explain, "
                "model load and trace start, stop, pull and report take a fleet"
            )
        return parse(first)
    user = UnixAddress(user_socket())
    if is_own(user.path.parent) and (user.probe() is None or not SYSTEM_SOCKET.exists()):
        return user
    return UnixAddress(SYSTEM_SOCKET)
