"""The router's own HTTP calls to one worker."""

import ssl
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp
import msgspec

from warmroute.api import Api, Body
from warmroute.fleet.facts import Metrics, Models, parse_event_sources, parse_metrics, parse_models
from warmroute.index.sockets import EventSource

RANK = "X-data-parallel-rank"

TIMEOUT_SECONDS = 5.0
# vLLM closes idle connections after 5 s; reusing one at that moment fails a request.
KEEP_ALIVE_SECONDS = 3.5


def open_session(tls: ssl.SSLContext | None = None) -> aiohttp.ClientSession:
    """No cap on connections, so that one frozen worker cannot hold up the probes of others."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(
            limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS, ssl=tls or True
        ),
        timeout=aiohttp.ClientTimeout(sock_connect=TIMEOUT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept-Encoding", "Content-Type"),
    )


class WorkerError(Exception):
    """The worker gave no usable answer. `refused` means that nothing listens there."""

    def __init__(self, message: str, refused: bool = False, timed_out: bool = False) -> None:
        super().__init__(message)
        self.refused = refused
        self.timed_out = timed_out


class Reply(NamedTuple):
    status: int
    body: bytes


class WorkerClient:
    def __init__(
        self, session: aiohttp.ClientSession, url: str, api_key: str | None, rank: int | None = None
    ) -> None:
        self.url = url
        # Which of the server's data-parallel engines this speaks to, if it has several.
        self.rank = rank
        self._session = session
        self._api_key = api_key
        self._headers = {"Content-Type": "application/json"}
        if rank is not None:
            self._headers[RANK] = str(rank)
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    def for_rank(self, rank: int) -> "WorkerClient":
        return WorkerClient(self._session, self.url, self._api_key, rank)

    async def call(
        self, path: str, body: bytes | None = None, timeout: float = TIMEOUT_SECONDS
    ) -> Reply:
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                self.url + path,
                data=body,
                headers=self._headers,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=timeout),
            ) as response:
                return Reply(response.status, await response.read())
        except TimeoutError:
            raise WorkerError(f"{path} gave no answer in {timeout:g} s", timed_out=True) from None
        except aiohttp.ClientError as error:
            refused = isinstance(error, aiohttp.ClientConnectorError)
            raise WorkerError(f"{path} failed: {error}", refused) from None

    async def check_health(self) -> None:
        if (status := (await self.call("/health")).status) != 200:
            raise WorkerError(f"/health answered {status}")

    async def check_generation(self, model: str, timeout: float) -> None:
        """Unlike /health, this needs the engine to take a step."""
        body = msgspec.json.encode({"model": model, "prompt": "Hi", "max_tokens": 1})
        status = (await self.call(Api.COMPLETIONS.path, body, timeout)).status
        if status >= 500 or status == 429:
            raise WorkerError(f"a one-token completion answered {status}")

    async def models(self) -> Models:
        reply = await self.call("/v1/models")
        if reply.status in (401, 403):
            raise WorkerError("it wants an API key: set WARMROUTE_WORKER_API_KEY to its --api-key")
        if reply.status != 200:
            raise WorkerError(f"/v1/models answered {reply.status}")
        try:
            return parse_models(reply.body)
        except (msgspec.DecodeError, ValueError) as error:
            raise WorkerError(f"its /v1/models is not vLLM's: {error}") from None

    async def metrics(self) -> Metrics:
        try:
            return parse_metrics(await self._optional("/metrics") or b"", self.rank)
        except ValueError as error:
            raise WorkerError(f"its /metrics is not vLLM's: {error}") from None

    async def event_sources(self) -> dict[int, EventSource]:
        text = await self._optional("/kv_event_sources")
        try:
            return parse_event_sources(text or b"{}", urlsplit(self.url).hostname or "")
        except msgspec.DecodeError:
            return {}

    async def fingerprint(self) -> Body | None:
        text = await self._optional("/inference/v1/render_fingerprint")
        try:
            return msgspec.json.decode(text, type=Body) if text else None
        except msgspec.DecodeError:
            return None

    async def _optional(self, path: str) -> bytes | None:
        """None if the worker has no such route. A route that is failing raises."""
        reply = await self.call(path)
        if reply.status >= 500 or reply.status == 429:
            raise WorkerError(f"{path} answered {reply.status}")
        return reply.body if reply.status == 200 else None
