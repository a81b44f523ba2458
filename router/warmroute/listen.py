"""Opens one of the router's ports."""

import asyncio
import logging
import os
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple, cast

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from yarl import URL

from warmroute.settings import SettingsError

_BACKLOG = 4096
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
log = logging.getLogger(__name__)
log.addFilter(lambda r: not (r.exc_info and isinstance(r.exc_info[1], HttpProcessingError)))


class Port(NamedTuple):
    host: str
    port: int
    # What its flags begin with.
    prefix: str
    tls: ssl.SSLContext | None
    grace_seconds: float
    max_connections: int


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


@asynccontextmanager
async def listen(app: web.Application, port: Port) -> AsyncIterator[str]:
    """Yields its URL. On leaving, requests get `grace_seconds` to finish."""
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
    try:
        assert runner.server
        try:
            listener = await asyncio.get_running_loop().create_server(
                _Server(runner.server, port.max_connections),
                port.host,
                port.port,
                backlog=_BACKLOG,
                ssl=port.tls,
            )
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
            raise SettingsError(
                f"cannot listen on {port.host}:{port.port} ({reason}); "
                f"change --{port.prefix}host or --{port.prefix}port"
            ) from None
        try:
            bound = listener.sockets[0].getsockname()[1]
            yield str(URL.build(scheme="https" if port.tls else "http", host=port.host, port=bound))
        finally:
            listener.close()
    finally:
        await runner.cleanup()
