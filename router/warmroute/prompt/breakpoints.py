"""The cache marks of Anthropic's and OpenAI's APIs: which prefixes to keep, and for how long."""

import re
from collections.abc import Iterator
from itertools import compress, count
from typing import Any, NamedTuple

from warmroute.api import Api, Body
from warmroute.prompt.dialect import objects
from warmroute.prompt.memo import Memo, fold

DEFAULT_SECONDS = 30 * 60
MAX_SECONDS = 24 * 3600
_UNITS = {"s": 1, "m": 60, "h": 3600}
_MARKS = ("cache_control", "prompt_cache_breakpoint")
# Ends a request that is cut off inside its system prompt or tools; templates want a user turn.
_ANY_TURN = [{"role": "user", "content": "\0"}]


class BadLifetime(ValueError):
    pass


class Breakpoint(NamedTuple):
    # The request cut off after the mark, or None if the mark covers the whole prompt.
    head: Body | None
    seconds: int


def breakpoints(api: Api, body: Body, memo: Memo) -> list[Breakpoint]:
    """Latest first. Keeping a prefix keeps all before it, so only longer lifetimes follow."""
    options = body.get("prompt_cache_options")
    usual = _lifetime(options, "prompt_cache_options", DEFAULT_SECONDS)
    whole = 0
    if isinstance(options, dict) and options.get("mode") != "explicit":
        whole = usual
    if isinstance(automatic := body.get("cache_control"), dict):
        whole = max(whole, _lifetime(automatic, "cache_control", usual))
    if (retention := body.get("prompt_cache_retention")) in ("in_memory", "in-memory"):
        whole = max(whole, usual)
    elif retention is not None:
        whole = max(whole, _seconds(retention, "prompt_cache_retention"))

    found = [Breakpoint(None, whole)] if whole else []
    for name, at, part, holder in _markable(api, body, memo):
        for mark in _MARKS:
            if isinstance(holder.get(mark), dict):
                seconds = _lifetime(holder[mark], mark, usual)
                if not found or seconds > found[-1].seconds:
                    found.append(Breakpoint(_cut(api, body, name, at, part), seconds))
    return found


def _parts_name(item: Body) -> str:
    return "output" if "output" in item else "content"


def _markable(api: Api, body: Body, memo: Memo) -> Iterator[tuple[str, int, int | None, Body]]:
    """In marked items, from the end: each field, place in it, content part and the object there."""
    for name in (api.history, "system", "tools"):
        if type(items := body.get(name)) is not list:
            continue
        marked = fold(items, _add_whether_marked, memo, name).results
        for at in reversed(list(compress(count(), marked))):
            yield name, at, None, (item := items[at])
            for part, content in _objects_backwards(item.get(_parts_name(item))):
                yield name, at, part, content


def _add_whether_marked(item: Any, marked: list[bool], _: set[str], name: str) -> None:
    holders = [item, *objects(item.get(_parts_name(item)))] if type(item) is dict else ()
    marked.append(not all(holder.keys().isdisjoint(_MARKS) for holder in holders))


def _objects_backwards(items: Any) -> Iterator[tuple[int, Body]]:
    for at in range(len(items) - 1, -1, -1) if isinstance(items, list) else ():
        if isinstance(items[at], dict):
            yield at, items[at]


def _cut(api: Api, body: Body, name: str, at: int, part: int | None) -> Body | None:
    items = body[name][: at + 1]
    if part is not None:
        parts = _parts_name(items[at])
        items[at] = items[at] | {parts: items[at][parts][: part + 1]}
    if name != api.history:
        # The templates' order of system prompt and tools varies, so all that leads is kept.
        history = body.get(api.history)
        lead = [
            turn
            for turn in (history[:1] if isinstance(history, list) else ())
            if isinstance(turn, dict) and turn.get("role") in ("system", "developer")
        ]
        return body | {name: items, api.history: lead + _ANY_TURN}
    if len(items) == len(body[name]) and items[at] == body[name][at]:
        return None
    if items[at].get("role") in ("system", "developer"):
        items += _ANY_TURN
    return body | {name: items}


def _lifetime(mark: Any, name: str, usual: int) -> int:
    ttl = mark.get("ttl") if isinstance(mark, dict) else None
    return usual if ttl is None else _seconds(ttl, f"{name}.ttl")


def _seconds(ttl: Any, name: str) -> int:
    match = re.fullmatch(r"([0-9]{1,6})([smh])", ttl) if isinstance(ttl, str) else None
    seconds = int(match[1]) * _UNITS[match[2]] if match else 0
    if not 0 < seconds <= MAX_SECONDS:
        raise BadLifetime(f'`{name}` must be a time like "5m" or "1h", of at most 24 hours')
    return seconds
