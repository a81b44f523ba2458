"""One live run: the simulator's clients, on the real clock and over HTTP."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVarTuple, cast

from warmroute.api import Api, Body
from warmroute_bench.live.chats import Chats
from warmroute_bench.live.endpoint import Endpoint
from warmroute_bench.results import Cell, Record, Result, summarize
from warmroute_bench.sim.clients import Clients
from warmroute_bench.sim.run import RAMP_SECONDS
from warmroute_bench.sim.simulation import RETRY_SECONDS, Simulation
from warmroute_bench.traffic.client import Client
from warmroute_bench.workloads import Conversation, Turn, Workload

Args = TypeVarTuple("Args")
_POLL_SECONDS = 0.1


async def play(
    endpoint: Endpoint,
    workload: Workload,
    cell: Cell,
    name: str,
    seconds: float,
    on_progress: Callable[[float], None] = lambda share: None,
) -> Result:
    """Requests that are open at the end are cut off, which aborts them on their workers."""
    workload = replace(workload, max_context=int(min(workload.max_context, endpoint.max_context)))
    try:
        async with endpoint.client() as client, asyncio.TaskGroup() as group:
            stage = _Stage(endpoint, client, group)
            clients = Clients(cast(Simulation, stage))
            if cell.sessions:
                ramp = min(RAMP_SECONDS, seconds / 10)
                clients.closed_loop(workload.conversations(), cell.sessions, ramp)
            else:
                clients.open_loop(workload.arrivals(cell.rate))
            while clients.busy and client.now < seconds:
                await asyncio.sleep(min(_POLL_SECONDS, seconds - client.now))
                on_progress(client.now / seconds)
            stage.close()
            return summarize(cell, name, name, stage.records, client.now)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


class _Stage:
    """What `Clients` needs of a simulation: a clock, a router and a way to send."""

    def __init__(self, endpoint: Endpoint, client: Client, group: asyncio.TaskGroup) -> None:
        self.clock = self.router = self
        self.records: list[Record] = []
        self._endpoint = endpoint
        self._client = client
        self._group = group
        self._tasks: set[asyncio.Task[None]] = set()
        # New text finds any cache cold, which `cache_salt` does only where it is honoured.
        self._salt = secrets.randbits(64)
        self._chats = Chats(self._salt)
        self._latest: dict[str, Record] = {}

    def at(self, time: float, action: Callable[[*Args], None], *args: *Args) -> None:
        self.after(time - self._client.now, action, *args)

    def after(self, seconds: float, action: Callable[[*Args], None], *args: *Args) -> None:
        async def later() -> None:
            await asyncio.sleep(seconds)
            action(*args)

        self._track(self._group.create_task(later()))

    def send(self, conversation: Conversation, turn: Turn, then: Callable[[], None]) -> None:
        messages, known = self._chats.write(conversation, turn)
        record = Record(self._client.now, turn.prompt_tokens, turn.output_tokens)
        record.ideal_cached_tokens = min(known, turn.prompt_tokens - 1)
        record.previous, self._latest[conversation.id] = self._latest.get(conversation.id), record
        self.records.append(record)
        body = self._endpoint.body(messages, turn.output_tokens)
        self._track(self._group.create_task(self._ask(conversation.id, body, record, then)))

    def end_session(self, session: str) -> None:
        """Nothing tells a server so."""

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _track(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _ask(self, name: str, body: Body, record: Record, then: Callable[[], None]) -> None:
        headers, words = self._endpoint.headers(f"{self._salt:x}-{name}"), record.prompt_tokens
        while True:
            await self._client.send(Api.CHAT, body, record, headers)
            if record.status != 429:
                break
            record.rejections, record.error = record.rejections + 1, None
            await asyncio.sleep(RETRY_SECONDS)
        # The server's count of the prompt has replaced ours.
        record.ideal_cached_tokens = record.ideal_cached_tokens * record.prompt_tokens // words
        if record.error:
            await asyncio.sleep(RETRY_SECONDS)  # Or a dead server would be asked in a tight loop.
        then()
