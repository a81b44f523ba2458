"""What clients and workers see of the router."""

import json
import re

import anthropic
import openai
import pytest
from yarl import URL

from tests.support.clients import official_clients
from tests.support.cluster import CHAT, INSTANT, chat, cluster, router_for, sim_workers, text
from warmroute.api import Api
from warmroute_bench.worker import WorkerConfig


@pytest.fixture
async def pair(tokenizer):
    async with cluster(tokenizer) as running:
        yield running


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", list(Api))
async def test_official_clients_get_answers_and_a_hit_on_the_second(pair, api, stream):
    async with official_clients(pair.url, "sim") as clients:
        first, cold = await getattr(clients, api)(text(500), stream)
        second, warm = await getattr(clients, api)(text(500), stream)
    assert first and second
    assert cold == 0 and warm >= 448
    await pair.settle()
    async with pair.http.get(f"{pair.admin_url}/api/workers") as response:
        workers = (await response.json())["workers"]
    assert sum(worker["cached_tokens"] for worker in workers) == warm
    assert sum(worker["mispredictions"] for worker in workers) == 0


async def test_the_worker_receives_identical_bytes(pair):
    body = (
        '{ "model" : "sim",\r\n "max_tokens":2, "return_token_ids": true, "invented": {"n": 1.0e0},'
        '"messages":[{"role":"user","content":"caf\\u00e9 café \\/","mine":1}],'
        '"tools":[{"type":"function","function":{"name":"f",'
        '"parameters":{"properties":{"z":{},"a":{}}}}}], "seed": 12345678901234567890123 }\n'
    ).encode()
    assert (await pair.post(body)).status == 200
    assert pair.last_received().body == body


@pytest.mark.parametrize("options", [b"", b'"stream_options": {"include_usage": false},'])
async def test_usage_that_only_the_router_asked_for_is_hidden(pair, options):
    values = [b'[ {"role":"user", "content":"caf\\u00e9"} ]', b"1.0e0"]
    body = b'{"stream":true,%s"messages":%s,"temperature":%s,"max_tokens":3}' % (options, *values)
    headers = {"Content-Type": "application/json"}
    async with pair.http.post(pair.url + CHAT, data=body, headers=headers) as response:
        events = (await response.read()).split(b"\n\n")
    assert events[-2:] == [b"data: [DONE]", b""]
    assert all(json.loads(event[5:])["choices"] for event in events[:-2])
    sent = pair.last_received().body
    assert json.loads(sent)["stream_options"] == {"include_usage": True}
    assert all(value in sent for value in values)


async def test_a_body_saved_with_a_byte_order_mark_is_served(pair):
    assert (await pair.post(json.dumps(chat("Hi"), indent=2).encode("utf-8-sig"))).status == 200


async def test_headers_name_the_worker_and_carry_the_token_counts(pair):
    call = {"id": "1", "type": "function", "function": {"name": "read", "arguments": '{"a":1}'}}
    body = chat(text(300))
    body["messages"] += [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": text(200, seed=1)},
    ]
    result = await pair.post(body, headers={"x-request-id": "mine-1", "x-custom": "kept"})
    assert result.headers["x-request-id"] == "mine-1"
    assert re.fullmatch(r"worker-\d", result.headers["x-warmroute-worker"])
    assert int(result.headers["x-warmroute-prompt-tokens"]) == result.json["usage"]["prompt_tokens"]
    sent = pair.last_received().headers
    assert (sent["x-request-id"], sent["x-custom"]) == ("mine-1", "kept")
    assert (await pair.post(body)).headers["x-request-id"] != "mine-1"


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("POST", "/reset_prefix_cache"),
        ("POST", "/invocations"),
        ("POST", "/tokenize"),
        ("POST", "/v1/load_lora_adapter"),
        ("POST", "/v1/chat/completions/render"),
        ("POST", "/v1/chat/completions/../../../reset_prefix_cache"),
        ("POST", "/v1/chat/completions/%2e%2e/x"),
        ("GET", "/v1/chat/completions"),
        ("GET", "/metrics"),
        ("GET", "/kv_event_sources"),
    ],
)
async def test_nothing_outside_the_allow_list_is_forwarded(pair, method, path):
    url = URL(pair.url + path, encoded=True)
    async with pair.http.request(method, url, json=chat("Hi")) as response:
        assert response.status in (404, 405)
        assert "is not served" in (await response.json())["error"]["message"]
    assert not any(sim.received for sim in pair.sims)


