"""Plays scripted conversations to their end: each turn waits for the last reply and quotes it."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from random import Random

from warmroute_bench import results
from warmroute_bench.results import Cell, Record, Result
from warmroute_bench.traffic.client import Client
from warmroute_bench.traffic.conversation import Conversation
from warmroute_bench.traffic.workload import Workload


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
    on_turn: Callable[[Record], None] | None = None,
) -> list[Record]:
    """Return every turn in order of completion. After a failure the same history is sent again."""
    records = []
    slots = _Slots(workload.concurrency or workload.conversations, Random(workload.seed))

    async def play(client: Client, conversation: Conversation) -> None:
        record = None
        for _ in range(workload.turns):
            await asyncio.sleep(conversation.pause() if record else conversation.start_delay)
            async with slots:
                record = Record(client.now, previous=record)
                reply = await client.send(conversation.api, conversation.body(), record)
            if not record.error:
                conversation.advance(reply)
            records.append(record)
            if on_turn:
                on_turn(record)

    async with Client(url, headers) as client, asyncio.TaskGroup() as group:
        for number in range(workload.conversations):
            group.create_task(play(client, Conversation(workload, model, number)))
    return records


def summarize(records: Sequence[Record], policy: str = "") -> Result:
    seconds = max((record.finished or record.sent for record in records), default=0.0)
    cell = Cell(kind="measured", trace="scripted agents")
    return results.summarize(cell, policy, policy, records, seconds)
