"""Plays conversations against a server in a closed loop: each turn waits for the last reply."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from random import Random

import aiohttp
import msgspec

from warmroute.api import Body
from warmroute_bench.traffic.conversation import Conversation
from warmroute_bench.traffic.results import Turn
from warmroute_bench.traffic.workload import Workload

READ_TIMEOUT_SECONDS = 600
KEEPALIVE_SECONDS = 3  # Below vLLM's 5, so that no request meets a closing connection.
# A Responses event repeats the instructions and tools on one line.
MAX_LINE_BYTES = 16 << 20


class _Slots:
    """A semaphore that wakes a random waiter.

    In order of arrival, conversations would take strict turns, and round-robin would keep each
    on one worker whenever the number of workers divides theirs.
    """

    def __init__(self, count: int, rng: Random) -> None:
        self._free = count
        self._rng = rng
        self._waiting: list[asyncio.Event] = []

    async def __aenter__(self) -> None:
        if self._free:
            self._free -= 1
        else:
            self._waiting.append(woken := asyncio.Event())
            await woken.wait()

    async def __aexit__(self, *_: object) -> None:
        if self._waiting:
            self._waiting.pop(self._rng.randrange(len(self._waiting))).set()
        else:
            self._free += 1


async def run_workload(
    url: str,
    model: str,
    workload: Workload,
    *,
    headers: Mapping[str, str] | None = None,
    on_turn: Callable[[Turn], None] | None = None,
) -> list[Turn]:
    """Return every turn in order of completion. After a failure the same history is sent again."""
    turns = []
    slots = _Slots(workload.concurrency or workload.conversations, Random(workload.seed))

    async def play(session: aiohttp.ClientSession, conversation: Conversation) -> None:
        await asyncio.sleep(conversation.start_delay)
        for index in range(workload.turns):
            if index:
                await asyncio.sleep(conversation.pause())
            turn = Turn(conversation.number, index)
            async with slots:
                reply = await _send(session, url.rstrip("/"), conversation, turn)
            if turn.ok:
                conversation.advance(reply)
            turns.append(turn)
            if on_turn:
                on_turn(turn)

    async with (
        aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=READ_TIMEOUT_SECONDS),
            headers={"Content-Type": "application/json", **(headers or {})},
            read_bufsize=MAX_LINE_BYTES,
        ) as session,
        asyncio.TaskGroup() as group,
    ):
        for number in range(workload.conversations):
            group.create_task(play(session, Conversation(workload, model, number)))
    return turns


async def _send(
    session: aiohttp.ClientSession, url: str, conversation: Conversation, turn: Turn
) -> str:
    """Fill in `turn` and return the reply's text."""
    data = aiohttp.BytesPayload(msgspec.json.encode(conversation.body()))
    pieces = []
    start = time.perf_counter()
    try:
        async with session.post(url + conversation.api.path, data=data) as response:
            turn.status = response.status
            turn.worker = response.headers.get("x-warmroute-worker")
            if predicted := response.headers.get("x-warmroute-predicted-cached-tokens"):
                turn.predicted_cached = int(predicted)
            if response.status != 200:
                turn.error = await response.text(errors="replace")
                return ""
            async for payload in _payloads(response):
                if error := payload.get("error"):
                    turn.error = str(error)
                if (text := conversation.dialect.text(payload)) is not None:
                    turn.ttft = turn.ttft or time.perf_counter() - start
                    pieces.append(text)
                if usage := conversation.dialect.usage(payload):
                    turn.prompt_tokens, turn.cached_tokens = usage
            if not turn.prompt_tokens:
                turn.error = turn.error or "the reply ended without usage"
    except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
        turn.error = f"{type(error).__name__}: {error}"
    finally:
        turn.duration = time.perf_counter() - start
    return "".join(pieces)


async def _payloads(response: aiohttp.ClientResponse) -> AsyncIterator[Body]:
    if response.content_type != "text/event-stream":
        yield msgspec.json.decode(await response.read(), type=Body)
        return
    async for line in response.content:
        if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
            yield msgspec.json.decode(data, type=Body)
