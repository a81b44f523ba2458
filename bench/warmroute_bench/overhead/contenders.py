"""Each way to reach the workers, and the checks that it really did its job."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from warmroute.api import Api
from warmroute_bench.overhead import client, usage
from warmroute_bench.overhead.cases import Case, Kind
from warmroute_bench.overhead.programs import KV_AWARE, Running, run_peer, run_warmroute
from warmroute_bench.overhead.turns import Turn
from warmroute_bench.overhead.workers import CONFIG, Flight, Flights, InstantWorker

WORKERS = 4
# A router is at rest once it uses less than this share of a core for a while.
_REST_SHARE, _REST_SECONDS, _REST_TRIES = 0.05, 0.04, 250
# warmroute writes its index to Valkey four times a second.
_RECORD_SECONDS = 0.26
# Under load, a turn may leave before the one ahead of it has been answered.
_LEAST_HITS = 0.9


class Contender:
    """By itself, a direct connection. Each has its own workers, so all can get the same turns."""

    name = "direct"
    byte_hashes = False

    def __init__(self, http: aiohttp.ClientSession) -> None:
        self.workers: list[InstantWorker] = []
        self.running = Running("", "", [])
        self._http = http
        self._flights: Flights = {}

    async def start(self, stack: AsyncExitStack, model: Path, renders_in_code: bool) -> None:
        for _ in range(WORKERS):
            worker = InstantWorker(self._flights, self.byte_hashes)
            self.workers.append(
                await stack.enter_async_context(worker.serve(model, renders_in_code))
            )
        self.running = await stack.enter_async_context(self._run())

    def renders(self, case: Case) -> bool:
        """Whether it asks workers for tokens."""
        return False

    async def play(self, turns: list[Turn], concurrency: int) -> list[Flight]:
        return await client.play(self._http, [self.running.url], self._flights, turns, concurrency)

    async def drain(self) -> None:
        """Waits until the work that was put off is done."""
        for _ in range(_REST_TRIES if self.running.pids else 0):
            before = self.cpu_seconds()
            await asyncio.sleep(_REST_SECONDS)
            if self.cpu_seconds() - before < _REST_SHARE * _REST_SECONDS:
                return

    def cpu_seconds(self) -> float:
        return usage.cpu_seconds(self.running.pids)

    async def counters(self) -> Counter[str]:
        """Its metrics, summed by name, and by name and each label's value."""
        totals: Counter[str] = Counter()
        async with self._http.get(self.running.admin_url + "/metrics") as response:
            text = await response.text()
        for family in text_string_to_metric_families(text):
            for sample in family.samples if family.type in ("counter", "gauge") else ():
                for label in ("", *(f":{value}" for value in sample.labels.values())):
                    totals[sample.name + label] += int(sample.value)
        return totals

    def problems(self, case: Case, flights: list[Flight], counted: Counter[str]) -> Iterator[str]:
        """`counted` is how much its counters grew in the round."""
        return iter(())

    def caveat(self, case: Case) -> str | None:
        return None

    def _run(self) -> AbstractAsyncContextManager[Running]:
        return nullcontext(Running(self.workers[0].url, self.workers[0].url, []))


class Warmroute(Contender):
    name = "warmroute"

    def __init__(self, http: aiohttp.ClientSession, wrap: Sequence[str]) -> None:
        super().__init__(http)
        self._wrap = wrap

    def renders(self, case: Case) -> bool:
        return case.kind is Kind.FALLBACK and case.api is not Api.COMPLETIONS

    async def drain(self) -> None:
        await asyncio.sleep(_RECORD_SECONDS)
        # Any question to the insights makes them catch up, and this is the cheapest.
        async with self._http.get(self.running.admin_url + "/api/conversations/0") as response:
            await response.read()
        await super().drain()

    async def counters(self) -> Counter[str]:
        totals = await super().counters()
        totals["unconfirmed"] = sum(len(worker.blocks) for worker in self.workers)
        totals["unconfirmed"] -= totals["warmroute_worker_confirmed_blocks"]
        return totals

    def problems(self, case: Case, flights: list[Flight], counted: Counter[str]) -> Iterator[str]:
        if any(_header(f, "prompt-tokens") != f.turn.job.prompt_tokens for f in flights):
            yield "its count of a prompt's tokens was not the workers'"
        source = "worker" if self.renders(case) else "local"
        if counted[f"warmroute_tokenizations_total:{source}"] != len(flights):
            yield f"not all its tokens were from the source `{source}`"
        if counted["warmroute_tokenizations_total:mismatch"]:
            yield "its tokens differed from the workers'"
        predicted = sum(_header(flight, "predicted-cached-tokens") for flight in flights)
        if predicted < _LEAST_HITS * _history(flights):
            yield "it predicted too few hits"
        if counted["unconfirmed"]:
            yield "its index did not hold every block that the workers announced"
        if counted["warmroute_insight_turns_total:recorded"] != len(flights):
            yield "its insights did not record every turn before the clock stopped"

    def _run(self) -> AbstractAsyncContextManager[Running]:
        return run_warmroute([worker.url for worker in self.workers], self._wrap)


class Peer(Contender):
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
    byte_hashes = True

    def renders(self, case: Case) -> bool:
        return case.api is not Api.MESSAGES

    def problems(self, case: Case, flights: list[Flight], counted: Counter[str]) -> Iterator[str]:
        if self.renders(case) and not all(flight.renders for flight in flights):
            yield "it did not have every prompt tokenized"
        hits = counted["vllm_router_kv_placement_lookups_total:hit"]
        if self.renders(case) and case.repeats_history and hits < _LEAST_HITS * len(flights):
            yield "it found too few hits in the workers' events"

    def caveat(self, case: Case) -> str | None:
        return None if self.renders(case) else f"does not tokenize {case.api.path}"


PEERS: dict[str, type[Peer]] = {peer.name: peer for peer in (VllmRouter, Smg)}


def _header(flight: Flight, name: str) -> int:
    return int(flight.headers.get(f"x-warmroute-{name}", -1))


def _history(flights: list[Flight]) -> int:
    return sum(flight.turn.history_tokens for flight in flights)
