"""One attempt: sends a request to one worker and relays its answer to the client."""

from collections.abc import Callable
from contextlib import suppress

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from warmroute.api import Api
from warmroute.fleet.client import RANK
from warmroute.fleet.worker import Health, Worker
from warmroute.proxy.answer import Answer
from warmroute.proxy.call import Call
from warmroute.proxy.errors import ApiError, in_api_shape
from warmroute.proxy.headers import passed_on


class NoAnswer(Exception):
    """Nothing has reached the client, so another worker may be tried."""

    def __init__(self, response: web.Response, worker_lost: bool = False) -> None:
        self.response = response
        self.worker_lost = worker_lost


class _ClientLeft(Exception):
    pass


class Relay:
    def __init__(self, call: Call, worker: Worker, on_first_token: Callable[[], None]) -> None:
        self.answer = Answer(call.api, call.hide_usage)
        self.headers = {"x-request-id": call.headers["x-request-id"]}
        self.headers["x-warmroute-worker"] = worker.name
        self._status = 499
        self._call = call
        self._worker = worker
        self._on_first_token = on_first_token
        self._stream: web.StreamResponse | None = None

    @property
    def status(self) -> int:
        """How the attempt ended, with 499 for a client that left."""
        if self.answer.failure:
            return self.answer.failure.status
        # Clients hang up on the last event, without waiting for the stream to close.
        return 200 if self.answer.complete else self._status

    async def run(self, session: aiohttp.ClientSession, body: bytes) -> web.StreamResponse:
        """Leaving early, as when the client does, closes the connection and so aborts the work."""
        call, worker = self._call, self._worker
        query = call.request.rel_url.raw_query_string
        url = URL(f"{worker.client.url}{call.path}{query and '?'}{query}", encoded=True)
        headers = call.headers
        if worker.rank is not None:
            headers = CIMultiDict(headers, **{RANK: str(worker.rank)})
        try:
            async with (
                worker.exchange(),
                session.request(
                    call.request.method,
                    url,
                    data=body or None,
                    headers=headers,
                    allow_redirects=False,
                ) as upstream,
            ):
                if upstream.status == 200 and upstream.content_type == "text/event-stream":
                    return await self._relay_stream(upstream)
                return self._relay_whole(upstream, await upstream.read())
        except _ClientLeft:
            assert self._stream is not None
            return self._stream
        except aiohttp.ClientConnectorError as error:
            worker.set_health(Health.DOWN, str(error))
            return await self._fail(ApiError(503, f"{worker.name} cannot be reached"))
        except TimeoutError:
            return await self._fail(ApiError(504, f"{worker.name} stopped responding"))
        except aiohttp.ClientError:
            return await self._fail(ApiError(502, f"{worker.name} broke off its answer"))

    def _relay_whole(self, upstream: aiohttp.ClientResponse, body: bytes) -> web.Response:
        self._status = status = upstream.status
        headers = self._response_headers(upstream)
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

    async def _relay_stream(self, upstream: aiohttp.ClientResponse) -> web.StreamResponse:
        answer, worker, read = self.answer, self._worker, upstream.content.readany
        waiting, seen = True, 0
        while chunk := await read():
            events = answer.feed(chunk)
            if answer.failure and self._stream is None and answer.failure.status >= 500:
                # vLLM has said 200 by the time that its engine fails in prefill.
                return await self._fail(ApiError(answer.failure.status, answer.failure.message))
            if answer.has_token and answer.data_chunks > seen:
                seen = answer.data_chunks
                worker.progress += 1
                if waiting:
                    waiting = False
                    self._on_first_token()
            if not events:
                continue
            try:
                # The headers wait for the first event, so a failure in prefill can be retried.
                if self._stream is None:
                    self._stream = web.StreamResponse(headers=self._response_headers(upstream))
                    await self._stream.prepare(self._call.request)
                await self._stream.write(events)
            except ConnectionError:
                raise _ClientLeft from None
        if self._stream is None or not answer.complete:
            raise aiohttp.ClientPayloadError
        return self._stream

    async def _fail(self, error: ApiError) -> web.StreamResponse:
        self._status = error.status
        if self._stream is None:
            response = error.response(self._call.path)
            response.headers.update(self.headers)
            raise NoAnswer(response, worker_lost=True)
        if not self.answer.complete:
            with suppress(ConnectionError):
                await self._stream.write(error.event(self._call.api or Api.CHAT))
        return self._stream

    def _response_headers(self, upstream: aiohttp.ClientResponse) -> CIMultiDict[str]:
        headers = passed_on(upstream.headers)
        headers.update(self.headers)
        return headers
