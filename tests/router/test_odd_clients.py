"""Clients that speak HTTP/1.0, fall silent, stop reading, or outlast the router."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from yarl import URL

from tests.support.cluster import CHAT, chat, until
from tests.support.scripted import DONE, TOKEN, scripted_worker, stream
from warmroute.proxy import relay, upload
from warmroute.router import run_router
from warmroute.settings import Settings

BODY = json.dumps(chat("Hi", stream=True)).encode()


@asynccontextmanager
async def sending(tokenizer, answer, version="1.1", body=BODY, **settings):
    """Yields the router, what stops it, and the reader of a request that was sent to it."""
    async with scripted_worker(tokenizer, completions=answer) as (url, _), AsyncExitStack() as stop:
        settings = Settings(workers=[url], port=0, admin_port=0, **settings)
        router = await stop.enter_async_context(run_router(settings))
        reader, writer = await asyncio.open_connection("127.0.0.1", URL(router.url).port)
        head = f"POST {CHAT} HTTP/{version}\r\nHost: a\r\nConnection: keep-alive\r\n"
        writer.write(f"{head}Content-Length: {len(BODY)}\r\n\r\n".encode() + body)
        try:
            async with asyncio.timeout(60):
                yield router, stop.aclose, reader
        finally:
            writer.transport.abort()


async def endless(request, chunk=TOKEN):
    response = await stream(request, TOKEN)
    while True:
        await asyncio.sleep(0.01)
        await response.write(chunk)


async def test_an_http_1_0_stream_ends_with_its_connection(tokenizer):
    async with sending(tokenizer, lambda r: stream(r, TOKEN, DONE), "1.0") as (_, _, reader):
        assert (await reader.read()).endswith(b"\r\n\r\n" + TOKEN + DONE)


@pytest.mark.parametrize("version", ["1.0", "1.1"])
async def test_a_stream_that_outlasts_the_router_ends_with_an_error(tokenizer, version):
    async with sending(tokenizer, endless, version, shutdown_timeout=0.1) as (_, stop, reader):
        await reader.readuntil(TOKEN)
        await stop()
        assert b"the router is stopping" in (await reader.read()).rpartition(b"data: ")[2]


async def test_an_upload_that_falls_silent_is_refused(tokenizer, monkeypatch):
    monkeypatch.setattr(upload, "SILENCE_SECONDS", 0.05)
    async with sending(tokenizer, endless, body=BODY[:9]) as (_, _, reader):
        assert (await reader.readuntil(b"incomplete")).startswith(b"HTTP/1.1 408")


async def test_a_client_that_stops_reading_lets_go_of_its_worker(tokenizer, monkeypatch):
    monkeypatch.setattr(relay, "UNREAD_SECONDS", 0.05)
    async with sending(tokenizer, lambda r: endless(r, TOKEN * 20_000)) as (router, _, reader):
        await reader.readuntil(TOKEN)
        await until(lambda: not router.fleet.workers[0].busy, 50)
        assert router.fleet.workers[0].failures == 0
