"""Every cause, through the running router."""

from dataclasses import replace

import pytest

from tests.insights.support import BLOCK, CHAT_LIKE, REWRITING_TEMPLATE, Agent, send, tokenizer_with
from tests.support.cluster import chat, cluster, text, until
from warmroute.api import Api
from warmroute_bench.harness.edits import ADAPTER, EDITS
from warmroute_bench.harness.session import SCHEMA, Message
from warmroute_bench.traffic.dialects import Tool


@pytest.fixture
async def router(tokenizer):
    async with cluster(tokenizer, 1, adapters=(ADAPTER,)) as running:
        yield running


@pytest.fixture
async def rewriting(tmp_path):
    async with cluster(tokenizer_with(tmp_path, REWRITING_TEMPLATE), 1) as running:
        yield running


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("api", CHAT_LIKE)
async def test_each_edit_of_a_client_is_named_and_its_loss_agrees_with_usage(router, api, named):
    for cause, edit in EDITS.items():
        headers = {"X-NW-Conversation-ID": cause} if named else None
        agent = Agent(router, f"{cause} {api}", api, headers)
        steps = edit(agent.rng, agent.session)
        next(steps)
        first = await agent.send()
        agent.work()
        next(steps, None)
        turn = await agent.send()
        assert (turn["cause"], turn["kind"]) == (cause, "next")
        assert turn["conversation"]["id"] == first["conversation"]["id"]
        missed = first["prompt_tokens"] - turn["tokens"]["read"]
        assert 0 <= missed - turn["tokens_lost"] < BLOCK, cause
        assert (await agent.step())["cause"] == "none"


async def test_completions_are_diagnosed_too(router):
    async def ask(prompt):
        body = {"model": "sim", "prompt": prompt, "max_tokens": 1}
        return await send(router, body, Api.COMPLETIONS)

    story = text(600)
    assert (await ask(f"Date: 2026-01-31\n{story}"))["kind"] == "first"
    assert (await ask(f"Date: 2026-01-31\n{story} and"))["cause"] == "none"
    assert (await ask(f"Date: 2026-02-01\n{story} and more"))["cause"] == "date"
    turn = await ask(f"Date: 2026-02-01\nPlease. {story} and more still")
    assert (turn["cause"], turn["where"]) == ("history_edit", "prompt")
    assert (await ask(text(600, seed=1)))["kind"] == "first"


async def test_a_break_names_its_message_and_first_token(router):
    agent = Agent(router)
    first = await agent.send()
    agent.messages[4].text = "[cleared]"
    turn = await agent.step()
    assert (turn["cause"], turn["where"], turn["side"]) == ("pruning", "messages[5]", "client")
    assert turn["first_changed_token"] + turn["tokens_lost"] == first["prompt_tokens"]
    assert turn["first_changed_token"] // BLOCK * BLOCK == turn["result"].cached
    assert "before it is first sent" in turn["advice"]


@pytest.mark.parametrize(
    ("change", "where", "detail"),
    [
        (lambda t: t.reverse(), 0, "tools reordered: submit now precedes bash"),
        (lambda t: t.append(Tool("late", "A tool.", SCHEMA)), 7, "tool added: late"),
        (lambda t: t.pop(2), 2, "tool removed: edit"),
        (lambda t: t.insert(1, t.pop(1)._replace(schema={})), 1, "tool changed: create"),
    ],
)
async def test_a_change_of_tools_names_the_tool(router, change, where, detail):
    agent = Agent(router)
    await agent.send()
    await agent.step()
    change(agent.session.tools)
    turn = await agent.step()
    assert (turn["cause"], turn["where"], turn["detail"]) == ("tools", f"tools[{where}]", detail)


async def test_toggling_thinking_on_the_same_messages_predicts_a_full_miss(router):
    agent = Agent(router)
    first = await agent.send()
    agent.session.thinking = False
    turn = await agent.send()
    assert (turn["cause"], turn["result"].predicted) == ("effort", 0)
    assert turn["tokens_lost"] > first["prompt_tokens"] - 8


async def test_changing_only_the_date_is_a_break(router):
    await send(router, chat(text(300), system="Today is Monday, 30 March 2026."))
    turn = await send(router, chat(text(300), system="Today is Tuesday, 31 March 2026."))
    assert (turn["cause"], turn["where"]) == ("date", "messages[0]")


async def test_dropped_reasoning_is_found_at_its_message(router):
    agent = Agent(router)
    await agent.send()
    agent.messages[3].reasoning = ""
    turn = await agent.step()
    assert (turn["cause"], turn["where"]) == ("reasoning_dropped", "messages[4]")


async def test_of_several_changes_the_one_that_the_template_prints_first_is_the_cause(
    router, rewriting
):
    for running, cause in ((router, "tools"), (rewriting, "system_prompt")):
        agent = Agent(running)
        await agent.send()
        agent.session.tools.reverse()
        agent.session.system += " Be brief."
        agent.messages[2].text = "[cleared]"
        assert (await agent.step())["cause"] == cause


