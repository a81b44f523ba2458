import asyncio
import math
from collections import Counter
from random import Random

import aiohttp
import pytest

from warmroute_bench.engine import Engine, Medium, Removed, Request, SimPool
from warmroute_bench.profiles import PROFILES
from warmroute_bench.worker import SimWorker, WorkerConfig

BLOCK = 16
H200 = PROFILES["8b-h200"]
BLOCK_BYTES = BLOCK * H200.kv_bytes_per_token


def pool_of(blocks=100, blocks_per_second=10, total=math.inf):
    return SimPool(blocks * BLOCK, blocks_per_second * BLOCK_BYTES, total * BLOCK_BYTES, BLOCK)


def engine_of(blocks=100, **options):
    return Engine(H200, block_size=BLOCK, capacity_tokens=(blocks + 1) * BLOCK, **options)


def add(engine, blocks, family=0, output=1, **options):
    keys = [family * 10**6 + block for block in range(blocks + output // BLOCK)]
    engine.add(request := Request(keys, blocks * BLOCK + 1, output, **options))
    return request


def drain(engine, now=0.0):
    events = []
    while now < math.inf:
        if step := engine.start_step(now, math.inf):
            engine.end_step(step)
        events += step.events if step else engine.take_events()
        now = step.end if step else engine.next_transfer
    assert not engine.queued and not engine.cache.used
    return events


def serve(engine, blocks, family=0, now=0.0, **options):
    request = add(engine, blocks, family, **options)
    drain(engine, now)
    return request


def test_a_second_engine_loads_the_prompt_but_not_the_reply():
    pool = pool_of()
    serve(engine_of(pool=pool), 10, output=5 * BLOCK)
    other = engine_of(pool=pool)
    request = serve(other, 20)
    assert request.cached_tokens == request.loaded_tokens == 10 * BLOCK
    assert other.totals.prefill_tokens == 10 * BLOCK + 1
    assert request.first_token_at == pytest.approx(1.02, abs=0.01)
    assert (other.offload.read_tokens, other.offload.read_seconds) == (10 * BLOCK, 1.0)


@pytest.mark.parametrize(("limit", "blocks"), [(0, 0), (3 * BLOCK + 5, 3), (10**6, 10)])
def test_max_load_tokens(limit, blocks):
    pool = pool_of()
    serve(engine_of(pool=pool), 10)
    assert serve(engine_of(pool=pool), 10, max_load_tokens=limit).cached_tokens == blocks * BLOCK


def test_a_load_holds_its_blocks_and_lets_others_run():
    pool = pool_of()
    serve(engine_of(pool=pool), 10)
    engine = engine_of(blocks=15, pool=pool)
    loader, small, large = add(engine, 10), add(engine, 2, family=1), add(engine, 8, family=2)
    drain(engine)
    assert small.first_token_at < 0.1
    assert 1.0 < loader.first_token_at < large.first_token_at


def test_requests_for_one_prefix_share_a_load():
    pool = pool_of()
    serve(engine_of(pool=pool), 10)
    engine = engine_of(pool=pool)
    requests = [add(engine, 10) for _ in range(3)]
    drain(engine)
    assert [request.cached_tokens for request in requests] == [10 * BLOCK] * 3
    assert engine.offload.read_tokens == 10 * BLOCK


def test_the_total_bandwidth_is_shared():
    pool = pool_of(total=10)
    serve(engine_of(pool=pool), 10)
    times = [serve(engine_of(pool=pool), 10).first_token_at for _ in range(3)]
    assert times == pytest.approx([1, 2, 3], abs=0.05)


def test_a_write_is_not_readable_until_it_ends():
    pool = pool_of()
    writer = engine_of(pool=pool)
    request = add(writer, 10)
    writer.end_step(writer.start_step(0.0))
    for now, depth in [(0.5, 0), (1.5, 10)]:
        writer.settle(now)
        assert pool.store.depth(request.keys, 10) == depth


def test_the_pool_drops_the_tail_of_the_least_recently_used():
    pool = pool_of(blocks=20)
    engine = engine_of(pool=pool)
    requests = [serve(engine, 8, family) for family in (0, 1, 0, 2)]
    assert [pool.store.depth(request.keys, 8) for request in requests] == [8, 4, 8, 8]


def test_the_host_tier_brings_back_what_the_gpu_evicted():
    engine = engine_of(blocks=12, host_tokens=30 * BLOCK)
    serve(engine, 10)
    serve(engine, 10, family=1)
    again = serve(engine, 10)
    assert (again.cached_tokens, again.loaded_tokens) == (10 * BLOCK, 9 * BLOCK)


@pytest.mark.parametrize("seed", range(20))
def test_events_match_the_tiers_under_pressure_and_aborts(seed):
    rng = Random(seed)
    engine = engine_of(40, token_budget=128, host_tokens=30 * BLOCK, pool=pool_of(200, 500))
    events = []
    for now in range(0, 400, 100):
        requests = [
            add(engine, rng.randint(1, 20), rng.randrange(8), rng.randint(1, 200))
            for _ in range(15)
        ]
        if step := engine.start_step(now):
            engine.end_step(step)
            events += step.events
        for request in rng.sample(requests, 5):
            engine.abort(request)
            requests.remove(request)
        events += drain(engine, now + 1)
        assert all(request.finished for request in requests)
    copies = {medium: Counter() for medium in Medium}
    for event in events:
        counts = copies[event.medium]
        (counts.subtract if isinstance(event, Removed) else counts.update)(event.keys)
    assert sorted(copies[Medium.GPU].elements()) == sorted(engine.cache.contents())
    assert sorted((+copies[Medium.HOST]).values()) == [1] * 30
    assert engine.totals.loaded_tokens


@pytest.mark.parametrize("speed", [20, math.inf])
@pytest.mark.parametrize("as_fs", [False, True])
async def test_workers_share_a_pool_over_http(model_folder, speed, as_fs):
    pool = pool_of()
    config = WorkerConfig(block_size=BLOCK, speed=speed, pool_as_fs=as_fs)
    async with (
        SimWorker(model_folder, config, pool=pool) as first,
        SimWorker(model_folder, config, pool=pool) as second,
        aiohttp.ClientSession() as session,
    ):

        async def cached(worker, start, **params):
            body = {"prompt": list(range(start, start + 4 * BLOCK + 1)), "max_tokens": 2}
            body["kv_transfer_params"] = params
            async with session.post(worker.url + "/v1/completions", json=body) as reply:
                usage = (await reply.json())["usage"]
            while worker.engine.next_transfer < math.inf:
                await asyncio.sleep(0.01)
            return usage["prompt_tokens_details"]["cached_tokens"]

        assert [await cached(first, start) for start in (300, 301, 302)] == [0, 0, 0]
        assert await cached(second, 300) == 4 * BLOCK
        assert await cached(second, 301, max_load_tokens=BLOCK) == BLOCK
        pool.flush()
        assert await cached(second, 302) == 0
        async with session.get(second.url + "/metrics") as reply:
            text = await reply.text()
    tier = f'tier="1:{"fs" if as_fs else "ValkeyTier"}"}}'
    labels = '{engine="0",model_name="sim",'
    assert f"tiering_read_bytes_total{labels}{tier} {5.0 * BLOCK_BYTES}" in text
    assert f'source="external_kv_transfer"}} {5.0 * BLOCK}' in text
    assert (f"vllm:warmroute_pool_epoch{labels}{tier} 2.0" in text) != as_fs
