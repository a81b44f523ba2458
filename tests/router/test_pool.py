"""The router's use of lower tiers, on simulated workers."""

import asyncio
import json
import math

import pytest

from tests.support.cluster import CHAT, chat, cluster, text, until
from warmroute_bench.worker import SimPool

GB = 1e9
HISTORY = text(6000)


def new_pool(bytes_per_second=50 * GB):
    return SimPool(1_000_000, bytes_per_second)


def transfer_params(sim):
    body = [received.body for received in sim.received if received.path == CHAT][-1]
    return json.loads(body).get("kv_transfer_params", {})


def all_written(running):
    return all(sim.engine.offload.next_write == math.inf for sim in running.sims)


async def stored(running, body):
    """Send a request, and wait for its blocks to reach the pool."""
    result = await running.post(body)
    await until(lambda: all_written(running))
    return result


async def moved(running, history, meanwhile=lambda: None):
    """The second turn of a conversation whose first worker was drained after the first."""
    await running.admin("POST", "/api/workers/worker-0/resume")
    await running.admin("POST", "/api/workers/worker-1/drain")
    await stored(running, chat(history))
    meanwhile()
    await running.admin("POST", "/api/workers/worker-0/drain")
    await running.admin("POST", "/api/workers/worker-1/resume")
    second = await running.post(chat(history, "Yes", "Go on"))
    assert second.worker == 1
    return second


@pytest.mark.parametrize("pool_as_fs", [False, True])
async def test_a_drained_workers_conversation_is_loaded_elsewhere(tokenizer, pool_as_fs):
    pool = new_pool()
    async with cluster(tokenizer, pool=pool, pool_as_fs=pool_as_fs) as running:
        second = await moved(running, HISTORY)
        assert second.predicted == second.cached > 5900
        workers = (await running.admin("GET", "/api/workers")).json["workers"]
        assert workers[second.worker]["loaded_tokens"] == second.cached


async def test_a_drain_lets_streams_finish_and_can_wait_for_them(tokenizer):
    async with cluster(tokenizer, speed=1) as running:
        async with running.stream(chat("Hi", max_tokens=200)) as response:
            name = response.headers["x-warmroute-worker"]
            drain = asyncio.create_task(running.admin("POST", f"/api/workers/{name}/drain?wait"))
            await until(lambda: any(worker.draining for worker in running.workers))
            assert (await running.post(chat("Hi"))).headers["x-warmroute-worker"] != name
            assert (await response.read()).endswith(b"data: [DONE]\n\n")
        assert (await drain).json["in_flight"] == 0
        assert (await running.admin("POST", "/api/workers/nobody/drain")).status == 404


async def test_only_the_operator_can_drain(tokenizer):
    path = "/api/workers/worker-0/drain"
    async with cluster(tokenizer, 1) as running:
        for headers in ({"Origin": "http://page.example"}, {"Host": "rebound.example"}):
            assert (await running.admin("POST", path, headers)).status == 403
        assert not running.workers[0].draining
    async with cluster(tokenizer, 1, {"admin_token": "secret"}) as running:
        assert (await running.admin("POST", path)).status == 401
        assert (await running.admin("POST", path, {"Authorization": "Bearer secret"})).status == 200


async def test_a_pool_slower_than_recompute_earns_no_credit_until_it_recovers(tokenizer):
    pool = new_pool(0.5 * GB)
    async with cluster(tokenizer, pool=pool, speed=1) as running:
        await moved(running, text(2000, seed=1))
        loads = running.workers[1].target.rates.loads
        await until(lambda: loads.token_seconds)
        second = await moved(running, HISTORY)
        assert second.predicted == 0
        assert second.cached == transfer_params(running.sims[1])["max_load_tokens"] == 1024

        pool.bytes_per_second = 500 * GB
        for seed in range(2, 12):
            # Stands in for the half minute between trial loads.
            loads.tried_at, slow = -math.inf, loads.token_seconds
            if (await moved(running, text(6000, seed))).predicted:
                return
            await until(lambda slow=slow: loads.token_seconds < slow)
        pytest.fail("the pool was never credited again")


async def test_a_flushed_pool_is_no_longer_credited(tokenizer):
    pool = new_pool()
    async with cluster(tokenizer, pool=pool) as running:
        first = await stored(running, chat(HISTORY))
        pool.flush()
        await until(lambda: running.workers[0].target.pool.tokens == 0)
        running.workers[first.worker].draining = True
        second = await running.post(chat(HISTORY, "Yes", "Go on"))
        assert (second.status, second.predicted, second.cached) == (200, 0, 0)


async def test_a_pool_that_delivers_nothing_is_flagged(tokenizer, caplog):
    pool = new_pool()
    async with cluster(tokenizer, pool=pool) as running:
        for seed in range(5):
            second = await moved(running, text(2000, seed), meanwhile=pool.store.clear)
        assert second.predicted == 0
        await until(lambda: "worker-1 finds little in the pool" in caplog.text)


