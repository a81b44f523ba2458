import asyncio
import json

import aiohttp
import openai
import pytest
from aiohttp import web

from tests.support.clients import official_clients
from tests.support.cluster import CHAT, chat, cluster, text, until
from tests.support.scripted import scripted_worker
from warmroute.api import Api
from warmroute.router import run_router
from warmroute.settings import Settings

KEYS = {"api_keys": ["one", "two"], "tenants": {"team": {"keys": ["three", "four"]}}}


def key(value):
    return {"Authorization": f"Bearer {value}"}


@pytest.mark.parametrize("api", list(Api))
async def test_tenants_share_no_cache_and_a_tenants_keys_do(tokenizer, api):
    cached = []
    async with cluster(
        tokenizer, 1, KEYS | {"worker_api_key": "inner"}, api_key="inner"
    ) as running:
        for value in ("one", "one", "two", "three", "four"):
            async with official_clients(running.url, "sim", value) as clients:
                cached.append((await getattr(clients, api)(text(300), True))[1] > 0)
        sent = running.last_received(api.path).headers
    assert cached == [False, True, False, False, True]
    assert (sent["Authorization"], sent.get("x-api-key")) == ("Bearer inner", None)


async def test_a_client_salt_narrows_and_cannot_reach_another_tenant(tokenizer):
    async with cluster(tokenizer, 1, KEYS) as running:
        await running.post(chat(text(300)), headers=key("one"))
        stolen = json.loads(running.last_received().body)["cache_salt"]
        tries = [("two", stolen), ("one", "mine"), ("one", "mine"), ("two", "mine"), ("one", None)]
        results = [
            await running.post(chat(text(300), cache_salt=salt), headers=key(value))
            for value, salt in tries
        ]
    assert [r.cached for r in results] == [r.predicted for r in results] == [0, 0, 256, 0, 256]


async def test_only_the_probes_need_no_key(tokenizer):
    async with cluster(tokenizer, 1, KEYS) as running:
        for path in (CHAT, "/v1/messages", "/v1/embeddings", "/v1/cache/warm", "/nothing"):
            for headers in ({}, key("wrong"), {"Authorization": "Basic one"}, key("")):
                assert (await running.post(chat("Hi"), path, headers)).status == 401
        for path, status in [("/v1/models", 401), ("/health", 200), ("/ready", 200)]:
            async with running.http.get(running.url + path) as response:
                assert response.status == status
        assert not running.sims[0].received


CONTROLS = {
    "priority": -9,
    "kv_transfer_params": {"a": 1},
    "ec_transfer_params": {},
    "vllm_xargs": {},
}


@pytest.mark.parametrize("trusted", [False, True])
async def test_engine_controls_are_removed_unless_clients_are_trusted(tokenizer, trusted):
    headers = {"X-Vllm-Priority": "-9", "X-data-parallel-rank": "3"}
    async with cluster(tokenizer, 1, {"trust_clients": trusted}) as running:
        assert (await running.post(chat("Hi", **CONTROLS), headers=headers)).status == 200
        sent = running.last_received()
        assert json.loads(sent.body) == chat("Hi", **CONTROLS if trusted else {})
        assert ("X-Vllm-Priority" in sent.headers) == trusted
        assert "X-data-parallel-rank" not in sent.headers
        full = await running.post(chat("Hi", vllm_xargs={"kv_cache_report_mode": "full"}))
        assert full.status == (400 if trusted else 200)


async def test_a_priority_class_reaches_the_worker(tokenizer):
    async with cluster(
        tokenizer, 1, {"tenants": {"t": {"keys": ["k"], "priority": "low"}}}
    ) as running:
        await running.post(chat("Hi", priority=-9), headers=key("k"))
        assert json.loads(running.last_received().body)["priority"] == 1


async def test_a_rate_limit_is_each_tenants_own(tokenizer):
    async with cluster(tokenizer, 1, KEYS | {"requests_per_minute": 1}) as running:
        results = [await running.post(chat("Hi"), headers=key(k)) for k in ("one", "one", "two")]
    assert [result.status for result in results] == [200, 429, 200]
    assert "1 requests a minute" in results[1].json["error"]["message"]
    assert 20 < int(results[1].headers["Retry-After"]) <= 50


