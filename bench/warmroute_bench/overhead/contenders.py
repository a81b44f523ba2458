"""Each way to reach the workers, and the checks that it really did its job."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from warmroute.api import Api
from warmroute.index.record import FLUSH_SECONDS
from warmroute_bench.overhead import client, usage
from warmroute_bench.overhead.cases import Case, Kind
from warmroute_bench.overhead.programs import KV_AWARE, KV_LOOKUPS, Running, run_peer, run_warmroute
from warmroute_bench.overhead.results import OURS
from warmroute_bench.overhead.turns import Turn
from warmroute_bench.overhead.workers import CONFIG, Flight, Flights, InstantWorker

WORKERS = 4
# A router is at rest once it uses less than this share of a core for a moment.
_REST_SHARE, _REST_SECONDS = 0.05, 0.04
_SETTLE_SECONDS = 30
_LEAST_HITS = 0.9
# Instant workers make a short history cheap to recompute, so a good router moves a few.
_LEAST_HISTORY = 0.9


class Contender:
    """By itself, a direct connection. Each has its own workers, so all can get the same turns."""

    name = "direct"

    def __init__(self, http: aiohttp.ClientSession) -> None:
        self.workers: list[InstantWorker] = []
        self.running = Running("", "", [])
        self._http = http
        self._flights: Flights = {}
        self._answered = 0

    async def start(self, stack: AsyncExitStack, model: Path, renders_in_code: bool) -> None:
        for _ in range(WORKERS):
            serving = InstantWorker(self._flights).serve(model, renders_in_code)
            self.workers.append(await stack.enter_async_context(serving))
        self.running = await stack.enter_async_context(self._run())

    def renders(self, case: Case) -> bool:
        """Whether it asks workers for tokens."""
        return False

    async def play(self, turns: list[Turn], concurrency: int) -> list[Flight]:
        flights = await client.play(self._http, self.running.url, self._flights, turns, concurrency)
        self._answered += len(flights)
        return flights

    def cpu_seconds(self) -> float:
        return usage.cpu_seconds(self.running.pids)

    async def settle(self) -> tuple[float, Counter[str]]:
        """Its CPU time once it has done all the work that it put off, and its counters then."""
        return 0.0, Counter()

    def problems(self, case: Case, flights: list[Flight], counted: Counter[str]) -> Iterator[str]:
        """`counted` is how much its counters grew in the round."""
        return iter(())

    def caveat(self, case: Case) -> str | None:
        return None

    def _run(self) -> AbstractAsyncContextManager[Running]:
        return nullcontext(Running(self.workers[0].url, "", []))


class Router(Contender):
    async def settle(self) -> tuple[float, Counter[str]]:
        try:
            async with asyncio.timeout(_SETTLE_SECONDS):
                while True:
                    await self._rest()
                    cpu, counters = self.cpu_seconds(), await self._counters()
                    if self._caught_up(counters):
                        return cpu, counters
        except TimeoutError:
            raise client.Failed("it did not finish its background work") from None
        except (aiohttp.ClientError, OSError) as error:
            raise client.Failed(f"it has stopped: {error!r}") from error

    def problems(self, case: Case, flights: list[Flight], counted: Counter[str]) -> Iterator[str]:
        # With many requests at once, a router may have good reason to move a conversation.
        if case.concurrency == 1 and not self.caveat(case) and hit_share(flights) < _LEAST_HISTORY:
            yield "too few turns reached the worker that held their history"

    async def _rest(self) -> None:
        while True:
            before = self.cpu_seconds()
            await asyncio.sleep(_REST_SECONDS)
            if self.cpu_seconds() - before < _REST_SHARE * _REST_SECONDS:
                return

    def _caught_up(self, counters: Counter[str]) -> bool:
        return True

    async def _counters(self) -> Counter[str]:
        """Its metrics, summed by name, and by name and each label's value."""
        totals: Counter[str] = Counter()
        async with self._http.get(self.running.admin_url + "/metrics") as response:
            text = await response.text()
        for family in text_string_to_metric_families(text):
            for sample in family.samples if family.type in ("counter", "gauge") else ():
                for label in ("", *(f":{value}" for value in sample.labels.values())):
                    totals[sample.name + label] += int(sample.value)
        return totals


