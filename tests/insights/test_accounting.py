import pytest

from tests.insights.support import BLOCK, Agent, admin, recorded, send
from tests.support.cluster import chat, cluster, text, until
from warmroute.api import Api
from warmroute.insights.accounting import Tariff, split

SIZES = range(8000, 18_001, 2000)


def test_six_growing_requests_cost_what_each_way_of_caching_should():
    tariff = Tariff(1.0, 1.25, 0.1, 700, 380)

    def share(cacheable):
        stored = [0, *map(cacheable, SIZES)]
        turns = [split(size, stored[n], 0, 0, stored[n + 1]) for n, size in enumerate(SIZES)]
        cost, without_cache, _ = map(sum, zip(*map(tariff.costs, turns), strict=True))
        return round(cost / without_cache, 2)

    assert [share(lambda _: 0), share(lambda _: 8000), share(lambda size: size)] == [1, 0.56, 0.37]


@pytest.mark.parametrize(("caching", "share"), [(True, 0.37), (False, 1)])
async def test_the_router_bills_them_from_usage(tokenizer, caching, share):
    async with cluster(tokenizer, 1, {"input_price": 3}, prefix_caching=caching) as router:
        for size in SIZES:
            body = {"model": "sim", "prompt": [n % 251 for n in range(size)], "max_tokens": 1}
            totals = (await send(router, body, Api.COMPLETIONS))["conversation"]
    assert (totals["turns"], totals["breaks"]) == (6, 0)
    assert totals["cost_without_cache"] == pytest.approx(78_000 * 3 / 1e6)
    assert round(totals["cost"] / totals["cost_without_cache"], 2) == share


async def test_a_break_is_billed_for_the_tokens_that_it_recomputes(tokenizer):
    async with cluster(tokenizer, 1, {"decode_watts": 0}) as router:
        agent = Agent(router, rounds=8)
        await agent.send()
        warm = await agent.step()
        agent.session.system += " Be brief."
        turn = await agent.step()
        overview = await admin(router, "insights")
    tokens = turn["tokens"]
    assert warm["tokens"]["recomputed"] == warm["break_cost"] == warm["break_energy_wh"] == 0
    assert tokens["read"] == turn["result"].cached
    assert tokens["read"] + tokens["recomputed"] == warm["prompt_tokens"]
    assert turn["prompt_tokens"] == turn["result"].json["usage"]["prompt_tokens"]
    assert tokens["uncached"] < BLOCK
    assert turn["break_cost"] == pytest.approx(tokens["recomputed"] * 1.15 / 1e6)
    assert 0.7 * turn["energy_wh"] < turn["break_energy_wh"] < turn["energy_wh"]
    (client,) = overview["clients"]
    assert client["breaks_per_100_turns"] == pytest.approx(100 / 3)
    assert [cause["cause"] for cause in client["causes"]] == ["system_prompt"]
    assert sum(bar["turns"] for bar in overview["timeline"]["bars"]) == 3


async def test_tokens_from_a_lower_tier_count_as_loaded_and_are_no_break(tokenizer):
    async with cluster(tokenizer, 1, capacity_tokens=4096, host_tokens=50_000) as router:
        agent = Agent(router)
        first = await agent.send()
        await send(router, chat(text(3900)))
        await router.settle()
        await until(lambda: router.workers[0].target.host.confirmed_blocks > 80)
        turn = await agent.step()
    assert turn["cause"] == "none"
    assert turn["tokens"]["loaded"] > first["prompt_tokens"] - 4 * BLOCK


async def test_a_stream_has_a_time_to_first_token_and_a_prediction_is_labelled(tokenizer):
    async with cluster(tokenizer, 1, usage_details=False) as router:
        async with router.stream(chat(text(500))) as response:
            await response.read()
        router.sent = 1
        assert (await recorded(router))["totals"]["mean_ttft"] > 0
        turn = await send(router, chat(text(500), "Yes.", "Go on."))
    assert (turn["measured"], turn["ttft"], turn["tokens"]["read"]) == (False, None, 448)
