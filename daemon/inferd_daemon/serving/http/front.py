"""What every HTTP request passes through: the checks against browsers, the guard, and its body.

A page in the user's browser can send requests to a loopback port. It cannot hide its `Origin` on a
POST, nor send JSON without asking first, and after DNS rebinding its `Host` is still its own.
"""

import asyncio
import zlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from inferd import errors
from inferd.errors import Error, InvalidArgument, NotFound, PermissionDenied, ResourceExhausted
from inferd.transport.addresses import TcpAddress
from inferd.units import format_size
from inferd.wire.sizes import CHUNK_SIZE
from inferd_daemon.ipc.channel import explain
from inferd_daemon.ipc.limits import MESSAGE_ALLOWANCE, InputBudget
from inferd_daemon.logs import log
from inferd_daemon.services import Services
from inferd_daemon.serving import guard
from inferd_daemon.serving.activity import Activity
from inferd_daemon.serving.guard import Guard, Origin

T = TypeVar("T")

COMMON_NAME = "inferd.common_name"
JSON, BINARY = "application/json", "application/octet-stream"
LARGE = 128 << 10
"""A larger body is read or written on a thread."""
MAX_JSON = 64 << 20
"""Even to skim JSON holds the GIL, for about a millisecond a megabyte."""
_MOST_ITEMS = 500_000
"""Each becomes an object, with the GIL held, and takes far more memory than its text."""

_SILENCE_SECONDS = 60
_STATUSES = {
    errors.Overloaded: 429,
    ResourceExhausted: 413,
    InvalidArgument: 400,
    errors.FailedPrecondition: 400,
    errors.Unauthenticated: 401,
    PermissionDenied: 403,
    NotFound: 404,
    errors.Unavailable: 503,
    errors.DeadlineExceeded: 504,
}


class Call(NamedTuple):
    path: Mapping[str, str]
    headers: Mapping[str, str]
    body: bytes | bytearray


class Answer(NamedTuple):
    parts: Sequence[bytes]
    status: int = 200
    headers: Mapping[str, str] = {"content-type": JSON}


class Endpoint(NamedTuple):
    method: str
    path: str
    rpc: str | None
    """The RPC whose rules of access it follows. None is for a probe, which anybody may make."""
    handle: Callable[[Call], Awaitable[Answer]]
    error_form: Callable[[Error], object]
    takes_binary: bool = False
    """Whether the body may be binary, or have no content type, as Triton's clients send it."""


def as_json(value: object, status: int = 200) -> Answer:
    return Answer([msgspec.json.encode(value)], status)


def check_items(json: bytes | bytearray | memoryview, separator: bytes = b",") -> None:
    """The count includes those in strings, since to tell them apart is to parse it."""
    if len(json) > _MOST_ITEMS and bytes(json).count(separator) > _MOST_ITEMS:
        raise ResourceExhausted(
            f"the JSON has over {_MOST_ITEMS:,} of {separator.decode()!r}; send less in a request, "
            "or strings as binary tensors"
        )


def decode(body: bytes | bytearray | memoryview, kind: type[T], separator: bytes = b",") -> T:
    """`separator` is a colon if the arrays of `kind` are raw or hold objects."""
    if len(body) > MAX_JSON:
        raise ResourceExhausted(
            f"a request has at most {format_size(MAX_JSON)} of JSON; send less, or binary tensors"
        )
    check_items(body, separator)
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise InvalidArgument(f"the request's JSON is wrong: {error}") from None


async def offloaded(size: int, work: Callable[[], T]) -> T:
    return work() if size < LARGE else await asyncio.to_thread(work)


