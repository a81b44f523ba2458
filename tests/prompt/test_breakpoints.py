import pytest

from warmroute.api import Api
from warmroute.prompt.breakpoints import BadLifetime, breakpoints
from warmroute.prompt.memo import Memo

MARK = {"cache_control": {"type": "ephemeral"}}


def part(text, ttl=None, marked=True):
    mark = {"type": "ephemeral"} | ({"ttl": ttl} if ttl else {})
    return {"type": "text", "text": text} | ({"cache_control": mark} if marked else {})


def user(*parts):
    return {"role": "user", "content": list(parts)}


@pytest.mark.parametrize(
    ("fields", "seconds"),
    [
        ({}, None),
        (MARK, 1800),
        ({"cache_control": {"type": "ephemeral", "ttl": "1h"}}, 3600),
        ({"prompt_cache_retention": "24h"}, 86_400),
        ({"prompt_cache_retention": "in_memory"}, 1800),
        ({"prompt_cache_retention": None, "prompt_cache_options": None}, None),
        ({"prompt_cache_options": {}}, 1800),
        ({"prompt_cache_options": {"ttl": "45m"}}, 2700),
        ({"prompt_cache_options": {"mode": "explicit"}}, None),
    ],
)
def test_top_level_marks_cover_the_whole_prompt(fields, seconds):
    body = {"messages": [{"role": "user", "content": "Hi"}]} | fields
    assert breakpoints(Api.CHAT, body, Memo()) == ([(None, seconds)] if seconds else [])


def test_a_mark_on_the_last_block_needs_no_second_render_and_covers_earlier_ones():
    body = {"system": [part("rules")], "messages": [user(part("a")), user(part("b"))]}
    assert breakpoints(Api.MESSAGES, body, Memo()) == [(None, 1800)]


def test_an_earlier_mark_with_a_longer_life_is_kept_beside_a_later_one():
    system = [part("rules", "1h"), part("today", marked=False)]
    body = {"system": system, "messages": [user(part("a", "5m"))]}
    whole, (head, seconds) = breakpoints(Api.MESSAGES, body, Memo())
    assert (whole, seconds) == ((None, 300), 3600)
    assert head["system"] == system[:1] and "a" not in str(head["messages"][0]["content"])


def test_a_mark_inside_a_message_cuts_it_there_without_changing_the_request():
    marked = {"type": "input_text", "text": "a", "prompt_cache_breakpoint": {"mode": "explicit"}}
    body = {
        "input": [user(marked, {"type": "input_text", "text": "b"})],
        "prompt_cache_options": {"mode": "explicit", "ttl": "2h"},
    }
    ((head, seconds),) = breakpoints(Api.RESPONSES, body, Memo())
    assert (head["input"], seconds) == ([user(marked)], 7200)
    assert len(body["input"][0]["content"]) == 2


@pytest.mark.parametrize("ttl", ["soon", "0m", "25h", 300, "5 m", ["5m"]])
def test_a_bad_lifetime_is_named(ttl):
    with pytest.raises(BadLifetime, match=r"cache_control\.ttl"):
        breakpoints(Api.MESSAGES, {"messages": [user(part("a", ttl))]}, Memo())
