"""Parsing only what a turn adds must give what parsing all of it gives."""

import json
from random import Random

import pytest

from tests.support.growth import turns_of
from warmroute.api import Api
from warmroute.proxy.body import parse_body
from warmroute.proxy.errors import ApiError
from warmroute.proxy.recent import Recent, parse_turn

STYLES = [{}, {"indent": 2}, {"separators": (",", ":"), "ensure_ascii": False}]
MESSAGES = [{"role": "user", "content": f"{n} " * 700} for n in range(9)]


def take(recent, raw, scope="a", now=0, name="messages"):
    earlier = recent.find(raw, scope)
    parsed = parse_turn(raw, name, earlier)
    recent.keep(parsed, earlier, scope, now)
    return parsed


def turn(count, **fields):
    return json.dumps({"model": "m", "messages": MESSAGES[:count], **fields}).encode()


def outcome(parse, raw):
    try:
        # As text, so that 1 differs from true.
        return {name: repr(value) for name, value in parse(raw).items()}
    except ApiError as error:
        return str(error)


@pytest.mark.parametrize("api", [Api.CHAT, Api.MESSAGES, Api.RESPONSES])
@pytest.mark.parametrize("style", STYLES)
def test_growing_and_damaged_bodies_parse_as_they_do_whole(api, style):
    recent, rng, reused = Recent(1 << 26), Random(0), 0
    name = "input" if api is Api.RESPONSES else "messages"
    for body in turns_of(api, seed=3, count=150):
        raw = json.dumps(body, **style).encode()
        parsed = take(recent, raw, name=name)
        assert parsed.body == body
        reused += parsed.known > 0
        # Where the parts are joined is where a mistake could hide.
        for _ in range(8):
            at = rng.choice(parsed.cuts)[1] + rng.randint(-1, 4)
            junk = rng.choice([b"", b",", b"]", b"1", b".5", b"e1", b",0", b"\xff", b"}", b",[]"])
            damaged = raw[:at] + junk + raw[at + rng.randrange(2) :]
            ours = lambda raw: parse_turn(raw, name, recent.find(raw, "a")).body  # noqa: E731
            assert outcome(ours, damaged) == outcome(parse_body, damaged)
    assert reused > 90


@pytest.mark.parametrize(
    "after",
    [
        '],"priority":2}',
        '],"messages":[{"role":"user","content":"other"}]}',
        '],"messages":5}',
        '],"stream":1}',
        '],"x":' + "[" * 129 + "]" * 129 + "}",
        "," + "[" * 128 + "]" * 128 + "]}",
        "," + "[" * 127 + "]" * 127 + "]}",
    ],
    ids=lambda after: after[:20] + str(len(after)),
)
def test_fields_after_the_messages_count_for_their_own_turn_only(after):
    recent = Recent(1 << 20)
    start = '{"priority":1,"messages":' + json.dumps(MESSAGES)[:-1]
    for raw in (start + "]}", start + after, start + "]}"):
        raw = raw.encode()
        assert outcome(lambda raw: take(recent, raw).body, raw) == outcome(parse_body, raw)


def test_a_turn_reuses_messages_tools_and_notes_even_if_a_cache_mark_moved():
    recent, tools = Recent(1 << 20), [{"name": "read"}]
    marked = [*MESSAGES[:5], MESSAGES[5] | {"cache_control": {}}]
    first = take(recent, json.dumps({"model": "m", "messages": marked, "tools": tools}).encode())
    first.memo.notes["step"] = "done"
    second = take(recent, turn(8, tools=tools))
    assert second.known == 5 and second.memo.notes == {"step": "done"}
    assert second.body["messages"][4] is first.body["messages"][4]
    assert second.body["tools"] is first.body["tools"]


def test_nothing_is_shared_between_tenants_or_salts():
    recent = Recent(1 << 20)
    take(recent, turn(3, cache_salt="one"))
    assert take(recent, turn(4, cache_salt="one"), scope="b").known == 0
    assert take(recent, turn(4, cache_salt="one")).known == 3
    assert take(recent, turn(5, cache_salt="two")).known == 0


def test_memory_is_bounded_and_a_crowd_does_not_push_everyone_out():
    recent = Recent(200_000)

    def play(count, now):
        bodies = [
            turn(count).replace(b"1 ", b"%d" % n).replace(b"2 ", b"%d" % n) for n in range(30, 60)
        ]
        found = [take(recent, raw, now=now).known > 1 for raw in bodies]
        assert recent.used_bytes <= 200_000
        return sum(found)

    play(3, now=0)
    assert 5 < play(4, now=10) < 30
    take(recent, turn(1), now=10_000)
    assert recent.used_bytes < 10_000
    none = Recent(0)
    assert take(none, turn(3)).body and none.used_bytes == 0


def test_what_is_counted_covers_wide_characters_and_leaves_out_larger_bodies():
    plain, wide = Recent(1 << 20), Recent(1 << 20)
    take(plain, turn(5)).memo.notes["step"] = "large"
    take(wide, turn(5).replace(b'"content": "', '"content": "🙂'.encode()))
    assert wide.used_bytes > plain.used_bytes + 2 * len(turn(5))
    small = take(plain, turn(1))
    assert small.known == 1 and small.memo.notes == {}
