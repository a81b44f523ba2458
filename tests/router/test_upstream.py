"""The connections to workers, against a server that sends exactly the given bytes."""

import asyncio
import ssl
from contextlib import asynccontextmanager, closing

import pytest

from warmroute.proxy import upstream as upstream_module
from warmroute.proxy.upstream import BrokeOff, Upstream

OK = b"HTTP/1.1 200 OK\r\n"
SIZED = OK + b"Content-Length: 5\r\n\r\nhello"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n"


@asynccontextmanager
async def worker(answer, hang_up=False, step=1 << 30):
    """Yields a function that makes one request, and the request heads of each connection."""
    connections = []

    async def serve(reader, writer):
        connections.append(heads := [])
        with closing(writer):
            try:
                while not (heads and hang_up):
                    heads.append(await reader.readuntil(b"\r\n\r\n"))
                    for at in range(0, len(answer), step):
                        writer.write(answer[at : at + step])
                        await asyncio.sleep(0)
            except (asyncio.IncompleteReadError, ConnectionError):
                heads.append("closed")

    async def ask():
        connection = await upstream.connect(url)
        try:
            connection.send("GET", "/path?a=1", [("x-name", "é")], [])
            body = b""
            while chunk := await connection.read():
                body += chunk
            return connection.status, body
        finally:
            upstream.release(connection)

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/prefix"
        with closing(Upstream(ssl.create_default_context())) as upstream:
            yield ask, connections


@pytest.mark.parametrize("step", [1, 1 << 30])
@pytest.mark.parametrize(
    "answer",
    [SIZED, CHUNKED + b"0\r\nTrailer: 1\r\n\r\n", b"HTTP/1.1 103 Early Hints\r\n\r\n" + SIZED],
)
async def test_a_connection_is_used_again_after_any_whole_answer(answer, step):
    async with worker(answer, step=step) as (ask, connections):
        assert [await ask() for _ in range(3)] == [(200, b"hello")] * 3
        ((head, _, _),) = connections
        assert head.startswith(b"GET /prefix/path?a=1 HTTP/1.1\r\nHost: 127.0.0.1:")
        assert head.endswith("x-name: é\r\n\r\n".encode())


@pytest.mark.parametrize(
    ("answer", "hang_up"),
    [
        (OK + b"\r\nhello", True),
        (SIZED.replace(OK, OK + b"Connection: close\r\n"), False),
        (SIZED + SIZED.replace(b"hello", b"other"), False),
    ],
)
async def test_a_connection_that_ends_or_says_too_much_is_not_used_again(answer, hang_up):
    async with worker(answer, hang_up) as (ask, connections):
        assert [await ask() for _ in range(2)] == [(200, b"hello")] * 2
        assert len(connections) == 2


@pytest.mark.parametrize("answer", [b"", OK, SIZED[:-1], CHUNKED, b"SSH-2.0\r\n", CHUNKED + b"x"])
async def test_a_cut_or_garbled_answer_is_never_taken_for_whole(answer):
    async with worker(answer, hang_up=True) as (ask, _):
        with pytest.raises(BrokeOff):
            await ask()


async def test_a_large_answer_arrives_whole():
    body = bytes(range(256)) * 40_000
    async with worker(OK + b"Content-Length: %d\r\n\r\n%s" % (len(body), body)) as (ask, _):
        assert [await ask() for _ in range(2)] == [(200, body)] * 2


async def test_an_idle_connection_is_closed(monkeypatch):
    monkeypatch.setattr(upstream_module, "KEEP_ALIVE_SECONDS", 0.01)
    async with worker(SIZED) as (ask, connections), asyncio.timeout(30):
        await ask()
        while connections[0][-1] != "closed":
            await asyncio.sleep(0.01)
        assert await ask() == (200, b"hello")
