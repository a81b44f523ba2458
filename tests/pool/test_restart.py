"""The pool's store restarting under traffic, behind the router and a real vLLM worker."""

import asyncio
from itertools import count

import pytest

from tests.pool.talk import forget, worker
from tests.support.cluster import chat, router_for, text, until
from tests.support.vllm import SERVED, require_vllm, running

pytestmark = pytest.mark.pool


@pytest.fixture(scope="module")
def server(store):
    require_vllm()
    with running([worker(store.url)]) as (started,):
        yield started


async def test_no_request_fails_and_what_the_pool_held_is_no_longer_expected(store, server):
    seeds, statuses, stop = count(), [], asyncio.Event()
    kept = chat(text(300, "kept"), model=SERVED)

    async def client():
        while not stop.is_set():
            result = await router.post(chat(text(80, next(seeds)), model=SERVED))
            statuses.append(result.status)

    async def more_answers():
        wanted = len(statuses) + 6
        await until(lambda: len(statuses) >= wanted, 300)

    async def after_emptying_the_worker():
        """Its own tiers would answer before the pool."""
        await asyncio.to_thread(forget, server)
        # vLLM announces the clear with its next step.
        await router.post(chat("Hi", model=SERVED))
        await router.settle()
        return await router.post(kept)

    async with router_for([server.url], health_interval=0.3) as router:
        target = router.workers[0].target
        await until(lambda: target.pool and router.workers[0].reader.encoder, 90)
        assert (await router.post(kept, "/v1/cache/warm")).json["pooled"]
        loaded = await after_emptying_the_worker()
        assert loaded.predicted > 0 and loaded.cached > 0

        async with asyncio.TaskGroup() as clients:
            for _ in range(3):
                clients.create_task(client())
            await more_answers()
            await asyncio.to_thread(store.kill)
            await more_answers()
            await asyncio.to_thread(store.start)
            await until(lambda: store.blocks() and target.pool, 120)
            await more_answers()
            stop.set()
        assert set(statuses) == {200}

        lost = await after_emptying_the_worker()
        assert (lost.status, lost.predicted, lost.cached) == (200, 0, 0)
