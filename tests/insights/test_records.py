"""The records are private, bounded and shared, and never cost a request."""

import asyncio
import logging
import threading
import time

import pytest
from redis.asyncio import Redis

from tests.insights.records import record
from tests.insights.support import Agent, admin, recorded, send
from tests.support.cluster import INSTANT, chat, cluster, router_for, sim_workers, text
from warmroute.index.server import connect, embedded_server
from warmroute.insights import recorder, tracker
from warmroute.insights.store import PREFIX, Limits, Store


async def test_another_replica_shows_the_records_and_no_prompt_text_is_anywhere(tokenizer, caplog):
    caplog.set_level(logging.DEBUG, "warmroute")
    async with (
        embedded_server() as url,
        Redis.from_url(url) as redis,
        sim_workers(tokenizer, INSTANT) as (sim,),
        router_for([sim.url], redis=url) as first,
        router_for([sim.url], redis=url) as second,
    ):
        agent = Agent(first, headers={"Authorization": "Bearer SECRET"})
        for part in ("system", "message", "tool"):
            await agent.send(cache_salt="SECRET")
            if part == "system":
                agent.session.system += " SECRET"
            elif part == "message":
                agent.messages[0].text += " SECRET"
            else:
                agent.session.tools[0] = agent.session.tools[0]._replace(description="SECRET")
            turn = await agent.step(cache_salt="SECRET")
        paths = [
            "insights",
            "breaks",
            "conversations",
            f"conversations/{turn['conversation']['id']}",
        ]
        answers = [await admin(second, path) for path in paths]
        assert (len(answers[1]["breaks"]), answers[3]["turns"]) == (3, 6)

        async with first.http.get(f"{first.admin_url}/metrics") as response:
            metrics = await response.text()
        assert 'warmroute_cache_breaks_total{cause="tools"} 1' in metrics
        read = {b"hash": ["HGETALL"], b"list": ["LRANGE", 0, -1], b"zset": ["ZRANGE", 0, -1]}
        stored = []
        for key in await redis.keys(f"{PREFIX}*"):
            assert 0 < await redis.ttl(key) <= 24 * 3600
            command, *arguments = read.get(await redis.type(key), ["GET"])
            stored.append(await redis.execute_command(command, key, *arguments))
    everything = f"{answers} {metrics} {stored} {caplog.text}"
    assert "tool changed: bash" in str(stored)
    assert "SECRET" not in everything and agent.messages[0].text[:20] not in everything


async def test_the_store_gives_up_its_oldest_records_at_each_limit():
    limits = Limits(3600, 5, 12, turns_per_conversation=4, breaks_per_hour=3, clients_per_hour=2)
    async with connect(None) as redis:
        store = Store(redis, limits)

        async def kept():
            _, page = await store.conversations("recent", "", 0, 100)
            assert len(await redis.keys(f"{PREFIX}turns:*")) == len(page)
            return [int(about.id, 16) for about, _ in page]

        await store.write([record(99, when=time.time() - 3601)])
        assert await kept() == []
        for number in range(8):
            await store.write([record(number, client=f"c{number}", lost=100 + number)])
        assert await kept() == [7, 6, 5, 4, 3]
        assert [found.turn.tokens_lost for found in await store.breaks(50)] == [107, 106, 105]
        assert len(clients := await store.clients()) <= 2 * 3 and "other" in clients
        for number in (8, 9, 10):
            await store.write([record(number) for _ in range(6)])
        assert await kept() == [10, 9, 8]
        _, totals, turns = await store.conversation(f"{10:016x}")
        assert (totals["turns"], len(turns)) == (6, 4)


