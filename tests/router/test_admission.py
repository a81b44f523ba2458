"""Requests that wait in the router."""

import asyncio
from contextlib import asynccontextmanager

from tests.support.cluster import INSTANT, chat, cluster, sim_workers, text, until
from warmroute.scheduling.load import PrefillQueue


@asynccontextmanager
async def swamped(tokenizer, **settings):
    """Two workers, of which one is drained and the other has an hour of prefill ahead."""
    async with cluster(tokenizer, settings=settings) as running:
        running.workers[1].draining = True
        running.workers[0].target.load.queue.add(
            3600, 3600, False, asyncio.get_running_loop().time()
        )
        running.held = lambda count: until(lambda: running.scheduler.held == count)
        yield running
        running.workers[0].target.load.queue = PrefillQueue()


def cold(running, seed=0):
    return asyncio.create_task(running.post(chat(text(20_000, seed))))


async def test_a_held_request_goes_to_a_worker_that_comes_back(tokenizer):
    async with swamped(tokenizer) as running:
        request = cold(running)
        await running.held(1)
        running.workers[1].draining = False
        assert (await request).worker == 1


async def test_a_held_request_is_sent_when_its_time_is_up(tokenizer):
    async with swamped(tokenizer, max_hold=1) as running:
        request = cold(running)
        await running.held(1)
        assert (await request).status == 200


async def test_a_full_queue_answers_429_and_a_client_that_leaves_frees_its_place(tokenizer):
    async with swamped(tokenizer, max_queue=1) as running:
        request = cold(running)
        await running.held(1)
        refused = await cold(running, seed=1)
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        assert "max_queue" in refused.json["error"]["message"]
        request.cancel()
        await running.held(0)


async def test_a_held_request_gets_503_when_its_last_worker_goes(tokenizer):
    async with swamped(tokenizer) as running:
        request = cold(running)
        await running.held(1)
        await running.sims[0].stop()
        assert (await request).status == 503


async def test_a_held_request_goes_to_a_worker_that_is_added_meanwhile(tokenizer):
    async with swamped(tokenizer) as running, sim_workers(tokenizer, INSTANT) as (new,):
        request = cold(running)
        await running.held(1)
        running.control.add(new.url)
        assert (await request).worker == 2