async def test_embeddings_and_token_counts_go_by_load(pair):
    pair.sims[0].faults.freeze = pair.sims[1].faults.freeze = True
    async with pair.stream({"model": "sim", "input": "Hi"}, "/v1/responses") as held:
        busy = int(held.headers["x-warmroute-worker"][-1])
        pair.sims[1 - busy].faults.freeze = False
        for _ in range(4):
            vector = await pair.post({"model": "sim", "input": "Hi"}, "/v1/embeddings")
            count = await pair.post(chat("Hi"), "/v1/messages/count_tokens?beta=true")
            assert vector.worker == count.worker == 1 - busy
    assert vector.json["data"][0]["embedding"] and count.json["input_tokens"] > 0


async def test_models_are_merged_and_each_goes_to_its_own_workers(tokenizer):
    other = WorkerConfig(model="other", aliases=("alias",), adapters=("tuned",), speed=1000)
    async with (
        sim_workers(tokenizer, INSTANT, other, INSTANT) as sims,
        router_for([sim.url for sim in sims]) as running,
        official_clients(running.url, "sim") as clients,
    ):
        listed = [model.id async for model in clients.openai.models.list()]
        assert listed == ["sim", "other", "alias", "tuned"]
        results = []
        for model in ("other", "alias", "tuned", "tuned"):
            results.append(await running.post(chat(text(300), model=model)))
            await running.settle()
        assert {result.worker for result in results} == {1}
        assert [r.predicted for r in results] == [r.cached for r in results] == [0, 256, 0, 256]
        assert (await running.post(chat("Hi", model=None))).status == 400


async def test_a_follow_up_reaches_the_worker_that_stored_the_response(tokenizer):
    async with (
        cluster(tokenizer, 4, {"policy": "round-robin"}, store_responses=True) as running,
        official_clients(running.url, "sim") as clients,
    ):
        create, previous = clients.openai.responses.create, openai.omit
        for stream in (False, True, False, True):
            reply = await create(
                model="sim", input="Go", previous_response_id=previous, stream=stream
            )
            previous = [event async for event in reply][-1].response.id if stream else reply.id
        assert sum(any(r.path == "/v1/responses" for r in s.received) for s in running.sims) == 1


async def test_the_routers_own_key_never_stands_in_for_a_clients(tokenizer):
    async with cluster(tokenizer, 1, {"worker_api_key": "secret"}, api_key="secret") as running:
        async with official_clients(running.url, "sim", "secret") as clients:
            assert (await clients.chat("Hi", False))[0] and (await clients.messages("Hi", False))[0]
        async with official_clients(running.url, "sim", "wrong") as clients:
            with pytest.raises(openai.AuthenticationError):
                await clients.chat("Hi", False)
            with pytest.raises(anthropic.AuthenticationError) as raised:
                await clients.messages("Hi", False)
        assert raised.value.body["error"]["type"] == "authentication_error"
        assert (await running.post(chat("Hi"))).status == 401


async def test_metrics_count_requests_and_hits(pair):
    await pair.post(chat(text(300)))
    worker = f'worker="worker-{(await pair.post(chat(text(300)))).worker}"'
    async with pair.http.get(f"{pair.admin_url}/metrics") as response:
        metrics = await response.text()
    assert f"warmroute_worker_cached_tokens_total{{{worker}}} 256.0" in metrics
    assert f'warmroute_requests_total{{path="{CHAT}",status="200",{worker}}} 2.0' in metrics
    assert re.search(r'warmroute_tokenizations_total\{kind="local",.*\} 2.0', metrics)
