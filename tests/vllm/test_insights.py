"""Breaks on one real vLLM worker, where the tokens lost are held against its `cached_tokens`."""

from datetime import timedelta

import pytest

from tests.insights.support import Agent, send
from tests.support.cluster import chat, router_for, text, until
from tests.support.vllm import SERVED, template_path, vllm_worker
from warmroute_bench.harness.session import Message, tool_round

BLOCK = 32
BLOCKS = 48
# Qwen3 shows its thinking switch only in the generation prompt. Others print the effort first.
EFFORT_FIRST = "{%- if reasoning_effort %}Reasoning: {{ reasoning_effort }}\n{% endif %}\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(EFFORT_FIRST + template_path("qwen3").read_text())
    with vllm_worker(f"--chat-template={template}", blocks=BLOCKS, block_size=BLOCK) as worker:
        yield worker


@pytest.fixture
async def agent(server, request):
    """It has a short prompt, since a CPU prefills it."""
    async with router_for([server.url], health_interval=0.5) as router:
        await until(lambda: all(w.problem is None and w.reader.encoder for w in router.workers))
        agent = Agent(router, request.node.name, rounds=0)
        agent.session.model, agent.session.system = SERVED, text(70, seed=request.node.name)
        del agent.session.tools[2:]
        agent.work = lambda: agent.messages.extend(tool_round(agent.rng, 20))
        agent.work()
        yield agent
        assert router.workers[0].reader.counts["mismatch"] == 0


def check(cause, before, turn):
    missed = before["prompt_tokens"] - turn["result"].cached
    print(f"{cause}: {turn['tokens_lost']} tokens lost, {missed} missed by the worker")
    assert turn["cause"] == cause
    assert turn["tokens_lost"] > 2 * BLOCK and abs(missed - turn["tokens_lost"]) < BLOCK
    if cause != "eviction":
        assert 0 <= turn["first_changed_token"] - turn["result"].cached < BLOCK


async def test_effort_breaks_where_the_template_prints_it(agent):
    await agent.send()
    agent.session.thinking = False
    assert (await agent.step())["cause"] == "none"
    before = await agent.step()
    assert before["cause"] == "none"
    check("effort", before, await agent.step(reasoning_effort="high"))


async def test_tools(agent):
    before = await agent.send()
    agent.session.tools.reverse()
    check("tools", before, await agent.step())


async def test_date(agent):
    before = await agent.send()
    agent.session.now += timedelta(days=1, minutes=1)
    check("date", before, await agent.step())


async def test_template(agent):
    await agent.send()
    before = await agent.step()
    assert before["cause"] == "none"
    agent.messages += [Message("assistant", "Done."), Message("user", "Now the tests.")]
    check("template", before, turn := await agent.send())
    assert turn["where"] == "messages[2]"


async def test_eviction(agent):
    before = await agent.send()
    await send(agent.router, chat(text((BLOCKS - 8) * BLOCK), model=SERVED))
    check("eviction", before, await agent.step())
