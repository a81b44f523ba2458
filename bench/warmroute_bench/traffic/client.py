"""Sends one request and times its reply. Every live measurement goes through here."""

import time
from collections.abc import AsyncIterator, Mapping
from typing import Self

import aiohttp
import msgspec

from warmroute.api import Api, Body
from warmroute_bench.results import Record
from warmroute_bench.traffic.dialects import DIALECTS

READ_TIMEOUT_SECONDS = 600
KEEPALIVE_SECONDS = 3  # Below vLLM's 5, so that no request meets a closing connection.
# A Responses event repeats the instructions and tools on one line.
MAX_LINE_BYTES = 16 << 20
_ERROR_CHARACTERS = 300


class Client:
    def __init__(self, url: str, headers: Mapping[str, str] | None = None) -> None:
        self._url = url.rstrip("/")
        self._began = time.perf_counter()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=READ_TIMEOUT_SECONDS),
            headers={"Content-Type": "application/json", **(headers or {})},
            read_bufsize=MAX_LINE_BYTES,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    @property
    def now(self) -> float:
        return time.perf_counter() - self._began

    async def send(
        self, api: Api, body: Body, record: Record, headers: Mapping[str, str] | None = None
    ) -> str:
        """Fill in `record` and return the reply's text. A failure is recorded, not raised."""
        dialect, pieces, usage = DIALECTS[api], [], None
        data = aiohttp.BytesPayload(msgspec.json.encode(body))
        record.status, record.error, record.cached_tokens = 0, None, None
        try:
            async with self._session.post(self._url + api.path, data=data, headers=headers) as got:
                record.status, record.worker = got.status, got.headers.get("x-warmroute-worker")
                if got.status != 200:
                    reason = await got.text(errors="replace")
                    record.error = f"HTTP {got.status}: {reason[:_ERROR_CHARACTERS]}"
                    return ""
                async for payload in _payloads(got):
                    if error := payload.get("error"):
                        record.error = str(error)[:_ERROR_CHARACTERS]
                    if (text := dialect.text(payload)) is not None:
                        record.first_token = record.first_token or self.now
                        pieces.append(text)
                    usage = dialect.usage(payload) or usage
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            record.error = f"{type(error).__name__}: {error}"
        if not (usage and pieces):
            record.error = record.error or "the reply ended without output or without usage"
        elif not record.error:
            record.prompt_tokens, record.cached_tokens, record.output_tokens = usage
            record.finished = self.now
        return "".join(pieces)


async def _payloads(response: aiohttp.ClientResponse) -> AsyncIterator[Body]:
    if response.content_type != "text/event-stream":
        yield msgspec.json.decode(await response.read(), type=Body)
        return
    async for line in response.content:
        if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
            yield msgspec.json.decode(data, type=Body)