class Warmroute(Router):
    name = OURS

    def __init__(self, http: aiohttp.ClientSession, wrap: Sequence[str]) -> None:
        super().__init__(http)
        self._wrap = wrap

    def renders(self, case: Case) -> bool:
        return case.kind is Kind.FALLBACK and case.api is not Api.COMPLETIONS

    def problems(self, case: Case, flights: list[Flight], counted: Counter[str]) -> Iterator[str]:
        yield from super().problems(case, flights, counted)
        if any(_header(f, "prompt-tokens") != f.turn.job.prompt_tokens for f in flights):
            yield "its count of a prompt's tokens was not the workers'"
        source = "worker" if self.renders(case) else "local"
        if counted[f"warmroute_tokenizations_total:{source}"] != len(flights):
            yield f"not all its tokens were from the source `{source}`"
        predicted = sum(_header(flight, "predicted-cached-tokens") for flight in flights)
        cached = sum(flight.cached_tokens for flight in flights)
        if case.repeats_history and predicted < _LEAST_HITS * cached:
            yield "it predicted too few of the workers' hits"
        if counted["warmroute_insight_turns_total:recorded"] != len(flights):
            yield "its insights did not record every turn"

    async def _rest(self) -> None:
        # Until it has written its index to Valkey.
        await asyncio.sleep(FLUSH_SECONDS)
        # Any question to the insights makes them catch up, and this is the cheapest.
        async with self._http.get(self.running.admin_url + "/api/conversations/0") as response:
            await response.read()
        await super()._rest()

    def _caught_up(self, counters: Counter[str]) -> bool:
        blocks = sum(len(worker.blocks) for worker in self.workers)
        return (
            counters["warmroute_worker_confirmed_blocks"] == blocks
            and counters["warmroute_insight_turns_total"] >= self._answered
        )

    def _run(self) -> AbstractAsyncContextManager[Running]:
        return run_warmroute([worker.url for worker in self.workers], self._wrap)


class Peer(Router):
    policy: str

    def __init__(self, http: aiohttp.ClientSession, program: Path) -> None:
        super().__init__(http)
        self._program = program

    def _run(self) -> AbstractAsyncContextManager[Running]:
        workers = {worker.url: worker.endpoints for worker in self.workers}
        return run_peer(self.name, self._program, [self.policy], workers, CONFIG)


class Smg(Peer):
    name = "smg"
    policy = "--policy=cache_aware"


class VllmRouter(Peer):
    name = "vllm-router"
    policy = KV_AWARE

    def renders(self, case: Case) -> bool:
        return case.api is not Api.MESSAGES

    def problems(self, case: Case, flights: list[Flight], counted: Counter[str]) -> Iterator[str]:
        yield from super().problems(case, flights, counted)
        if self.renders(case) and not all(flight.renders for flight in flights):
            yield "it did not have every prompt tokenized"
        hits = counted[f"{KV_LOOKUPS}:hit"]
        if self.renders(case) and case.repeats_history and hits < _LEAST_HITS * len(flights):
            yield "it found too few hits in the workers' events"

    def caveat(self, case: Case) -> str | None:
        return None if self.renders(case) else f"does not tokenize {case.api.path}"


PEERS: dict[str, type[Peer]] = {peer.name: peer for peer in (VllmRouter, Smg)}


def hit_share(flights: list[Flight]) -> float:
    """How much of their history the turns found on the workers that they reached."""
    history = sum(f.turn.history_tokens for f in flights if f.turn.case.repeats_history)
    found = sum(min(flight.cached_tokens, flight.turn.history_tokens) for flight in flights)
    return found / history if history else 1.0


def _header(flight: Flight, name: str) -> int:
    return int(flight.headers.get(f"x-warmroute-{name}", -1))
