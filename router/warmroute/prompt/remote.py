"""Tokens from a worker's render endpoint, which may be switched off, failing or frozen.

A failed call cannot tell a bad request from a bad endpoint. So it starts a probe with a request
known to be good, and only a failed probe stops the calls. Probes then continue in the background
of later requests, ever less often, until one succeeds.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

import msgspec

from warmroute.api import Api, Body
from warmroute.prompt.keys import pack_tokens
from warmroute.prompt.prompt import WholePrompt

Render = Callable[[Api, bytes], Awaitable[bytes | None]]
Clock = Callable[[], float]

# Past this size, work on a body would hold the event loop for several milliseconds.
LARGE_BODY_BYTES = 1 << 20
# A request stops waiting for its tokens after this long. Media has to be fetched and decoded.
PATIENCE_SECONDS = 2.0

_GREETING = [{"role": "user", "content": "Hi"}]
PROBES: dict[Api, Body] = {
    Api.CHAT: {"messages": _GREETING},
    Api.COMPLETIONS: {"prompt": "Hi"},
    Api.MESSAGES: {"messages": _GREETING, "max_tokens": 1},
    Api.RESPONSES: {"input": "Hi"},
}


class _Reply(msgspec.Struct):
    token_ids: list[int]


_decode = msgspec.json.Decoder(_Reply | list[_Reply]).decode


@dataclass(slots=True)
class Backoff:
    """Lets an attempt through after 1 second, then 2, 4 and so on, up to a minute."""

    delay: float = 1.0
    not_before: float = float("-inf")

    def attempt(self, now: float) -> bool:
        if now < self.not_before:
            return False
        self.not_before = now + self.delay
        self.delay = min(2 * self.delay, 60.0)
        return True


class Tasks:
    """Background work that ends with its owner."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)


class RemoteRenderer:
    def __init__(self, model: str, render: Render, tasks: Tasks, clock: Clock) -> None:
        self._model = model
        self._render = render
        self._tasks = tasks
        self._clock = clock
        # By API, because older vLLM renders only some of them.
        self.unavailable: set[Api] = set()
        self._probes = {api: Backoff() for api in Api}

    async def tokens(self, api: Api, raw: bytes) -> WholePrompt | None:
        prompt = None if api in self.unavailable else await self._ask(api, raw)
        if prompt is None and self._probes[api].attempt(self._clock()):
            self._tasks.start(self._probe(api))
        return prompt

    async def _probe(self, api: Api) -> None:
        if await self._ask(api, msgspec.json.encode({"model": self._model, **PROBES[api]})):
            self.unavailable.discard(api)
            self._probes[api] = Backoff(not_before=self._clock() + 1)
        else:
            self.unavailable.add(api)

    async def _ask(self, api: Api, raw: bytes) -> WholePrompt | None:
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                reply = await self._render(api, raw)
        except TimeoutError:
            return None
        if reply is None:
            return None
        if len(reply) > LARGE_BODY_BYTES:
            return await asyncio.to_thread(_parse, reply)
        return _parse(reply)


def _parse(reply: bytes) -> WholePrompt | None:
    try:
        result = _decode(reply)
        (only,) = result if isinstance(result, list) else [result]
        return WholePrompt(pack_tokens(only.token_ids))
    except (ValueError, OverflowError, msgspec.DecodeError):
        return None