class _Refusal(InvalidArgument):
    """An error that has an HTTP status of its own."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Front:
    def __init__(
        self,
        endpoints: Sequence[Endpoint],
        services: Services,
        guard: Guard,
        activity: Activity,
        address: TcpAddress,
    ) -> None:
        self._services, self._guard, self._activity = services, guard, activity
        self._is_loopback, self._endpoints = address.is_loopback, endpoints
        self._by_path = {
            p: [e for e in endpoints if e.path == p] for p in (e.path for e in endpoints)
        }
        self._bodies = InputBudget(services.settings.max_request_size)
        routes = [Route(path, _Handler(self, path)) for path in self._by_path]
        self._router = Router(routes, redirect_slashes=False, default=_Handler(self, ""))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._router(scope, receive, send)

    async def serve(self, path: str, scope: Scope, receive: Receive, send: Send) -> None:
        headers = {
            name.decode("latin-1"): text.decode("latin-1") for name, text in scope["headers"]
        }
        host, port = scope["client"] or ("", 0)
        id = guard.begin(Origin(f"http:{host}:{port}", headers, scope[COMMON_NAME]))
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        own = self._by_path.get(path, ())
        endpoint = next((each for each in own if each.method == method), None)
        with ExitStack() as stack:
            try:
                self._refuse_browsers(headers)
                if not endpoint:
                    raise _no_endpoint(scope["path"], own)
                answer = await self._answer(endpoint, Request(scope, receive), headers, stack)
            except ClientDisconnect:
                return
            except Exception as exception:
                like = endpoint or self._nearest(scope["path"])
                answer = self._refusal(explain(exception), like, scope["path"])
            await _send(answer, id, send)

    async def _answer(
        self, endpoint: Endpoint, request: Request, headers: Mapping[str, str], stack: ExitStack
    ) -> Answer:
        if endpoint.rpc is None:
            return await endpoint.handle(Call(request.path_params, headers, b""))
        self._activity.check_open()
        if not self._services.addresses:
            raise errors.Unavailable("the daemon is starting")
        if self._services.settings.tls_client_ca and not request.scope[COMMON_NAME]:
            raise errors.Unauthenticated("the daemon wants a client certificate with a common name")
        self._guard.admit(endpoint.rpc)
        stack.enter_context(self._activity.working())
        body = await self._read(endpoint, request, headers, stack)
        call = endpoint.handle(Call(request.path_params, headers, body))
        return await _unless_hung_up(call, request.receive)

    def _refuse_browsers(self, headers: Mapping[str, str]) -> None:
        if "origin" in headers:
            raise PermissionDenied("a web page may not call the daemon; call it from a server")
        if self._is_loopback and (host := headers.get("host")) is not None:
            name, is_loopback = _host(host)
            allowed = (each.lower() for each in self._services.settings.http_hosts)
            if not (is_loopback or name in allowed):
                raise PermissionDenied(
                    f"this listener is on loopback, and the request is for the host {host!r:.80}; "
                    "if a proxy sends that, add its name to the daemon's http_hosts"
                )

    async def _read(
        self, endpoint: Endpoint, request: Request, headers: Mapping[str, str], stack: ExitStack
    ) -> bytes | bytearray:
        kind = headers.get("content-type", "").partition(";")[0].strip().lower()
        allowed = (JSON, BINARY, "") if endpoint.takes_binary else (JSON,)
        if endpoint.method == "POST" and kind not in allowed:
            raise _Refusal(
                415, f"send the header 'Content-Type: {JSON}', not {kind or 'none'!r:.80}"
            )
        most = self._services.settings.max_request_size + MESSAGE_ALLOWANCE
        most = most if endpoint.takes_binary else min(most, MAX_JSON)
        _check_size(int(headers.get("content-length", 0)), most)
        body, counted = bytearray(), 0
        try:
            async with asyncio.timeout(_SILENCE_SECONDS) as silence:
                async for chunk in request.stream():
                    body += chunk
                    _check_size(len(body), most)
                    if len(body) - counted > LARGE:
                        silence.reschedule(asyncio.get_running_loop().time() + _SILENCE_SECONDS)
                        stack.enter_context(self._bodies.hold(len(body) - counted))
                        counted = len(body)
        except TimeoutError:
            raise _Refusal(408, "the request's body comes too slowly") from None
        if (encoding := headers.get("content-encoding", "identity").lower()) == "identity":
            return body
        if encoding not in ("gzip", "deflate"):
            raise _Refusal(415, f"a body is encoded as gzip or deflate, not as {encoding!r:.40}")
        return await self._inflate(body, most, stack)

    async def _inflate(self, packed: bytearray, most: int, stack: ExitStack) -> bytearray:
        inflater, body = zlib.decompressobj(32 + zlib.MAX_WBITS), bytearray()
        for start in range(0, len(packed), LARGE):
            rest = bytes(packed[start : start + LARGE])
            while rest and not inflater.eof:
                try:
                    body += (part := await asyncio.to_thread(inflater.decompress, rest, CHUNK_SIZE))
                except zlib.error as error:
                    raise InvalidArgument(f"the body cannot be decompressed: {error}") from None
                _check_size(len(body), most)
                stack.enter_context(self._bodies.hold(len(part)))
                rest = inflater.unconsumed_tail
        body += inflater.flush()
        if not inflater.eof:
            raise InvalidArgument("the compressed body is cut short")
        return body

    def _nearest(self, path: str) -> Endpoint:
        """An endpoint of the protocol that an unknown path seems to be of."""
        like = (each for each in self._endpoints if each.path.startswith(path[:4]))
        return next((each for each in self._endpoints if each.path == path), None) or next(
            like, self._endpoints[0]
        )

    def _refusal(self, error: Error, endpoint: Endpoint, path: str) -> Answer:
        known = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
        status = error.status if isinstance(error, _Refusal) else next(known, 500)
        reason = InvalidArgument.reason if isinstance(error, _Refusal) else error.reason
        self._services.journal.totals["rpc_error", reason] += 1
        log.info("call failed", path=path[:200], reason=reason, message=str(error))
        answer = as_json(endpoint.error_form(error), status)
        more = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(status, {})
        return answer._replace(headers={**answer.headers, **more})


class _Handler:
    def __init__(self, front: Front, path: str) -> None:
        self._front, self._path = front, path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._front.serve(self._path, scope, receive, send)


@lru_cache(maxsize=16)
def _host(header: str) -> tuple[str, bool]:
    """The name in a Host header, and whether it is loopback's."""
    name = ""
    with suppress(ValueError):
        name = (urlsplit(f"//{header}").hostname or "") if "@" not in header else ""
    return name, TcpAddress(name, 0).is_loopback


