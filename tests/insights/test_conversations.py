"""Which requests are joined, and which of those can break."""

import json

import pytest

from tests.insights.support import Agent, admin, send
from tests.support.cluster import chat, cluster, text
from warmroute.api import Api
from warmroute_bench.harness.session import Message

NAMED = {"X-NW-Conversation-ID": "one"}
SUMMARY = "Summary of the conversation so far: the tests pass."


@pytest.fixture
async def router(tokenizer):
    async with cluster(tokenizer, 1, store_responses=True) as running:
        yield running


def identity(turn):
    return turn["conversation"]["id"]


async def test_every_kind_of_name_survives_a_compaction_that_keeps_nothing(router):
    names = ("X-NW-Conversation-ID", "x-claude-code-session-id", "x-session-affinity")
    names += ("x-session-id", "x-opencode-session", "session-id", "session_id")
    hints = [({name: f"by {name}"}, {}) for name in (*names, "x-dynamo-session-id")]
    hints.append(({}, {"prompt_cache_key": "by key"}))
    hints.append(({}, {"metadata": {"user_id": json.dumps({"session_id": "by metadata"})}}))
    for seed, (headers, fields) in enumerate(hints):
        agent = Agent(router, seed, Api.MESSAGES if "metadata" in fields else Api.CHAT, headers)
        first = await agent.send(**fields)
        agent.messages[:] = [Message("user", SUMMARY)]
        turn = await agent.send(**fields)
        assert (turn["cause"], identity(turn)) == ("compaction", identity(first))
        assert turn["conversation"]["name"].startswith("by ")
    assert (await admin(router, "conversations"))["total"] == len(hints)


async def test_without_a_name_a_compaction_is_known_by_what_it_keeps(router):
    for seed, (head, tail) in enumerate([(1, 0), (0, 4), (1, 4), (0, 0)]):
        agent = Agent(router, seed, rounds=6)
        first = await agent.send()
        agent.work()
        old = agent.messages.copy()
        agent.messages[:] = [*old[:head], Message("user", SUMMARY), *old[len(old) - tail :]]
        turn = await agent.send()
        assert (turn["cause"], identity(turn)) == ("compaction", identity(first))


async def test_a_summary_that_could_be_of_several_conversations_begins_a_new_one(router):
    for seed in range(2):
        agent = Agent(router)
        agent.messages[:] = Agent(router, seed).messages
        await agent.send()
    agent.messages[:] = [Message("user", SUMMARY)]
    assert (await agent.send())["kind"] == "first"


async def test_turns_without_a_name_stay_together_and_apart_from_others(tokenizer):
    async with cluster(tokenizer, 2) as router:
        agents = [Agent(router, seed, rounds=0) for seed in range(2)]
        turns = [[await agent.send()] for agent in agents]
        for _ in range(2):
            for agent, own in zip(agents, turns, strict=True):
                own.append(await agent.step())
    for own in turns:
        assert len({(identity(turn), turn["worker"], turn["cause"]) for turn in own}) == 1
    assert identity(turns[0][0]) != identity(turns[1][0])


@pytest.mark.parametrize("headers", [NAMED, None])
async def test_forks_side_requests_and_sub_agents_are_not_breaks(router, headers):
    agent = Agent(router, headers=headers)
    main = identity(await agent.send())

    async def detour(*messages, **changes):
        other = Agent(router, headers=headers)
        other.rng.seed(agent.rng.random())
        other.messages[:] = messages
        for name, value in changes.items():
            setattr(other.session, name, value)
        assert (await other.send())["cause"] == "none"
        assert (await other.step())["cause"] == "none"
        turn = await agent.step()
        assert (turn["cause"], identity(turn)) == ("none", main)

    await detour(Message("user", "Name this chat."), system="You write titles.", tools=[])
    await detour(Message("user", text(80, seed=1)), system="You explore code bases.")
    await detour(Message("user", text(80, seed=2)))
    await detour(*agent.messages, Message("assistant", "Done."), Message("user", "What next?"))
    await detour(*agent.messages[:3], Message("user", "Try it another way."))
    await detour(*agent.messages[:5])
    assert (await admin(router, "insights"))["totals"]["breaks"] == 0
    agent.messages[6].text = "[cleared]"
    assert (await agent.step())["cause"] == "pruning"