async def test_host_memory_is_credited(tokenizer):
    async with cluster(tokenizer, 1, capacity_tokens=4096, host_tokens=20_000) as running:
        for seed in (0, 1, 2):
            await running.post(chat(text(3000, seed)))
            await running.settle()
        await until(lambda: running.workers[0].target.host.confirmed_blocks >= 3 * 46)
        again = await running.post(chat(text(3000, 0)))
        assert again.predicted == again.cached > 2900


async def test_marks_become_retention_for_the_worker(tokenizer):
    hour = {"type": "ephemeral", "ttl": "1h"}
    system = [{"type": "text", "text": text(2000), "cache_control": hour}]
    content = [{"type": "text", "text": text(500, 1), "cache_control": {"type": "ephemeral"}}]
    body = chat(content) | {"system": system, "kv_transfer_params": {"mine": 1}}
    async with cluster(tokenizer, 1, {"trust_clients": True}, pool=new_pool()) as running:
        result = await running.post(body, "/v1/messages")
        sent = json.loads(running.last_received("/v1/messages").body)["kv_transfer_params"]
        (whole, usual), (head, asked) = sent["warmroute_retain"]
        assert (whole, usual) == (int(result.headers["x-warmroute-prompt-tokens"]), 1800)
        assert (whole - head, asked) == (pytest.approx(500, abs=30), 3600)
        assert sent["mine"] == 1

        await running.post(chat(content))
        assert not transfer_params(running.sims[0])
        assert (await running.post(chat("Hi", prompt_cache_retention="forever"))).status == 400


async def test_marks_change_nothing_without_our_pool(tokenizer):
    body = json.dumps(chat(HISTORY, prompt_cache_retention="24h")).encode()
    async with cluster(tokenizer, 1) as running:
        await running.post(body)
        assert running.last_received().body == body


async def test_a_prompt_cache_key_is_a_hint_and_no_more(tokenizer):
    async with cluster(tokenizer, 4) as running:
        bodies = [chat(text(200, seed), prompt_cache_key="k") for seed in range(1, 6)]
        (hinted,) = {(await running.post(body)).worker for body in bodies}
        home = (await running.post(chat(HISTORY))).worker
        assert home != hinted
        assert (await running.post(chat(HISTORY, prompt_cache_key="k"))).worker == home


@pytest.mark.parametrize("agents", [8, 24])
async def test_sub_agents_on_one_cold_prefix_prefill_it_once(tokenizer, agents):
    prefix = text(30_000)
    async with cluster(tokenizer, 4, pool=new_pool(), speed=1) as running:

        async def agent(number):
            async with running.stream(chat(f"Task {number}", system=prefix)) as response:
                await response.read()

        await asyncio.gather(*map(agent, range(agents)))
        assert sum(sim.engine.totals.prefill_tokens for sim in running.sims) < 45_000


WARM = {
    "chat": (CHAT, chat(HISTORY, stream=True, max_tokens=500, stream_options={})),
    "completions": ("/v1/completions", {"prompt": HISTORY}),
    "responses": ("/v1/responses", {"input": HISTORY, "instructions": "Be brief."}),
    "messages": (
        "/v1/messages",
        chat(HISTORY, max_tokens=2000)
        | {"system": "Be brief.", "thinking": {"type": "enabled", "budget_tokens": 1024}},
    ),
}


@pytest.mark.parametrize(("path", "body"), WARM.values(), ids=WARM)
async def test_warming_returns_once_another_worker_can_load_the_prompt(tokenizer, path, body):
    pool = new_pool()
    async with cluster(tokenizer, pool=pool, speed=1) as running:
        first = await running.post(body, "/v1/cache/warm")
        written = first.json["written_tokens"]
        assert (first.json["cached_tokens"], first.json["pooled"]) == (0, True)
        assert written > 5900 and all_written(running)
        assert running.sims[first.worker].engine.totals.generated_tokens == 1

        again = (await running.post(body, "/v1/cache/warm")).json
        assert (again["cached_tokens"], again["written_tokens"]) == (written, 0)
        running.workers[first.worker].draining = True
        real = await running.post(
            body | {"stream": False, "stream_options": None, "max_tokens": 2}, path
        )
        assert real.predicted == written == running.sims[real.worker].engine.totals.loaded_tokens


async def test_warming_works_without_a_pool_and_names_bad_input(tokenizer):
    async with cluster(tokenizer) as running:
        warmed = (await running.post(chat(HISTORY), "/v1/cache/warm")).json
        assert not warmed["pooled"]
        assert (await running.post(chat(HISTORY))).cached == warmed["written_tokens"]
        for body, path in [({}, ""), (chat(messages=[1]), ""), (chat("Hi"), "?api=soap")]:
            assert (await running.post(body, f"/v1/cache/warm{path}")).status == 400
