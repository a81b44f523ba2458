import json
from random import Random

import pytest

from tests.insights.support import CHAT_LIKE, REWRITING_TEMPLATE, Agent
from tests.support.command import run
from warmroute.insights.explain import explain
from warmroute.settings import SettingsError
from warmroute_bench.harness.edits import EDITS
from warmroute_bench.harness.session import Message


def saved(folder, *bodies, encoding="utf-8"):
    paths = folder / "before.json", folder / "after.json"
    for path, body in zip(paths, bodies, strict=True):
        path.write_text(json.dumps(body, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    return paths


def edited(cause, api=CHAT_LIKE[0], seed=0):
    agent = Agent(None, seed, api)
    steps = EDITS[cause](Random(seed), agent.session)
    next(steps)
    before = agent.session.body()
    agent.work()
    next(steps, None)
    return before, agent.session.body()


@pytest.mark.parametrize("api", CHAT_LIKE)
@pytest.mark.parametrize("cause", EDITS)
def test_each_cause_in_each_api(tokenizer, tmp_path, cause, api):
    for seed in range(4):
        result = explain(saved(tmp_path, *edited(cause, api, seed)), str(tokenizer), None, None)
        assert result["cause"] == cause, seed


@pytest.mark.parametrize(
    ("before", "after", "cause", "first"),
    [
        ("the dog ran and", "the dog ran andante", "none", None),
        ("time: 10:15, then go", "time: 10:16, then go on", "date", 7),
        ([1, 2, 3], [1, 2, 3, 4], "none", None),
        ([1, 2, 3], [1, 9, 3, 4], "history_edit", 1),
    ],
)
def test_completions(tokenizer, tmp_path, before, after, cause, first):
    paths = saved(tmp_path, {"prompt": before}, {"prompt": after})
    result = explain(paths, str(tokenizer), None, None)
    assert (result["cause"], result["first_changed_token"]) == (cause, first)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_the_command_exits_with_1_on_a_break_only(tokenizer, tmp_path, encoding):
    options = ("--tokenizer", tokenizer)
    paths = saved(tmp_path, *edited("none"), encoding=encoding)
    status, output = await run("explain", *paths, *options)
    assert status == 0 and output.startswith("No cache break")
    paths = saved(tmp_path, *edited("date"), encoding=encoding)
    status, output = await run("explain", *paths, *options)
    assert status == 1 and "Cache break: date" in output and "messages[0]" in output
    status, output = await run("explain", *paths, *options, "--json")
    result = json.loads(output)
    assert (status, result["cause"]) == (1, "date") and result["advice"]
    assert result["first_changed_token"] + result["tokens_lost"] == result["tokens_before"]
    status, output = await run("explain", paths[0], tmp_path / "none.json", *options)
    assert status == 2 and "cannot read" in output


def test_the_workers_own_template_can_be_given(tokenizer, tmp_path):
    agent = Agent(None)
    before = agent.session.body()
    agent.messages += [Message("assistant", "Done."), Message("user", "Thanks.")]
    paths = saved(tmp_path, before, agent.session.body())
    (template := tmp_path / "chat.jinja").write_text(
        REWRITING_TEMPLATE, "utf-8-sig", newline="\r\n"
    )
    causes = [explain(paths, str(tokenizer), None, given)["cause"] for given in (None, template)]
    assert causes == ["none", "template"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not valid JSON"),
        ('"\\ud800"', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "must be a JSON object"),
        ("{}", "`messages` is required"),
        ('{"messages": [7]}', r"messages\[0\]"),
        ('{"input": "Hi", "previous_response_id": "r"}', "previous_response_id"),
    ],
    ids=range(7),
)
def test_a_file_that_is_no_request_is_named(tokenizer, tmp_path, content, message):
    paths = saved(tmp_path, *edited("none"))
    paths[1].write_text(content)
    with pytest.raises(SettingsError, match=rf"after\.json.*{message}"):
        explain(paths, str(tokenizer), None, None)


@pytest.mark.parametrize(("second", "cause"), [("AAAA", "none"), ("BBBB", "history_edit")])
def test_a_history_with_a_screenshot(tokenizer, tmp_path, second, cause):
    def body(data, *more):
        image = {"type": "image", "source": {"type": "base64", "data": data}}
        asked = {"role": "user", "content": [{"type": "text", "text": "What is this?"}, image]}
        return {"messages": [asked, {"role": "assistant", "content": "A cat. " * 50}, *more]}

    more = [{"role": "user", "content": "Why?"}]
    paths = saved(tmp_path, body("AAAA", *more), body(second, *more))
    assert explain(paths, str(tokenizer), None, None)["cause"] == cause
