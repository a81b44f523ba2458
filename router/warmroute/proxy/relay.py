"""One attempt: sends a request to one worker and relays its answer to the client."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from aiohttp import HttpVersion11, web
from multidict import CIMultiDict

from warmroute.api import Api
from warmroute.fleet.client import RANK
from warmroute.fleet.worker import Health, Worker
from warmroute.proxy.answer import Answer
from warmroute.proxy.call import Call
from warmroute.proxy.errors import ApiError, in_api_shape
from warmroute.proxy.headers import passed_on
from warmroute.proxy.upstream import BrokeOff, Connection, Unreachable, Upstream

UNREAD_SECONDS = 120.0
# A write waits only while the transport's buffer is past its low-water mark.
_NEVER_WAITS_BYTES = 16 << 10


class NoAnswer(Exception):
    """Nothing has reached the client, so another worker may be tried."""

    def __init__(self, response: web.Response, worker_lost: bool = False) -> None:
        self.response = response
        self.worker_lost = worker_lost


class _Stream(web.StreamResponse):
    # They go out in one write with the first event.
    _send_headers_immediately = False


class Relay:
    def __init__(self, call: Call, worker: Worker, on_first_token: Callable[[], None]) -> None:
        self.answer = Answer(call.api, call.hide_usage)
        self.headers = {"x-request-id": call.headers["x-request-id"]}
        self.headers["x-warmroute-worker"] = worker.name
        self._status = 499
        self._call = call
        self._worker = worker
        self._on_first_token = on_first_token
        self._stream: _Stream | None = None
        self._client: asyncio.Transport | None = None
        self._connection: Connection | None = None
        self._counted_chunks = 0

    @property
    def status(self) -> int:
        """How the attempt ended, with 499 for a client that left."""
        if self.answer.failure:
            return self.answer.failure.status
        # Clients hang up on the last event, without waiting for the stream to close.
        return 200 if self.answer.complete else self._status

    async def run(self, upstream: Upstream, body: list[memoryview]) -> web.StreamResponse:
        """Leaving early, as when the client does, closes the connection and so aborts the work."""
        worker = self._worker
        worker.exchanges.add(self)
        try:
            self._connection = await upstream.connect(worker.client.url)
            return await self._exchange(self._connection, body)
        except Unreachable as error:
            worker.set_health(Health.DOWN, str(error))
            failure = ApiError(503, f"{worker.name} cannot be reached")
        except TimeoutError:
            failure = ApiError(504, f"{worker.name} stopped responding")
        except ApiError as error:
            # The router's own trouble, with which no other worker would help.
            self._status, failure = error.status, error
            if self._stream is None:
                raise
        except BrokeOff:
            failure = ApiError(502, f"{worker.name} broke off its answer")
        finally:
            worker.exchanges.discard(self)
            if self._connection:
                upstream.release(self._connection)
        return await self._fail(failure)

    def abort(self, reason: Exception) -> None:
        if self._connection:
            self._connection.close(reason)

    async def _exchange(self, connection: Connection, body: list[memoryview]) -> web.StreamResponse:
        call, rank = self._call, self._worker.rank
        query = call.request.rel_url.raw_query_string
        headers = (
            call.headers.items() if rank is None else [*call.headers.items(), (RANK, str(rank))]
        )
        connection.send(call.request.method, f"{call.path}{query and '?'}{query}", headers, body)
        chunks = [await connection.read()]
        kind = connection.headers.get("content-type", "")
        if connection.status == 200 and kind.startswith("text/event-stream"):
            return await self._relay_stream(connection, chunks.pop())
        while chunk := await connection.read():
            chunks.append(chunk)
        return self._relay_whole(connection, b"".join(chunks))

    def _relay_whole(self, connection: Connection, body: bytes) -> web.Response:
        self._status = status = connection.status
        headers = self._response_headers(connection)
        if status < 400:
            self._worker.progress += self._call.api is not None
            self.answer.read_whole(body)
        else:
            body = in_api_shape(self._call.path, status, body)
            headers["Content-Type"] = "application/json"
        response = web.Response(status=status, body=body, headers=headers)
        if status in (429, 500, 502, 503, 504):
            raise NoAnswer(response)
        return response

    async def _relay_stream(self, connection: Connection, chunk: bytes) -> web.StreamResponse:
        answer, request = self.answer, self._call.request
        while chunk:
            events = self._events_in(chunk)
            if answer.failure and self._stream is None and answer.failure.status >= 500:
                # vLLM has said 200 by the time that its engine fails in prefill.
                return await self._fail(ApiError(answer.failure.status, answer.failure.message))
            try:
                # The headers wait for the first event, so a failure in prefill can be retried.
                if events and self._stream is None:
                    self._stream = _Stream(headers=self._response_headers(connection))
                    if request.version >= HttpVersion11:
                        self._client = request.transport
                    else:
                        self._stream.force_close()
                    await self._stream.prepare(request)
                if self._stream is not None and connection.exhausted and answer.complete:
                    await self._write(self._stream.write_eof, events)
                    return self._stream
                if self._stream is not None and events:
                    await self._write(self._stream.write, events)
            except ConnectionError:
                assert self._stream is not None
                return self._stream
            chunk = await connection.read(self._pass_on if self._client else None)
        if self._stream is None or not answer.complete:
            raise BrokeOff
        return self._stream

    async def _write(self, write: Callable[[bytes], Awaitable[None]], data: bytes) -> None:
        """Hangs up on a client that has stopped reading, which would block a drain for good."""
        client = self._call.request.transport
        if client is None or client.get_write_buffer_size() + len(data) < _NEVER_WAITS_BYTES:
            return await write(data)
        try:
            async with asyncio.timeout(UNREAD_SECONDS):
                await write(data)
        except TimeoutError:
            client.abort()
            raise ConnectionResetError from None

    def _pass_on(self, chunk: bytes) -> bool:
        """The usual way of a chunk. It is left to `_relay_stream` if the client is behind."""
        client = self._client
        if client is None or client.is_closing() or client.get_write_buffer_size():
            return False
        if events := self._events_in(chunk):
            client.write(b"%x\r\n%s\r\n" % (len(events), events))
        return True

    def _events_in(self, chunk: bytes) -> bytes:
        answer = self.answer
        events = answer.feed(chunk)
        if answer.has_token and answer.data_chunks > self._counted_chunks:
            if not self._counted_chunks:
                self._on_first_token()
            self._counted_chunks = answer.data_chunks
            self._worker.progress += 1
        return events

    async def _fail(self, error: ApiError) -> web.StreamResponse:
        self._status = error.status
        if self._stream is None:
            response = error.response(self._call.path)
            response.headers.update(self.headers)
            raise NoAnswer(response, worker_lost=True)
        if not self.answer.complete:
            with suppress(ConnectionError):
                await self._write(self._stream.write, error.event(self._call.api or Api.RESPONSES))
        return self._stream

    def _response_headers(self, connection: Connection) -> CIMultiDict[str]:
        headers = passed_on(connection.headers)
        headers.update(self.headers)
        return headers
