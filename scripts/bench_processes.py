"""What `--processes` gains: agents' later turns a second, against workers that answer at once.

The clients and workers take a core of their own, so N processes need N + 1 to show their all.
Conversations have six turns, which is hard on pooled connections: each process reads each whole.
"""

import argparse
import asyncio
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median

import aiohttp
import uvloop

from warmroute.api import Api
from warmroute.prompt.encoder import Encoder
from warmroute_bench.overhead import client, usage
from warmroute_bench.overhead.cases import Case, Kind
from warmroute_bench.overhead.command import TOKENIZER
from warmroute_bench.overhead.contenders import Warmroute, hit_share
from warmroute_bench.overhead.model import find_tokenizer, write_model
from warmroute_bench.overhead.turns import Turn, Writer
from warmroute_bench.overhead.workers import Flight

COLUMNS = ("processes", "connections", "turns/s", "CPU ms", "busiest ms", "history hit", "MB")


class Measured(Warmroute):
    def __init__(self, http: aiohttp.ClientSession, processes: int) -> None:
        super().__init__(http, ["env", f"WARMROUTE_PROCESSES={processes}"])

    async def play_apart(
        self, talks: list[list[Turn]], sessions: list[aiohttp.ClientSession]
    ) -> list[Flight]:
        """Each conversation keeps to a connection of its own."""
        plays = [
            client.play(http, self.running.url, self._flights, talk, 1)
            for talk, http in zip(talks, sessions, strict=True)
        ]
        flights = [flight for played in await asyncio.gather(*plays) for flight in played]
        self._answered += len(flights)
        return flights

    async def round(self, first: list[Turn], turns: list[Turn], apart: bool) -> list[float]:
        count, pids = len(first), self.running.pids
        async with AsyncExitStack() as stack:
            sessions = [await stack.enter_async_context(aiohttp.ClientSession()) for _ in first]

            async def play(some: list[Turn]) -> list[Flight]:
                if apart:
                    return await self.play_apart([some[n::count] for n in range(count)], sessions)
                return await self.play(some, count // 2)

            await play(first)
            await self.settle()
            before, started = [usage.cpu_seconds([pid]) for pid in pids], time.perf_counter()
            flights = await play(turns)
            rate = len(turns) / (time.perf_counter() - started)
        await self.settle()
        spent = [usage.cpu_seconds([pid]) - cpu for pid, cpu in zip(pids, before, strict=True)]
        each = 1e3 / len(turns)
        memory = usage.resident_bytes(pids) / 1e6
        return [rate, sum(spent) * each, max(spent) * each, hit_share(flights), memory]


async def main(counts: list[int], size_kb: int, rounds: int) -> None:
    case = Case(Kind.LOAD, Api.CHAT, size_kb)
    async with AsyncExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = write_model(scratch / "model", find_tokenizer(TOKENIZER), None)
        writer = Writer(Encoder.load(str(model)), 0)
        http = await stack.enter_async_context(aiohttp.ClientSession())
        routers = {count: Measured(http, count) for count in counts}
        for router in routers.values():
            await router.start(stack, model, False)
        figures: dict[tuple[int, bool], list[list[float]]] = {}
        for number in range(2 * rounds):
            first, turns = await asyncio.to_thread(writer.round, case, number, 2)
            for count, router in routers.items():
                apart = number % 2 == 0
                figures.setdefault((count, apart), []).append(
                    await router.round(first, turns, apart)
                )
    print(f"Later turns of {size_kb} KB; medians of {rounds} rounds. CPU is for one turn.")
    print("".join(f"{column:>13}" for column in COLUMNS))
    for (count, apart), rows in figures.items():
        numbers = "".join(f"{median(column):13.2f}" for column in zip(*rows, strict=True))
        print(f"{count:13}{'own' if apart else 'pooled':>13}{numbers}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[1, 2], help="values of --processes")
    parser.add_argument("--size", type=int, default=128, help="of a request, in KB")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    uvloop.run(main(arguments.counts, arguments.size, arguments.rounds))
