"""Scores the insights: replays agent histories through the router, with one random edit each.

Run it as `python -m warmroute_bench.harness.accuracy HISTORY.json ...`.
"""

import asyncio
import math
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Annotated

import aiohttp
import typer

from warmroute.api import Api, Body
from warmroute.router import Router, run_router
from warmroute.settings import Settings
from warmroute_bench.harness.edits import ADAPTER, EDITS
from warmroute_bench.harness.session import Message, new_session, read_history
from warmroute_bench.traffic.words import filler
from warmroute_bench.worker import SimWorker, WorkerConfig, write_tokenizer

_AT_ONCE = 4
_FIRST_EDITED_TURN = 5
# Large enough that the worker evicts nothing that is still in use.
_WORKER = WorkerConfig(speed=math.inf, adapters=(ADAPTER,), capacity_tokens=4_000_000)


@dataclass(frozen=True, slots=True)
class Trial:
    injected: str
    # The cause recorded for the edited turn, or "missed" if it was not joined to its conversation.
    found: str
    other_turns: int
    false_breaks: int


async def run_trials(
    histories: Sequence[list[Message]], count: int, seed: int, named: bool
) -> list[Trial]:
    """With `named`, each conversation sends an identity header."""
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        folder = write_tokenizer(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        worker = await enter(SimWorker(folder, _WORKER))
        router = await enter(run_router(Settings(workers=[worker.url], port=0, admin_port=0)))
        http = await enter(aiohttp.ClientSession(raise_for_status=True))
        slots, causes = asyncio.Semaphore(_AT_ONCE), list(EDITS)

        async def trial(number: int) -> Trial:
            rng = Random(f"{seed} {number}")
            async with slots:
                cause, label = causes[number % len(causes)], f"trial-{number}-"
                return await _play(http, router, rng, rng.choice(histories), cause, label, named)

        return await asyncio.gather(*map(trial, range(count)))


async def _play(
    http: aiohttp.ClientSession,
    router: Router,
    rng: Random,
    history: list[Message],
    cause: str,
    label: str,
    named: bool,
) -> Trial:
    history = [replace(message) for message in history]
    ends = [at for at, message in enumerate(history) if message.role == "assistant"]
    # Replays of one history differ in the task alone, which makes them hard to tell apart.
    history[ends[0] - 1].text = f"{filler(rng, 12)}\n{history[ends[0] - 1].text}"
    api = rng.choice((Api.CHAT, Api.MESSAGES, Api.RESPONSES))
    session = new_session(rng, _WORKER.model, api, history[0].text)
    # The user agent plays no part in joining turns. It only lets us find the records.
    headers = {"User-Agent": label} | ({"X-NW-Conversation-ID": label} if named else {})
    edited = rng.randrange(_FIRST_EDITED_TURN, len(ends))
    edit = EDITS[cause](rng, session)
    for turn, (start, end) in enumerate(zip([1, *ends], ends, strict=False)):
        session.messages += history[start:end]
        if turn in (edited - 1, edited):
            next(edit, None)
        async with http.post(router.url + api.path, json=session.body(), headers=headers) as reply:
            await reply.read()

    async def get(path: str) -> Body:
        async with http.get(f"{router.admin_url}/api/conversations{path}") as reply:
            return dict(await reply.json())

    listed = (await get(f"?search={label}"))["conversations"]
    turns = [turn for entry in listed for turn in (await get(f"/{entry['id']}"))["history"]]
    turns.sort(key=lambda turn: turn["time"])
    if len(turns) != len(ends):
        return Trial(cause, "mixed up", len(ends) - 1, 0)
    record = turns.pop(edited)
    found = record["cause"] if record["kind"] == "next" else "missed"
    return Trial(cause, found, len(turns), sum(turn["cause"] != "none" for turn in turns))


def main(
    histories: Annotated[list[Path], typer.Argument(exists=True, dir_okay=False)],
    trials: Annotated[int, typer.Option(min=1, help="With identity, and again without.")] = 330,
    seed: int = 0,
) -> None:
    """Each history starts with a system message and has at least six replies."""
    loaded = []
    for path in histories:
        try:
            loaded.append(history := read_history(path))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise typer.BadParameter(f"{path} is not a list of chat messages: {error!r}") from None
        if sum(message.role == "assistant" for message in history) <= _FIRST_EDITED_TURN:
            raise typer.BadParameter(f"{path} has fewer than {_FIRST_EDITED_TURN + 1} replies")
    for named in (True, False):
        results = asyncio.run(run_trials(loaded, trials, seed, named))
        wrong = Counter((t.injected, t.found) for t in results if t.found != t.injected)
        right = trials - wrong.total()
        print(
            f"{'With' if named else 'Without'} identity: {right} of {trials} causes right "
            f"({right / trials:.1%}); {sum(t.false_breaks for t in results)} breaks in "
            f"{sum(t.other_turns for t in results)} append-only turns"
        )
        for (injected, found), count in wrong.most_common():
            print(f"  {count} x {injected}: {found}")


if __name__ == "__main__":
    typer.run(main)
