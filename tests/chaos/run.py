"""Load on two routers, a real Valkey and three simulated workers, all of which fail in turn.

The seed fixes the faults, their lengths and the prompts. How they interleave is up to the machine.
"""

import asyncio
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from itertools import cycle
from random import Random

import aiohttp

from tests.chaos.system import Balancer
from tests.support.cluster import CHAT, chat, sim_workers
from tests.support.pool import valkey
from warmroute_bench.traffic.words import filler
from warmroute_bench.worker import WorkerConfig

CLIENTS = 8
STALL_SECONDS = 6
PATIENCE_SECONDS = 90
ERROR = b'{"error"'
WORKER = WorkerConfig(capacity_tokens=24_000)


@dataclass
class Report:
    faults: Counter = field(default_factory=Counter)
    requests: Counter = field(default_factory=Counter)
    # Of the predictions checked at the end: all of them, and those of a cache hit.
    checked: int = 0
    hits: int = 0
    problems: list = field(default_factory=list)


async def run_chaos(tokenizer, seed, seconds):
    """Faults go on for `seconds`, and until each kind has happened once."""
    async with AsyncExitStack() as stack:
        store = stack.enter_context(valkey())
        sims = await stack.enter_async_context(sim_workers(tokenizer, *[WORKER] * 3))
        timeout = aiohttp.ClientTimeout(total=PATIENCE_SECONDS)
        http = await stack.enter_async_context(aiohttp.ClientSession(timeout=timeout))
        flags = [*(f"--worker={sim.url}" for sim in sims), f"--redis={store.url}"]
        balancer = Balancer(http, flags, {"WARMROUTE_STALL_TIMEOUT": str(STALL_SECONDS)})
        stack.push_async_callback(balancer.close)
        await asyncio.gather(balancer.start(0), balancer.start(1))
        return await Chaos(http, balancer, sims, store, seed).run(seconds)