async def test_a_retry_and_a_reworded_last_message_are_not_breaks(router):
    history = (text(200), text(50, seed=1))
    for last in ("Please fix the tets.", "Please fix the tets.", "Please fix the tests."):
        assert (await send(router, chat(*history, last), headers=NAMED))["cause"] == "none"


async def test_under_one_name_a_replaced_first_message_is_an_edit(router):
    for seed in range(2):
        turn = await send(router, chat(text(400, seed), "OK.", "Go on."), headers=NAMED)
    assert (turn["cause"], turn["where"]) == ("history_edit", "messages[0]")


async def test_requests_made_from_one_pattern_are_not_one_conversations_edits(router):
    for seed in range(4):
        body = chat(text(400, seed), "OK.", "Now summarise the document above.", system=text(200))
        assert (await send(router, body | {"prompt_cache_key": "shared"}))["kind"] == "first"


async def test_claude_codes_sub_agents_are_conversations_of_their_own(router):
    session = {"x-claude-code-session-id": "s"}
    main = await Agent(router, 0, Api.MESSAGES, session).send()
    sub = await Agent(router, 1, Api.MESSAGES, session | {"x-claude-code-agent-id": "a"}).send()
    assert (sub["conversation"]["parent"], sub["kind"]) == (identity(main), "first")
    aside = Agent(router, 0, Api.MESSAGES, session | {"x-claude-code-request-class": "compaction"})
    aside.session.tools.clear()
    turn = await aside.step()
    assert (turn["kind"], turn["cause"], identity(turn)) == ("side", "none", identity(main))
    assert turn["conversation"]["client"] == "Claude Code"


@pytest.mark.parametrize("headers", [NAMED, {}])
async def test_other_keys_and_salts_are_never_joined(router, headers):
    agent = Agent(router)
    turns = []
    for key in (
        {},
        {"Authorization": "Bearer a"},
        {"Authorization": "Bearer b"},
        {"x-api-key": "c"},
    ):
        agent.headers = headers | key
        turns += [await agent.step(), await agent.step(cache_salt="pepper")]
    assert {turn["kind"] for turn in turns} == {"first"}
    assert len(set(map(identity, turns))) == len(turns)


@pytest.mark.parametrize("headers", [NAMED, None])
async def test_a_history_that_the_worker_stores_has_no_breaks(router, headers):
    body = {"model": "sim", "input": text(300), "max_output_tokens": 2}
    for seed in range(3):
        turn = await send(router, body, Api.RESPONSES, headers)
        body |= {"input": text(20, seed + 1), "previous_response_id": turn["result"].json["id"]}
    assert (turn["conversation"]["turns"], turn["conversation"]["breaks"]) == (3, 0)


async def test_chains_of_responses_stay_apart_and_continue_the_turns_before_them(router):
    agents = [Agent(router, seed, Api.RESPONSES) for seed in range(2)]
    firsts = [await agent.send() for agent in agents]
    turns = [await agent.step(store=True) for agent in agents]
    for _ in range(2):
        for at, last in enumerate(turns):
            body = {"input": "Go on.", "previous_response_id": last["result"].json["id"]}
            turns[at] = await send(router, body | {"max_output_tokens": 2}, Api.RESPONSES)
    assert [*map(identity, turns)] == [*map(identity, firsts)]
    assert [turn["conversation"]["turns"] for turn in turns] == [4, 4]


async def test_the_client_is_recorded(router):
    agents = {
        "claude-cli/2.1.0 (external, cli)": "Claude Code",
        "codex_cli_rs/0.50.0 (Mac OS; arm64)": "Codex",
        "opencode/1.0 ai-sdk/openai-compatible": "OpenCode",
        "pi (linux; x64)": "Pi",
        "OpenAI/Python 2.0": "OpenAI SDK",
        "our-api/3": "our-api",
    }
    for seed, (agent, client) in enumerate(agents.items()):
        turn = await send(router, chat(text(20, seed)), headers={"User-Agent": agent})
        assert turn["conversation"]["client"] == client


@pytest.mark.parametrize("headers", [{}, NAMED])
async def test_a_title_request_on_the_whole_history_is_no_break(router, headers):
    agent = Agent(router, 0, Api.CHAT, headers)
    await agent.send()
    history = agent.session.body()["messages"][1:]
    title = [{"role": "system", "content": "Name this chat in five words."}, *history]
    side = await send(
        router, chat(messages=[*title, {"role": "user", "content": "Title?"}]), headers=headers
    )
    agent.work()
    assert (side["cause"], (await agent.send())["cause"]) == ("none", "none")