async def test_totals_add_up_over_writes_and_a_search_reads_every_conversation():
    async with connect(None) as redis:
        store = Store(redis, Limits(3600))
        for start in range(0, 3000, 200):
            await store.write([record(n, lost=n % 7 * n) for n in range(start, start + 200)])
        await store.write([record(2999), record(2999, lost=5), record(21, lost=9)])
        await store.write([record(2999)])
        total, page = await store.conversations("lost", "TASK-2", 0, 2000)
        wanted = [n for n in range(3000) if str(n).startswith("2")]
        assert total == len(wanted) and sorted(int(a.id, 16) for a, _ in page) == wanted
        losses = [totals.get("tokens_lost", 0) for _, totals in page]
        assert losses == sorted(losses, reverse=True)
        _, totals, _ = await store.conversation(f"{2999:016x}")
        assert (totals["turns"], totals["breaks"], totals["n:date"]) == (4, 2, 2)
        assert totals["lost:date"] == totals["tokens_lost"] == 3 * 2999 + 5
        assert totals["read"] == 20_000 and totals["ttft"] == pytest.approx(0.8)
        _, page = await store.conversations("lost", "task-21", 0, 500)
        assert [int(a.id, 16) for a, t in page if t.get("tokens_lost") == 9] == [21]


async def test_short_of_memory_a_break_is_still_counted_but_not_named(tokenizer):
    limit = 100_000
    async with cluster(tokenizer, 1, {"insights_memory_bytes": limit}) as router:
        agents = [Agent(router, seed) for seed in range(8)]
        firsts = [await agent.send() for agent in agents]
        assert (await agents[0].step())["conversation"]["turns"] == 2
        agents[1].session.system += " Be brief."
        turn = await agents[1].step()
        assert (turn["cause"], turn["first_changed_token"]) == ("unknown", None)
        assert turn["tokens_lost"] == firsts[1]["prompt_tokens"] - turn["result"].cached
        assert (await recorded(router))["replica"]["memory_bytes"] <= limit


async def test_appended_turns_are_not_parsed(tokenizer, monkeypatch):
    async with cluster(tokenizer, 1) as router:
        monkeypatch.setattr(tracker.Tracker, "follow", None)
        agent = Agent(router, rounds=0)
        await agent.send()
        for _ in range(3):
            turn = await agent.step()
    assert turn["conversation"]["turns"] == 4


@pytest.mark.parametrize("limit", [("MAX_QUEUED", 3), ("MAX_QUEUED_BYTES", 30_000)])
async def test_behind_a_stuck_diagnosis_turns_are_dropped_and_requests_go_on(
    tokenizer, monkeypatch, limit
):
    release, follow = threading.Event(), tracker.Tracker.follow
    monkeypatch.setattr(recorder, *limit)
    monkeypatch.setattr(tracker.Tracker, "follow", lambda *a: release.wait() and follow(*a))
    async with cluster(tokenizer, 1) as router:
        try:
            for seed in range(10):
                assert (await router.post(chat(text(1000, seed), "Yes.", "More."))).status == 200
        finally:
            release.set()
        router.sent = 10
        replica = (await recorded(router))["replica"]
    assert replica["dropped"] >= 6 and replica["recorded"] == 10 - replica["dropped"]


async def test_without_redis_requests_are_served_and_the_api_says_why_it_is_empty(
    tokenizer, tmp_path
):
    async with cluster(tokenizer, 1, {"redis": f"unix://{tmp_path}/none.sock"}) as router:
        assert (await router.post(chat("Hi"))).status == 200
        async with router.http.get(f"{router.admin_url}/api/insights") as response:
            assert response.status == 503 and "Redis" in (await response.json())["error"]
        async with asyncio.timeout(30):
            while (
                'turns_total{kind="unsaved"} 1'
                not in await (await router.http.get(f"{router.admin_url}/metrics")).text()
            ):
                await asyncio.sleep(0.05)


async def test_bad_queries_are_named_and_insights_can_be_off(tokenizer):
    async def error(router, path):
        async with router.http.get(f"{router.admin_url}/api/{path}") as response:
            return response.status, (await response.json())["error"]

    async with cluster(tokenizer, 1) as router:
        await send(router, chat("Hi"))
        for query in ("limit=0", "limit=x", "offset=-1", "order=size"):
            status, message = await error(router, f"conversations?{query}")
            assert status == 400 and query.partition("=")[0] in message
        assert (await error(router, "conversations/nobody"))[0] == 404
    async with cluster(tokenizer, 1, {"insights": False}) as router:
        assert (await router.post(chat("Hi"))).status == 200
        assert "insights are off" in (await error(router, "insights"))[1]