class Chaos:
    def __init__(self, http, balancer, sims, store, seed):
        self.report = Report()
        self._http = http
        self._balancer = balancer
        self._sims = sims
        self._store = store
        self._seed = seed
        self._calm = False
        self._lost_until = [0.0] * len(sims)
        self._conversations = []
        # How many more event batches of each worker one router has applied than the other.
        self._lead = None

    async def run(self, seconds):
        tracks = [
            (self._kill_worker, self._freeze_worker, self._restart_worker),
            (self._kill_router, self._freeze_router),
            (self._kill_redis, self._freeze_redis),
            (self._drop_events,),
        ]
        end = time.monotonic() + seconds
        async with asyncio.TaskGroup() as group:
            for client in range(CLIENTS):
                group.create_task(self._converse(Random(f"{self._seed} client {client}")))
            await asyncio.wait([group.create_task(self._inflict(kinds, end)) for kinds in tracks])
            self._calm = True
        if await self._settles():
            await self._check_predictions()
        for router in self._balancer.every_run:
            if "Traceback" in router.log:
                self.report.problems.append(f"a router raised:\n{router.log}")
        return self.report

    async def _inflict(self, kinds, end):
        """One part's faults follow each other. Those of different parts overlap."""
        rng = Random(f"{self._seed} {kinds[0].__name__}")
        for done, fault in enumerate(cycle(rng.sample(kinds, len(kinds)))):
            await asyncio.sleep(rng.uniform(1, 3))
            if done >= len(kinds) and time.monotonic() > end:
                return
            self.report.faults[fault.__name__.strip("_")] += 1
            await fault(rng)

    async def _kill_worker(self, rng, longest=4):
        sim = self._sims[number := rng.randrange(len(self._sims))]
        self._lost_until[number] = float("inf")
        await sim.stop()
        self._lost_until[number] = time.monotonic()
        await asyncio.sleep(rng.uniform(0, longest))
        await sim.start()

    async def _restart_worker(self, rng):
        """Too quick for a health check to notice."""
        await self._kill_worker(rng, longest=0)

    async def _freeze_worker(self, rng):
        """The engine alone or the whole server, for less or more than the stall timeout."""
        faults = self._sims[number := rng.randrange(len(self._sims))].faults
        self._lost_until[number] = float("inf")
        faults.freeze, faults.hang = True, rng.random() < 0.5
        await asyncio.sleep(rng.choice((0.3, 1.8)) * STALL_SECONDS)
        faults.freeze = faults.hang = False
        self._lost_until[number] = time.monotonic()

    async def _kill_router(self, rng):
        await self._balancer.routers[slot := rng.randrange(2)].kill()
        await asyncio.sleep(rng.uniform(0, 2))
        await self._balancer.start(slot)

    async def _freeze_router(self, rng):
        await self._balancer.routers[rng.randrange(2)].freeze(rng.uniform(1, 8))

    async def _kill_redis(self, rng):
        await asyncio.to_thread(self._store.kill)
        await asyncio.sleep(rng.uniform(0, 6))
        await asyncio.to_thread(self._store.start)

    async def _freeze_redis(self, rng):
        with self._store.frozen():
            await asyncio.sleep(rng.uniform(1, 7))

    async def _drop_events(self, rng):
        rng.choice(self._sims).faults.drop_events += rng.randint(1, 5)

    async def _converse(self, rng):
        system = filler(Random(self._seed), 300)
        while not self._calm:
            turns = [filler(rng, 400)]
            for _ in range(rng.randint(2, 6)):
                body = chat(*turns, system=system, max_tokens=rng.randint(10, 80))
                await self._request(await self._balancer.choose(rng), body, rng.random() < 0.7)
                await asyncio.sleep(rng.uniform(0, 0.5))
                turns += [filler(rng, 20), filler(rng, 200)]
            self._conversations.append(body)

    async def _request(self, router, body, stream):
        began, worker, ending = time.monotonic(), None, b""
        try:
            async with self._http.post(router.url + CHAT, json=body | {"stream": stream}) as reply:
                ending = (await reply.read()).strip()
                if stream and reply.status == 200:
                    worker = int(reply.headers["x-warmroute-worker"].removeprefix("worker-"))
                whole = ending.endswith(b"[DONE]") if stream else b'"usage"' in ending
                failure = None if whole and ERROR not in ending else f"status {reply.status}"
        except (aiohttp.ClientError, TimeoutError) as error:
            failure = repr(error)
        if failure is None:
            outcome = "answered"
        elif router.killed and not ending:
            outcome = "lost with a router"
        elif worker is not None and self._lost_until[worker] > began and ERROR in ending:
            outcome = "streaming from a lost worker"
        else:
            outcome = "failed"
            self.report.problems.append(f"a request failed: {failure} {ending[-300:]}")
        self.report.requests[outcome] += 1

    async def _differences(self):
        """Between what the routers believe and a fleet at rest."""
        found = []
        for slot, router in self._balancer.routers.items():
            state = await router.state()
            if state["held_requests"]:
                found.append(f"router {slot} holds requests")
            for seen, sim in zip(state["workers"], self._sims, strict=True):
                blocks = len(set(sim.engine.cache.contents()))
                zero = ("in_flight", "running_conversations", "prefill_wait_seconds")
                wanted = dict.fromkeys((*zero, "assumed_blocks"), 0)
                for name, value in (wanted | {"health": "up", "confirmed_blocks": blocks}).items():
                    if seen[name] != value:
                        found.append(
                            f"router {slot}, {seen['name']}: {name} is {seen[name]}, not {value}"
                        )
        if self._lead not in (None, await self._batch_lead()):
            found.append("one router has applied events that the other has not")
        return found

    async def _batch_lead(self):
        one, two = [(await router.state())["workers"] for router in self._balancer.routers.values()]
        return [
            a["events"].get("batches", 0) - b["events"].get("batches", 0)
            for a, b in zip(one, two, strict=True)
        ]

    async def _settles(self):
        differences = ["a router does not answer"]
        with suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE_SECONDS / 2):
                while differences := await self._differences():
                    await asyncio.sleep(0.02)
        self.report.problems += differences
        return not differences

    async def _check_predictions(self):
        """A full cache has the same count whatever it holds, so each conversation is asked for."""
        for sim in self._sims:
            sim.faults.drop_events = 0
        # Only silence tells a router that the last batches were dropped.
        await asyncio.sleep(5)
        self._lead = await self._batch_lead()
        routers = list(self._balancer.routers.values())
        # Newest first, since asking for an evicted one evicts others.
        for body in reversed(self._conversations):
            routers.reverse()
            for router in routers:
                async with self._http.post(router.url + CHAT, json=body | {"max_tokens": 1}) as got:
                    cached = (await got.json())["usage"]["prompt_tokens_details"]["cached_tokens"]
                predicted = int(got.headers["x-warmroute-predicted-cached-tokens"])
                self.report.checked += 1
                self.report.hits += cached > 400
                if predicted != cached:
                    self.report.problems.append(f"{predicted} tokens predicted, {cached} cached")
                if not await self._settles():
                    return
