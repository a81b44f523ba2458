"""The demo's two clients. Both do the same work, and one keeps editing what it has sent."""

import asyncio
from collections.abc import Iterator
from random import Random

import aiohttp

from warmroute.api import Api
from warmroute_bench.harness.edits import EDITS
from warmroute_bench.harness.session import Message, new_session, tool_round
from warmroute_bench.traffic.words import filler

CAREFUL, CARELESS = "careful-agent", "careless-agent"
CONVERSATIONS = 3
TURNS = 24

_TASKS = ("fix-login-timeout", "upgrade-orm", "flaky-ci", "add-csv-export", "port-to-arm")
_MISTAKES = ("date", "tools", "pruning", "reminder", "reasoning_dropped", "effort", "system_prompt")
_TURNS_PER_MISTAKE = 6


async def run_clients(url: str, model: str, pause: float = 1.0) -> None:
    async with aiohttp.ClientSession(raise_for_status=True) as http, asyncio.TaskGroup() as group:
        for number in range(CONVERSATIONS):
            for client in (CAREFUL, CARELESS):
                group.create_task(_converse(http, url, model, client, number, pause))


async def _converse(
    http: aiohttp.ClientSession, url: str, model: str, client: str, number: int, pause: float
) -> None:
    rng = Random(f"{client} {number}")
    session = new_session(Random(client), model, Api.CHAT, filler(Random(client), 4000), 250)
    session.messages.append(Message("user", filler(rng, 2000 + 3000 * number)))
    name = _TASKS[(number + CONVERSATIONS * (client == CARELESS)) % len(_TASKS)]
    headers = {
        "User-Agent": f"{client}/1.0",
        "X-NW-Conversation-ID": f"{name}-{rng.randrange(999)}",
    }
    edit: Iterator[None] = iter(())
    for turn in range(TURNS):
        next(edit, None)
        made, due = divmod(turn + number, _TURNS_PER_MISTAKE)
        if client == CARELESS and due == _TURNS_PER_MISTAKE - 2:
            edit = EDITS[_MISTAKES[(made + 3 * number) % len(_MISTAKES)]](rng, session)
            next(edit)
        body = session.body(max_tokens=24, stream=True)
        async with http.post(url + session.api.path, json=body, headers=headers) as reply:
            await reply.read()
        session.messages += tool_round(rng, rng.randrange(200, 1400))
        await asyncio.sleep(pause * rng.uniform(0.5, 1.5))
