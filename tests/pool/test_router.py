"""Conversations moving between two real vLLM workers, through the router and a real Valkey."""

import asyncio
import json
import time

import pytest

from tests.support.cluster import CHAT, chat, router_for, text, until
from tests.support.pool import MIB, metric, pool_flags, valkey
from tests.support.vllm import SERVED, require_vllm, vllm_workers
from warmroute.doctor.report import run_doctor
from warmroute.settings import Settings

pytestmark = pytest.mark.pool

TOKENS = 3000
# Unmarked blocks last this long, and marked ones as much longer as the mark asks.
DAY = 86_400
GREEDY = {"model": SERVED, "temperature": 0, "max_tokens": 16, "ignore_eos": True}


@pytest.fixture(scope="module")
def store():
    with valkey(2048 * MIB) as server:
        yield server


@pytest.fixture(scope="module")
def servers(store):
    require_vllm()
    with vllm_workers(2, *pool_flags(store.url, cpu_bytes=384 * MIB)) as workers:
        yield workers


@pytest.fixture
async def router(servers):
    async with router_for([server.url for server in servers], health_interval=0.3) as running:
        await until(lambda: all(w.target.pool and w.reader.encoder for w in running.workers), 90)
        yield running


def content(answer):
    return answer["choices"][0]["message"]["content"]


async def second_turn(router, servers, seed):
    """Plays a first turn on worker 0. Returns the second, and its output as a local hit there."""
    await router.admin("POST", "/api/workers/worker-1/drain")
    history = text(TOKENS, seed)
    warmed = await router.post(chat(history, **GREEDY), "/v1/cache/warm")
    assert warmed.worker == 0 and warmed.json["pooled"] and warmed.json["written_tokens"] > 2800
    body = chat(history, "Noted.", "Repeat the first words.", **GREEDY)
    # The second of these starts from the same block boundary as a load will.
    for _ in range(2):
        async with router.http.post(servers[0].url + CHAT, json=body) as response:
            local = await response.json()
    return body, content(local)


async def assert_loaded_on_the_other_worker(router, servers, body, expected):
    before = metric(servers[1], "external_prefix_cache_hits_total")
    moved = await router.post(body)
    prompt_tokens = moved.json["usage"]["prompt_tokens"]
    loaded = metric(servers[1], "external_prefix_cache_hits_total") - before
    print(f"{loaded:.0f} of {prompt_tokens} tokens loaded; {moved.predicted} predicted")
    assert moved.worker == 1
    assert prompt_tokens >= TOKENS
    assert min(loaded, moved.cached, moved.predicted) >= 0.9 * prompt_tokens
    assert content(moved.json) == expected


async def test_doctor_sees_the_pool(servers, capsys):
    assert await run_doctor(Settings(workers=[server.url for server in servers]))
    assert capsys.readouterr().out.count("shares KV through a warmroute pool") == 2


async def test_eight_sub_agents_prefill_their_prefix_once(router, servers):
    def computed():
        asked, local, loaded = (
            sum(metric(server, name) for server in servers)
            for name in (
                "prompt_tokens_total",
                "prefix_cache_hits_total",
                "external_prefix_cache_hits_total",
            )
        )
        return asked - local - loaded

    before, prefix = computed(), text(1000, "fan-out")
    bodies = [chat(f"Task {n}", system=prefix, model=SERVED) for n in range(8)]
    results = await asyncio.gather(*map(router.post, bodies))
    assert sorted(result.cached for result in results) == [0] + [896] * 7
    assert computed() - before < 1000 + 8 * 150


async def test_a_marked_prefix_is_retained_in_the_store(router, servers, store):
    mark = {"type": "ephemeral", "ttl": "5h"}
    system = [{"type": "text", "text": text(1100, "marked"), "cache_control": mark}]
    body = chat(text(300, "unmarked"), model=SERVED) | {"system": system}
    before = store.blocks()
    assert (await router.post(body, "/v1/cache/warm")).json["pooled"]

    def lasting():
        return [
            store.client.ttl(name + b":sum") > DAY + 4 * 3600 for name in store.blocks() - before
        ]

    await until(lambda: sum(lasting()) == 1100 // 128)
    assert len(lasting()) > sum(lasting())


async def test_a_second_tenant_gets_nothing_of_the_first_from_any_tier(servers):
    body = chat(text(400, "tenants"), model=SERVED)
    async with router_for([server.url for server in servers], api_keys=["one", "two"]) as router:
        await until(lambda: all(w.target.pool and w.reader.encoder for w in router.workers), 90)

        async def send(key, worker, path=CHAT):
            for number, each in enumerate(router.workers):
                each.draining = number != worker
            return await router.post(body, path, {"x-api-key": key})

        assert (await send("one", 0, "/v1/cache/warm")).json["pooled"]
        # On worker 1 the prompt could come only from the pool, as it then does for its owner.
        assert (await send("two", 1)).cached == 0
        assert (await send("one", 1)).cached == 384
        body = chat(text(400, "on the GPU"), model=SERVED)
        assert [(await send(key, 0)).cached for key in ("one", "two", "one")] == [0, 0, 384]


async def test_a_conversation_moved_by_drain(router, servers):
    body, expected = await second_turn(router, servers, "drain")
    await router.admin("POST", "/api/workers/worker-1/resume")
    await router.admin("POST", "/api/workers/worker-0/drain?wait")
    await assert_loaded_on_the_other_worker(router, servers, body, expected)


async def test_a_conversation_moved_by_overload(router, servers):
    body, expected = await second_turn(router, servers, "overload")
    other = json.dumps(chat(text(TOKENS, "other work"), model=SERVED)).encode()
    busy = asyncio.create_task(router.post(other))
    await until(lambda: router.workers[0].target.load.queue.wait(time.monotonic()) > 1)
    await router.admin("POST", "/api/workers/worker-1/resume")
    await assert_loaded_on_the_other_worker(router, servers, body, expected)
    busy.cancel()


async def test_a_conversation_whose_worker_is_killed(router, servers):
    body, expected = await second_turn(router, servers, "kill")
    await router.admin("POST", "/api/workers/worker-1/resume")
    servers[0].kill()
    await assert_loaded_on_the_other_worker(router, servers, body, expected)
