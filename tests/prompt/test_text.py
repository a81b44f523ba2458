"""Stand-in tokens and openings, which both come from a request's own text."""

import pytest

from tests.support.agent_requests import ASK, BILLING, CACHED, REQUESTS, SYSTEM, parts, say
from warmroute.api import Api
from warmroute.prompt.estimate import estimate
from warmroute.prompt.opening import opening


@pytest.mark.parametrize("api", [Api.CHAT, Api.MESSAGES, Api.RESPONSES])
def test_stand_in_tokens_grow_at_the_end(api):
    body = REQUESTS[api]["long result"]
    key = "input" if api is Api.RESPONSES else "messages"
    before = b""
    for count in range(1, len(body[key]) + 1):
        prompt = estimate(body | {key: body[key][:count]})
        assert not prompt.exact
        assert prompt.packed.startswith(before) and prompt.packed != before
        before = prompt.packed


def test_stand_in_tokens_ignore_what_does_not_reach_the_model():
    plain = {"system": "Be brief.", "messages": [ASK]}
    marked = say("user", parts(ASK["content"], **CACHED))
    noisy = {"temperature": 1, "messages": [marked], "system": parts(BILLING, "Be brief.")}
    assert estimate(noisy) == estimate(plain)


def test_media_counts_as_a_short_hash():
    def picture(data):
        return estimate({"messages": [say("user", [{"image_url": {"url": data * 9999}}])]})

    assert picture("A") != picture("B")
    assert picture("A").token_count < 10


def test_an_opening_is_the_first_message_in_any_form():
    expected = opening(Api.CHAT, {"messages": [ASK]})
    marked = say("user", parts(ASK["content"], **CACHED))
    later = [SYSTEM, say("developer", "x"), marked, say("assistant", "y")]
    assert opening(Api.MESSAGES, {"messages": later}) == expected
    assert opening(Api.RESPONSES, {"input": ASK["content"]}) == expected
    assert opening(Api.CHAT, {"messages": [say("user", "Other")]}) not in (0, expected)


@pytest.mark.parametrize("messages", [None, [], [SYSTEM], [3, None], [{"role": []}], {}])
def test_no_opening_is_zero(messages):
    assert opening(Api.CHAT, {"messages": messages}) == 0
    assert opening(Api.COMPLETIONS, {"prompt": "a"}) == 0