def _no_endpoint(path: str, others: Sequence[Endpoint]) -> Error:
    if others:
        return _Refusal(405, f"{path:.80} takes {others[0].method}")
    return NotFound(
        f"there is no path {path:.80}; the daemon serves /v2, /v1/embeddings, /v1/models, "
        "/v1/rerank and /v2/rerank"
    )


def _check_size(size: int, most: int) -> None:
    if size > most:
        why = "the limit for JSON" if most == MAX_JSON else "the daemon's max_request_size allows"
        raise ResourceExhausted(f"the body is larger than {format_size(most)}, which is {why}")


async def _unless_hung_up(call: Awaitable[Answer], receive: Receive) -> Answer:
    """Cancel the call if its client leaves, which stops its run."""
    task, has_left = asyncio.current_task(), False
    assert task

    async def watch() -> None:
        nonlocal has_left
        await receive()
        has_left = task.cancel()

    watcher = asyncio.create_task(watch())
    try:
        return await call
    except asyncio.CancelledError:
        if has_left and not task.uncancel():
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()


async def _send(answer: Answer, id: str, send: Send) -> None:
    size = sum(map(len, answer.parts))
    headers = {**answer.headers, "content-length": str(size), "x-content-type-options": "nosniff"}
    if id.isascii() and id.isprintable():
        headers["x-request-id"] = id.strip()
    encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": answer.status, "headers": encoded})
    *first, last = answer.parts if size > LARGE else [b"".join(answer.parts)]
    for part in first:
        await send({"type": "http.response.body", "body": part, "more_body": True})
        await asyncio.sleep(0)
    await send({"type": "http.response.body", "body": last})
