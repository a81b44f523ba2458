"""Opens the router's ports."""

import asyncio
import errno
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from typing import NamedTuple, cast

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from yarl import URL

from warmroute.settings import Settings, SettingsError, is_loopback

_BACKLOG = 4096
_ADMIN_GRACE_SECONDS = 1.0
# For streams that are cut short to send their error event.
_LAST_WORDS_SECONDS = 0.5
_ADMIN_CONNECTIONS = 1000
_NO_SUCH_FAMILY = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
# aiohttp's default of 8 KB is less than some tokens and trace headers need.
_MAX_HEADER_BYTES = 65_536
# Longer than balancers keep idle connections, so that they are the ones to close them.
_IDLE_SECONDS = 620
_TOO_MANY = (
    b"HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\nRetry-After: 1\r\n"
    b'Connection: close\r\n\r\n{"type":"error","error":{"type":"overloaded_error",'
    b'"message":"too many open connections (max_connections)"}}'
)

# aiohttp logs a request that it cannot parse with the offending bytes, which may be a key.
_UNREADABLE = (HttpProcessingError, web.RequestPayloadError)
log = logging.getLogger(__name__)
log.addFilter(lambda r: not (r.exc_info and isinstance(r.exc_info[1], _UNREADABLE)))


class Port(NamedTuple):
    host: str
    port: int
    # What its flags begin with.
    prefix: str
    tls: ssl.SSLContext | None
    grace_seconds: float
    max_connections: int


def main_port(settings: Settings, tls: ssl.SSLContext | None) -> Port:
    grace, most = settings.shutdown_timeout + _LAST_WORDS_SECONDS, settings.max_connections
    return Port(settings.host, settings.port, "", tls, grace, most)


def admin_port(settings: Settings, tls: ssl.SSLContext | None) -> Port:
    # A certificate is seldom valid for loopback, where nobody could listen in anyway.
    tls = None if is_loopback(settings.admin_host) else tls
    host, port = settings.admin_host, settings.admin_port
    return Port(host, port, "admin-", tls, _ADMIN_GRACE_SECONDS, _ADMIN_CONNECTIONS)


class _Refusal(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        cast(asyncio.Transport, transport).write(_TOO_MANY)
        # Closing with the request unread would reset the connection, and lose the answer.
        asyncio.get_running_loop().call_later(0.1, transport.close)


class _Server:
    """Counts connections on their way to aiohttp, which sets no limit on them."""

    def __init__(self, server: web.Server, most: int) -> None:
        self._server = server
        self._most = most

    def __call__(self) -> asyncio.BaseProtocol:
        # `connections` would copy them all on every accept.
        return self._server() if len(self._server._connections) < self._most else _Refusal()


def close_connections(app: web.Application, when: Callable[[], bool]) -> None:
    """A client that is told to reconnect fails no request, unlike one that is cut off."""

    async def tell(_: web.Request, response: web.StreamResponse) -> None:
        if when():
            response.force_close()
            response.headers["Connection"] = "close"

    app.on_response_prepare.append(tell)


@contextmanager
def bound(port: Port, shared: bool = False) -> Iterator[list[socket.socket]]:
    """A socket for each address of its host. `shared` lets other processes bind them too."""
    with ExitStack() as stack:
        sockets: list[socket.socket] = []
        with _explained(port):
            found = socket.getaddrinfo(port.host, port.port, type=socket.SOCK_STREAM)
            families = {address: family for family, *_, address in found}
            for tried, (address, family) in enumerate(families.items(), 1):
                number = sockets[0].getsockname()[1] if sockets else port.port
                try:
                    opened = stack.enter_context(socket.socket(family))
                    opened.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
                    opened.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
                    if family == socket.AF_INET6:
                        # So that `::` stands for every address of both families.
                        opened.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
                    opened.bind((address[0], number, *address[2:]))
                    sockets.append(opened)
                except OSError as error:
                    # `localhost` has an IPv6 address even on a machine without IPv6.
                    others = sockets or tried < len(families)
                    if not (others and error.errno in _NO_SUCH_FAMILY):
                        raise
        yield sockets


@contextmanager
def _explained(port: Port) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "not a host name"
        raise SettingsError(
            f"cannot listen on {port.host}:{port.port} ({reason}); "
            f"change --{port.prefix}host or --{port.prefix}port"
        ) from None


def url_of(port: Port, sockets: Sequence[socket.socket]) -> str:
    number = sockets[0].getsockname()[1]
    return str(URL.build(scheme="https" if port.tls else "http", host=port.host, port=number))


@asynccontextmanager
async def listen(app: web.Application, port: Port) -> AsyncIterator[str]:
    """Yields its URL."""
    with bound(port) as sockets:
        async with serve(app, port, sockets):
            yield url_of(port, sockets)


@asynccontextmanager
async def serve(
    app: web.Application, port: Port, sockets: Sequence[socket.socket]
) -> AsyncIterator[None]:
    """On leaving, the sockets are closed and requests get `grace_seconds` to finish."""
    runner = web.AppRunner(
        app,
        # Cancelling a handler when its client leaves is what aborts the worker's request.
        handler_cancellation=True,
        access_log=None,
        logger=log,
        max_field_size=_MAX_HEADER_BYTES,
        keepalive_timeout=_IDLE_SECONDS,
        # aiohttp waits this long twice: before and after it cuts off request bodies.
        shutdown_timeout=port.grace_seconds / 2,
    )
    await runner.setup()
    async with AsyncExitStack() as stack:
        stack.push_async_callback(runner.cleanup)
        assert runner.server
        factory = _Server(runner.server, port.max_connections)
        for each in sockets:
            with _explained(port):
                listener = await asyncio.get_running_loop().create_server(
                    factory, sock=each, backlog=_BACKLOG, ssl=port.tls
                )
            stack.callback(listener.close)
        yield
