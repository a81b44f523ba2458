"""A conversation whose turns go to two replicas in turn."""

from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import cycle

import pytest

from tests.insights.support import Agent, admin, send
from tests.support.cluster import INSTANT, router_for, sim_workers, text
from warmroute.api import Api
from warmroute.index.server import embedded_server
from warmroute_bench.harness.edits import ADAPTER, EDITS

NAMED = {"X-NW-Conversation-ID": "one"}


@asynccontextmanager
async def two_replicas(tokenizer):
    config = replace(INSTANT, store_responses=True, adapters=(ADAPTER,))
    async with (
        embedded_server() as url,
        sim_workers(tokenizer, config) as (sim,),
        router_for([sim.url], redis=url) as first,
        router_for([sim.url], redis=url) as second,
    ):
        yield cycle((first, second))


async def causes(agent, routers, turns):
    found = []
    for _ in range(turns):
        agent.router = next(routers)
        found.append((await agent.step())["cause"])
    return found


@pytest.mark.parametrize("headers", [NAMED, None])
async def test_an_edit_that_both_see_is_counted_once(tokenizer, headers):
    async with two_replicas(tokenizer) as routers:
        agent = Agent(None, headers=headers)
        assert await causes(agent, routers, 2) == ["none"] * 2
        agent.messages[2].text = "[cleared]"
        assert await causes(agent, routers, 3) == ["pruning", "none", "none"]
        agent.session.tools.reverse()
        assert await causes(agent, routers, 3) == ["tools", "none", "none"]
        assert (await admin(agent.router, "insights"))["totals"]["breaks"] == 2


async def test_every_kind_of_edit_is_counted_once(tokenizer):
    async with two_replicas(tokenizer) as routers:
        for cause, edit in EDITS.items():
            agent = Agent(None, cause, headers={"X-NW-Conversation-ID": cause})
            steps = edit(agent.rng, agent.session)
            next(steps)
            await causes(agent, routers, 2)
            agent.work()
            next(steps, None)
            agent.router = next(routers)
            assert (await agent.send())["cause"] == cause
            assert await causes(agent, routers, 1) == ["none"], cause


async def test_an_edit_on_every_turn_is_counted_on_every_turn(tokenizer):
    async with two_replicas(tokenizer) as routers:
        agent = Agent(None, headers=NAMED)
        await causes(agent, routers, 2)
        # Further and further on, so that each turn also has the other replica's edit.
        for at in (2, 4, 6, 8):
            agent.messages[at].text = "[cleared]"
            assert await causes(agent, routers, 1) == ["pruning"]


async def test_a_chain_of_responses_is_one_conversation_on_both(tokenizer):
    async with two_replicas(tokenizer) as routers:
        body, turns = {"model": "sim", "input": text(300), "max_output_tokens": 2}, []
        for seed in range(4):
            turns.append(turn := await send(next(routers), body, Api.RESPONSES))
            body |= {"input": text(20, seed), "previous_response_id": turn["result"].json["id"]}
    assert [turn["conversation"]["turns"] for turn in turns] == [1, 2, 3, 4]
