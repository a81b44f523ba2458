"""Placement and index truth, through the running router."""

import asyncio
import time
from random import Random

import pytest

from tests.support.cluster import INSTANT, chat, cluster, router_for, sim_workers, text, until
from warmroute.index.server import embedded_server
from warmroute_bench.traffic import Workload, run_workload, summarize
from warmroute_bench.worker import WorkerConfig


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"events": "connect"},
        {"events": "off"},
        {"replay_batches": 0},
        {"byte_hashes": True},
        {"hybrid": True},
        {"block_size": 16},
        {"block_size": 528},
        {"render": False},
    ],
    ids=str,
)
async def test_a_repeated_chat_is_a_predicted_and_a_real_hit(tokenizer, config):
    async with cluster(tokenizer, 3, **config) as running:
        first = await running.post(chat(text(5000)))
        if config.get("events") != "off" and "replay_batches" not in config:
            await running.settle()
        second = await running.post(chat(text(5000)))
        assert (first.predicted, first.cached) == (0, 0)
        assert second.worker == first.worker
        assert second.predicted == second.cached > 4400


@pytest.mark.parametrize("events", ["bind", "off"])
async def test_predictions_hold_through_evictions_and_a_restart(tokenizer, events):
    rng, results = Random(1), []
    async with cluster(tokenizer, capacity_tokens=64 * 120, events=events) as running:
        for step in range(120):
            if step == 60:
                await running.sims[0].restart()
                cache = running.workers[0].target.cache
                await until(lambda c=cache: not c.confirmed_blocks + c.assumed_blocks)
                await until(lambda: running.workers[0].problem is None)
            prompt = (
                text(1500, seed=rng.randrange(16)) + " " + text(rng.randrange(1, 200), seed=step)
            )
            results.append(await running.post(chat(prompt)))
            if events != "off":
                await running.settle()
    exact = sum(result.predicted == result.cached for result in results)
    # The model cannot know how much room the running request itself needs.
    assert exact >= (120 if events != "off" else 100)
    assert 20 < sum(result.cached > 1000 for result in results) < 100


async def test_a_salt_separates_predictions_as_it_does_caches(tokenizer):
    async with cluster(tokenizer, 1) as running:
        results = []
        for salt in ("a", "b", None, "a"):
            results.append(await running.post(chat(text(300), cache_salt=salt)))
            await running.settle()
    assert [r.predicted for r in results] == [r.cached for r in results] == [0, 0, 0, 256]


async def test_a_worker_without_prefix_caching_is_never_thought_warm(tokenizer):
    async with cluster(tokenizer, 1, prefix_caching=False) as running:
        assert [(await running.post(chat(text(300)))).predicted for _ in range(2)] == [0, 0]


async def test_siblings_share_a_worker_before_any_event_arrives(tokenizer):
    async with cluster(tokenizer, 4, speed=1) as running:
        for sim in running.sims:
            sim.faults.event_delay = 1
        bodies = [chat(f"Task {number}", system=text(8000)) for number in range(4)]
        results = await asyncio.gather(*map(running.post, bodies))
    assert len({result.worker for result in results}) == 1


async def test_a_warm_worker_that_is_backed_up_loses_to_an_idle_one(tokenizer):
    async with cluster(tokenizer) as running:
        warm = (await running.post(chat(text(3000)))).worker
        running.sims[warm].faults.freeze = True
        stuck = asyncio.create_task(running.post(chat(text(3000), "Yes", "More", stream=True)))
        await until(lambda: running.workers[warm].target.load.queue.wait(time.monotonic()) > 1)
        assert (await running.post(chat(text(3000), "Yes", "Other"))).worker == 1 - warm
        stuck.cancel()


async def test_conversations_stay_put_when_no_tokens_can_be_had(tokenizer, tmp_path):
    workload = Workload(conversations=8, turns=5, system_tokens=2000, concurrency=1, pause=(0, 0))
    async with cluster(tokenizer, 4, {"tokenizer": str(tmp_path)}, render=False) as running:
        summary = summarize(await run_workload(running.url, "sim", workload))
        assert running.workers[0].reader.counts["estimate"] == 40
    assert (summary.failures, summary.stay_share) == (0, 1)
    assert summary.busiest_share < 1


async def test_a_worker_renders_when_there_is_no_tokenizer_here(tokenizer, tmp_path):
    async with cluster(tokenizer, 4, {"tokenizer": str(tmp_path)}) as running:
        await running.post(chat(text(1000)))
        second = await running.post(chat(text(1000)))
        renders = [r for sim in running.sims for r in sim.received if r.path.endswith("/render")]
    assert second.predicted == second.cached > 0
    assert len(renders) == 2


@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
async def test_conversations_on_one_system_prompt_stay_and_spread(tokenizer, api):
    workload = Workload(
        conversations=32,
        turns=10,
        system_tokens=8000,
        opening_tokens=830,
        turn_tokens=800,
        reply_tokens=30,
        start_spread=2,
        pause=(0.1, 0.5),
        api=api,
    )
    async with cluster(tokenizer, 4, speed=1) as running:
        summary = summarize(await run_workload(running.url, "sim", workload))
    print(f"{api}: stay {summary.stay_share:.1%}, busiest {summary.busiest_share:.1%}")
    assert summary.failures == 0
    assert summary.stay_share >= 0.95
    assert summary.busiest_share <= 0.32


async def test_a_restarted_router_knows_the_caches_from_redis_alone(tokenizer):
    forgetful = WorkerConfig(speed=1000, replay_batches=1)
    async with embedded_server() as redis, sim_workers(tokenizer, *[forgetful] * 3) as sims:
        urls = [sim.url for sim in sims]
        bodies = [chat(text(1000, seed)) for seed in range(9)]
        async with router_for(urls, redis=redis) as running:
            before = [await running.post(body) for body in bodies]
            await running.settle()
        async with router_for(urls, redis=redis) as running:
            after = [await running.post(body) for body in bodies]
    assert [result.worker for result in after] == [result.worker for result in before]
    assert all(result.predicted == result.cached > 0 for result in after)


async def test_routing_goes_on_without_redis(tokenizer, tmp_path):
    async with (
        sim_workers(tokenizer, INSTANT) as sims,
        router_for([sims[0].url], redis=f"unix://{tmp_path}/nothing") as running,
    ):
        await running.post(chat(text(300)))
        await running.settle()
        assert (await running.post(chat(text(300)))).predicted == 256
