import pytest

from tests.insights.support import BLOCK, CHAT_LIKE, Agent, admin, send
from tests.support.cluster import chat, cluster, text
from warmroute.insights.stabiliser import _without_billing
from warmroute_bench.harness.session import SCHEMA
from warmroute_bench.traffic.dialects import Tool

LINE = "x-anthropic-billing-header: cch=1;"


@pytest.fixture
async def router(tokenizer):
    async with cluster(tokenizer, 1, {"stabilise": True}) as running:
        yield running


@pytest.mark.parametrize("api", CHAT_LIKE)
async def test_tools_keep_their_first_order_and_the_saving_is_reported(router, api):
    agent = Agent(router, api=api)
    first = await agent.send()
    agent.session.tools.reverse()
    turn = await agent.step()
    assert turn["cause"] == "none"
    assert 0 < first["prompt_tokens"] - turn["stabiliser_saved"] < 2 * BLOCK
    # The client's own order is now steady, so it would have hit without help.
    assert (await agent.step())["stabiliser_saved"] == 0
    assert (await admin(router, "insights"))["totals"]["stabiliser_saved"] == turn[
        "stabiliser_saved"
    ]


async def test_a_new_tool_goes_last_and_a_removed_one_stays_removed(router):
    agent = Agent(router)
    await agent.send()
    agent.session.tools.insert(0, Tool("aardvark", "A tool.", SCHEMA))
    turn = await agent.step()
    assert (turn["where"], turn["detail"]) == ("tools[7]", "tool added: aardvark")
    assert turn["stabiliser_saved"] > 300
    del agent.session.tools[1]
    assert (await agent.step())["detail"] == "tool removed: bash"


async def test_a_billing_line_is_dropped_and_credited_only_where_vllm_would_keep_it(router):
    for lead, saves in (("Gateway.\n", True), ("", False)):
        for cch in "12":
            system = f"{lead}x-anthropic-billing-header: cch={cch};\nBe brief."
            turn = await send(router, chat(text(400, seed=lead), system=system))
        assert (turn["kind"], turn["cause"]) == ("next", "none")
        assert (turn["stabiliser_saved"] > 300) == saves


def test_the_line_is_dropped_from_instructions_only():
    blocks = [{"type": "text", "text": LINE}, {"type": "text", "text": "Be brief."}]
    body = {"system": blocks, "messages": [{"role": "user", "content": LINE}]}
    assert _without_billing(body) == {"system": blocks[1:]}


async def test_odd_tools_are_left_for_the_worker_to_judge(router):
    odd = chat("Hi", tools=[1, None, {"function": 3}, {"name": []}], system=LINE)
    assert (await router.post(odd)).status in (200, 400)
