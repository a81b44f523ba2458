"""The router in front of two real vLLM workers. Prompts are short because a CPU prefills them."""

import asyncio
import re
from contextlib import ExitStack
from random import Random

import anthropic
import openai
import pytest

from tests.support.clients import official_clients
from tests.support.cluster import chat, router_for, text, until
from tests.support.vllm import SERVED, vllm_worker
from warmroute.api import Api
from warmroute.doctor.report import run_doctor
from warmroute.fleet.worker import Health
from warmroute.settings import Settings

BLOCK = 32
BLOCKS = 40


@pytest.fixture(scope="module")
def servers():
    """One of each endpoint form and hash form."""
    size = {"blocks": BLOCKS, "block_size": BLOCK}
    byte_hashes = {"VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES": "0"}
    with ExitStack() as stack:
        yield [
            stack.enter_context(vllm_worker(events="bind", **size)),
            stack.enter_context(vllm_worker(events="connect", env=byte_hashes, **size)),
        ]


@pytest.fixture
async def router(servers):
    async with router_for([server.url for server in servers], health_interval=0.5) as running:
        await until(lambda: all(w.problem is None and w.reader.encoder for w in running.workers))
        yield running


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", list(Api))
async def test_official_clients_get_answers_and_a_hit_on_the_second(router, api, stream):
    prompt = f"{api} {stream} " + text(150, seed=f"{api} {stream}")
    async with official_clients(router.url, SERVED) as clients:
        first, cold = await getattr(clients, api)(prompt, stream)
        second, warm = await getattr(clients, api)(prompt, stream)
    assert first and second
    assert cold == 0 and warm >= 128
    counts = router.workers[0].reader.counts
    assert (counts["local"], counts["mismatch"]) == (2, 0) and counts["checked"]


async def test_the_other_routes_and_errors_work_in_the_official_clients(router):
    messages = [{"role": "user", "content": "Hello"}]
    too_long = [{"role": "user", "content": text(3000)}]
    async with official_clients(router.url, SERVED) as clients:
        assert [model.id async for model in clients.openai.models.list()] == [SERVED]
        count = await clients.anthropic.messages.count_tokens(model=SERVED, messages=messages)
        chunks = await clients.openai.chat.completions.create(
            model=SERVED, messages=messages, max_tokens=3, stream=True
        )
        assert all([chunk.choices and not chunk.usage async for chunk in chunks])
        assert int(chunks.response.headers["x-warmroute-prompt-tokens"]) == count.input_tokens
        with pytest.raises(openai.BadRequestError, match="context length"):
            await clients.openai.chat.completions.create(model=SERVED, messages=too_long)
        with pytest.raises(anthropic.BadRequestError) as raised:
            await clients.anthropic.messages.create(model=SERVED, messages=messages, max_tokens=-1)
        assert raised.value.body["type"] == "error"


async def test_a_client_that_leaves_stops_the_generation(router, servers):
    body = chat("Count.", model=SERVED, max_tokens=1100, ignore_eos=True)

    async def total(metric):
        pages = [
            await (await router.http.get(f"{server.url}/metrics")).text() for server in servers
        ]
        return sum(map(float, re.findall(rf"^vllm:{metric}{{.*}} (\S+)", "".join(pages), re.M)))

    before = await total("generation_tokens_total")
    async with router.stream(body) as response:
        while not await total("num_requests_running"):
            await response.content.readany()
    while await total("num_requests_running"):
        await asyncio.sleep(0.1)
    assert await total("generation_tokens_total") - before < 500


async def test_doctor_finds_nothing_missing(servers, capsys):
    assert await run_doctor(Settings(workers=[s.url for s in servers])), capsys.readouterr().out


async def test_predictions_hold_through_evictions_and_a_restart(router, servers):
    """Sixteen conversations need about 1.5 times the two caches. Nothing waits for events."""
    rng, results = Random(0), []
    system = text(40, seed="system")
    histories = [[text(110, seed=number)] for number in range(16)]
    for step in range(200):
        if step == 100:
            await asyncio.to_thread(servers[0].kill)
            await until(lambda: router.workers[0].health is Health.DOWN)
            await asyncio.to_thread(servers[0].restart)
            await until(lambda: router.workers[0].health is Health.UP)
        history = histories[min(rng.randrange(16), rng.randrange(24))]
        salt = "tenant" if rng.random() < 0.05 else None
        body = chat(*history, system=system, model=SERVED, temperature=0, cache_salt=salt)
        results.append(result := await router.post(body))
        history += [result.json["choices"][0]["message"]["content"], text(12, seed=f"turn {step}")]
        if len(history) > 9:
            del history[1:]

    exact = sum(result.predicted == result.cached for result in results)
    hits = sum(result.cached >= 128 for result in results)
    print(f"{exact} of {len(results)} predictions exact; {hits} hits")
    assert exact >= 0.99 * len(results)
    # Far more misses than first turns, so there were evictions; and both workers took part.
    assert 60 < hits < 165
    assert {result.worker for result in results[100:]} == {0, 1}
