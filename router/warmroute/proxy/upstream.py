"""The connections that carry clients' requests to workers: HTTP/1.1 on llhttp, kept alive.

A general client wakes a task for every chunk of a stream, which costs more than all the rest of
relaying it. Here a chunk can be passed on from the callback that received it.
"""

import asyncio
import errno
import ssl
import time
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import NamedTuple, cast

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser
from multidict import CIMultiDict
from yarl import URL

from warmroute.fleet.client import KEEP_ALIVE_SECONDS, TIMEOUT_SECONDS
from warmroute.proxy.errors import ApiError

# Past this, the worker is made to wait for the client.
_MAX_UNREAD_BYTES = 128 << 10

# Takes a piece of the body, or returns False to leave it for `read` to return.
Sink = Callable[[bytes], bool]


class Unreachable(Exception):
    pass


class BrokeOff(Exception):
    pass


class Origin(NamedTuple):
    host: str
    port: int
    tls: bool
    authority: str
    prefix: str


@lru_cache(4096)
def _origin(address: str) -> Origin:
    url = URL(address)
    assert url.raw_host and url.port and url.host_port_subcomponent
    tls, prefix = url.scheme == "https", url.raw_path.rstrip("/")
    return Origin(url.raw_host, url.port, tls, url.host_port_subcomponent, prefix)


class Connection(asyncio.Protocol):
    """One request at a time: `send`, `read` until it gives nothing, and `Upstream.release`."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.idle_since = 0.0
        self.status = 0
        self.headers: CIMultiDict[str] = CIMultiDict()
        self._unread: list[bytes] = []
        self._unread_bytes = 0
        self._complete = True
        self._reusable = False
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._sink: Sink | None = None
        self.on_body = self._unread.append
        self._parser = HttpResponseParser(self)
        self._loop = asyncio.get_running_loop()

    @property
    def exhausted(self) -> bool:
        return self._complete and not self._unread

    @property
    def reusable(self) -> bool:
        return self._reusable and self.exhausted and not self._transport.is_closing()

    def send(
        self, method: str, path: str, headers: Iterable[tuple[str, str]], body: list[memoryview]
    ) -> None:
        """Headers must be free of line breaks, as those that a server has parsed are."""
        self.status, self._complete, self._reusable = 0, False, False
        head = (
            f"{method} {self.origin.prefix}{path} HTTP/1.1\r\nHost: {self.origin.authority}\r\n"
            f"Accept-Encoding: identity\r\nContent-Length: {sum(map(len, body))}\r\n"
            + "".join([f"{name}: {value}\r\n" for name, value in headers])
            + "\r\n"
        )
        self._transport.writelines([head.encode(errors="surrogateescape"), *body])

    async def read(self, sink: Sink | None = None) -> bytes:
        """More of the body, after which `status` and `headers` are set. Empty at its end."""
        while not (self._unread or self._complete):
            if self._error:
                raise self._error
            self._waiter, self._sink = self._loop.create_future(), sink
            try:
                await self._waiter
            finally:
                self._waiter = self._sink = None
        data = b"".join(self._unread)
        self._unread.clear()
        if self._unread_bytes > _MAX_UNREAD_BYTES and not self._transport.is_closing():
            self._transport.resume_reading()
        self._unread_bytes = 0
        return data

    def close(self, error: Exception | None = None) -> None:
        """This is also what makes a worker give up a request."""
        self._error = self._error or error or BrokeOff()
        self._transport.abort()
        self._wake()

    def _wake(self) -> None:
        self._sink = None
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._complete:
            self.close()
            return
        try:
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade):
            self.close()
            return
        if self._complete:
            self._wake()
        elif unread := self._unread:
            if self._sink and self._sink(b"".join(unread)):
                unread.clear()
                return
            self._unread_bytes += len(data)
            if self._unread_bytes > _MAX_UNREAD_BYTES:
                self._transport.pause_reading()
            self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        framed = "content-length" in self.headers or "transfer-encoding" in self.headers
        if self.status and not (framed or error or self._error):
            self._complete = True
        self._error = self._error or BrokeOff()
        self._wake()
        # The parser points back here.
        del self._parser

    def on_message_begin(self) -> None:
        if self._complete:
            # Two answers to one request: the second must never reach another client.
            raise BrokeOff
        self.headers = CIMultiDict()

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self.headers.add(name.decode(), value.decode(errors="replace"))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status = status

    def on_message_complete(self) -> None:
        if self.status:
            self._complete = True
            # A worker can answer before it has read the whole request.
            unsent = self._transport.get_write_buffer_size()
            self._reusable = self._parser.should_keep_alive() and not unsent


class Upstream:
    def __init__(self, tls: ssl.SSLContext) -> None:
        self._tls = tls
        self._idle: dict[Origin, list[Connection]] = {}
        self._sweep: asyncio.TimerHandle | None = None

    async def connect(self, url: str) -> Connection:
        origin, now = _origin(url), time.monotonic()
        idle = self._idle.get(origin)
        while idle:
            connection = idle.pop()
            if connection.reusable and now - connection.idle_since < KEEP_ALIVE_SECONDS:
                return connection
            connection.close()
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                _, connection = await asyncio.get_running_loop().create_connection(
                    partial(Connection, origin),
                    origin.host,
                    origin.port,
                    ssl=self._tls if origin.tls else None,
                )
        except TimeoutError:
            raise
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise ApiError(503, "the router has run out of file descriptors") from None
            raise Unreachable(f"cannot connect to {origin.authority}: {error}") from None
        return connection

    def release(self, connection: Connection) -> None:
        if not connection.reusable:
            connection.close()
            return
        connection.idle_since = time.monotonic()
        self._idle.setdefault(connection.origin, []).append(connection)
        self._sweep_later()

    def close(self) -> None:
        if self._sweep:
            self._sweep.cancel()
        self._close_idle(0)

    def _sweep_later(self) -> None:
        def sweep() -> None:
            self._sweep = None
            self._close_idle(KEEP_ALIVE_SECONDS)
            self._sweep_later()

        if self._idle and not self._sweep:
            self._sweep = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, sweep)

    def _close_idle(self, seconds: float) -> None:
        before = time.monotonic() - seconds
        for origin, idle in list(self._idle.items()):
            while idle and idle[0].idle_since <= before:
                idle.pop(0).close()
            if not idle:
                del self._idle[origin]