async def test_changes_that_no_token_shows_are_not_blamed(rewriting):
    agent = Agent(rewriting)
    agent.messages += [Message("assistant", "Done."), Message("user", text(50))]
    await agent.send()
    agent.session.thinking = False
    agent.messages[1].reasoning = ""
    assert (await agent.step(temperature=0.3))["cause"] == "none"
    agent.session.thinking = True
    agent.messages[3].reasoning = ""
    agent.messages[6].text = "[cleared]"
    assert (await agent.step())["cause"] == "pruning"


async def test_the_billing_line_breaks_only_where_it_reaches_the_prompt(router):
    async def second_turn(api, lead):
        agent = Agent(router, f"{api} {lead}", api)
        rest = agent.session.system
        for cch in ("a41f0", "07bc2"):
            line = f"x-anthropic-billing-header: cc_version=2.1; cch={cch};"
            blocks = [{"type": "text", "text": part} for part in (line, rest)]
            agent.session.system = f"{lead}{line}\n{rest}"
            turn = await agent.step(**{"system": blocks} if api is Api.MESSAGES else {})
        return turn

    # vLLM strips the line where it begins a system block, in the chat API as well.
    for api in (Api.MESSAGES, Api.CHAT):
        turn = await second_turn(api, "")
        assert (turn["kind"], turn["cause"]) == ("next", "none")
    turn = await second_turn(Api.CHAT, "Sent through a gateway.\n")
    assert turn["cause"] == "system_prompt" and "CLAUDE_CODE_ATTRIBUTION_HEADER=0" in turn["detail"]


async def test_a_hoisted_system_message_breaks_a_body_that_only_grew(rewriting):
    agent = Agent(rewriting)
    await agent.send()
    agent.work()
    agent.messages.append(Message("system", "The user opened a file."))
    turn = await agent.send()
    assert (turn["cause"], turn["where"], turn["side"]) == ("template", "messages[10]", "server")


async def test_a_template_that_drops_reasoning_is_blamed_for_it(rewriting):
    agent = Agent(rewriting, rounds=0)
    turns = [await agent.send(), await agent.step(), await agent.step()]
    assert [turn["cause"] for turn in turns] == ["none"] * 3
    agent.messages += [Message("assistant", "Done."), Message("user", "Thanks. Now the tests.")]
    turn = await agent.send()
    assert (turn["cause"], turn["where"]) == ("template", "messages[2]")
    assert "reasoning" in turn["detail"]


async def test_sessions_that_differ_in_their_directory_report_the_sharing_lost(rewriting):
    turns = []
    for folder in ("alpha", "beta/gamma"):
        agent = Agent(rewriting, rounds=0)
        agent.messages[0] = Message("user", text(300, seed=folder))
        agent.session.system = f"Working directory: /srv/{folder}\n{agent.session.system}"
        turns.append(await agent.send())
    assert [(turn["kind"], turn["cause"]) for turn in turns] == [("first", "none")] * 2
    assert turns[0]["sharing_lost"] == 0
    assert 0 <= turns[1]["prompt_tokens"] - 300 - turns[1]["sharing_lost"] < 2 * BLOCK


async def test_eviction(tokenizer):
    async with cluster(tokenizer, 1, capacity_tokens=4096) as router:
        agent = Agent(router)
        first = await agent.send()
        await send(router, chat(text(3900)))
        turn = await agent.step()
    assert (turn["cause"], turn["first_changed_token"]) == ("eviction", None)
    assert turn["tokens_lost"] == first["prompt_tokens"] // BLOCK * BLOCK - turn["result"].cached


async def test_migration_says_why_the_new_worker_was_chosen(tokenizer):
    async with cluster(tokenizer, 2, {"policy": "round-robin"}) as router:
        agent = Agent(router)
        await agent.send()
        turn = await agent.step()
    assert turn["cause"] == "migration"
    assert turn["detail"] == "moved to worker-1; worker-0 still held the prefix"
    assert "round-robin" in turn["reason"]
    assert [c["cached_tokens"] > 0 for c in turn["candidates"]] == [False, True]


async def test_worker_restart(router):
    agent = Agent(router)
    await agent.send()
    (worker,) = router.workers
    started = worker.metrics.started
    await router.sims[0].restart()
    await until(lambda: worker.metrics.started != started and worker.problem is None)
    assert (await agent.step())["cause"] == "worker_restart"
    assert (await agent.step())["cause"] == "none"


async def test_without_a_tokenizer_edits_are_still_named(tokenizer, tmp_path):
    settings = {"tokenizer": str(tmp_path / "missing")}
    for render in (True, False):
        async with cluster(tokenizer, 1, settings, render=render) as router:
            agent = Agent(router)
            await agent.send()
            assert (await agent.step())["cause"] == "none"
            agent.messages[2] = replace(agent.messages[2], text="[cleared]")
            assert (await agent.step())["cause"] == "pruning"