async def test_a_concurrency_limit_frees_up_when_a_client_leaves(tokenizer):
    async with cluster(tokenizer, 1, KEYS | {"max_concurrent": 1}) as running:
        running.sims[0].faults.freeze = True
        first = asyncio.create_task(running.post(chat("Hi"), headers=key("three")))
        await until(lambda: running.workers[0].in_flight)
        assert (await running.post(chat("Hi"), headers=key("four"))).status == 429
        first.cancel()
        await until(lambda: running.idle)
        running.sims[0].faults.freeze = False
        assert (await running.post(chat("Hi"), headers=key("four"))).status == 200


async def test_a_stored_response_is_only_its_tenants_to_use(tokenizer):
    async with (
        cluster(tokenizer, 2, KEYS, store_responses=True) as running,
        official_clients(running.url, "sim", "one") as owner,
        official_clients(running.url, "sim", "two") as other,
    ):
        made = await owner.openai.responses.create(model="sim", input="Hi")
        follow_up = {"model": "sim", "input": "More", "previous_response_id": made.id}
        assert (await owner.openai.responses.create(**follow_up)).output_text
        for sim in running.sims:
            sim.received.clear()
        responses = other.openai.responses
        for attempt in (
            responses.create(**follow_up),
            responses.retrieve(made.id),
            responses.cancel(made.id),
        ):
            with pytest.raises(openai.NotFoundError, match="not found"):
                await attempt
        assert (await running.post(follow_up, "/v1/cache/warm", key("two"))).status == 404
        assert not any(sim.received for sim in running.sims)


async def test_tenants_cannot_name_each_others_media(tokenizer):
    body = chat([{"type": "image_url", "image_url": None, "uuid": "img-1"}])
    names = []
    async with cluster(tokenizer, 1, KEYS) as running:
        for value in ("one", "two", "one"):
            await running.post(body, headers=key(value))
            names.append(
                json.loads(running.last_received().body)["messages"][0]["content"][0]["uuid"]
            )
        assert not any(b"img-1" in received.body for received in running.sims[0].received)
    assert names[0] == names[2] != names[1]


async def test_tenants_share_no_cached_tokens(tokenizer):
    async with cluster(tokenizer, 1, KEYS) as running:
        segments, sizes = running.workers[0].reader.encoder.segmenter.segments, []
        for value in ("one", "one", "two"):
            await running.post(chat(text(5000), "Yes", "More"), headers=key(value))
            sizes.append(segments.used_bytes)
    assert 0 < sizes[0] == sizes[1] < sizes[2]


async def test_a_limit_can_be_lifted_from_a_tenant_that_is_past_it(tokenizer):
    async with cluster(tokenizer, 1, KEYS | {"requests_per_minute": 1}) as running:
        for status in (200, 429):
            assert (await running.post(chat("Hi"), headers=key("one"))).status == status
        running.control.reload(Settings(workers=[running.sims[0].url], **KEYS))
        assert (await running.post(chat("Hi"), headers=key("one"))).status == 200


IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": None, "uuid": "img-1"}]}
BILLED = {"role": "system", "content": "x-anthropic-billing-header: cch=1;\nBe brief."}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/embeddings", {"input": [[IMAGE]]}),
        (CHAT, {"messages": [BILLED, IMAGE], "priority": 1}),
    ],
    ids=["batch", "stabilised"],
)
async def test_no_route_takes_a_clients_media_name_or_priority_to_a_worker(tokenizer, path, body):
    bodies = []

    async def note(request):
        bodies.append(await request.read())
        return web.json_response({})

    routes = dict.fromkeys(("completions", "embeddings", "render"), note)
    async with scripted_worker(tokenizer, **routes) as (url, _):
        settings = Settings(workers=[url], port=0, admin_port=0, stabilise=True, **KEYS)
        async with run_router(settings) as router, aiohttp.ClientSession() as http:
            (await http.post(router.url + path, json=body, headers=key("one"))).close()
    assert any(b"cache_salt" in sent and b"uuid" in sent for sent in bodies)
    assert not any(b"img-1" in sent or b"priority" in sent for sent in bodies)
