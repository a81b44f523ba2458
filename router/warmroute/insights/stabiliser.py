"""The opt-in edits that keep a prefix steady: one order of tools, and no billing line."""

from collections import OrderedDict
from typing import Any

from warmroute.api import Api, Body
from warmroute.insights.identity import identify
from warmroute.insights.outline import SYSTEM_FIELDS, tool_name
from warmroute.insights.wording import BILLING_LINE
from warmroute.prompt.conversation import BILLING_HEADER
from warmroute.prompt.opening import opening
from warmroute.proxy.call import Call

# Names remembered over all conversations, as hashes of about 40 bytes each.
_MAX_NAMES = 500_000
_CONVERSATION_NAMES = 8  # What an entry itself costs.


class Stabiliser:
    def __init__(self) -> None:
        self._orders: OrderedDict[int, list[int]] = OrderedDict()
        self._names = 0

    def edit(self, call: Call, body: Body) -> Body:
        """The top-level fields to replace."""
        assert call.api
        edits = _without_billing(body) if BILLING_HEADER.encode() in call.raw else {}
        if (tools := body.get("tools")) and call.api is not Api.COMPLETIONS:
            who = identify(call.request.headers, body.get("cache_salt"), call.hints)
            key = who.key if who.exclusive else who.key ^ opening(call.api, body)
            if (order := self._order(key, [*map(_name, tools)])) != sorted(order):
                edits["tools"] = [tools[at] for at in order]
        return edits

    def _order(self, conversation: int, names: list[int]) -> list[int]:
        """Known tools as they first came, then the new. One that is gone keeps its place."""
        known = self._orders.pop(conversation, None)
        self._names -= 0 if known is None else len(known) + _CONVERSATION_NAMES
        places = {name: at for at, name in enumerate(dict.fromkeys([*(known or ()), *names]))}
        self._orders[conversation] = list(places)
        self._names += len(places) + _CONVERSATION_NAMES
        while self._names > _MAX_NAMES:
            self._names -= len(self._orders.popitem(last=False)[1]) + _CONVERSATION_NAMES
        return sorted(range(len(names)), key=lambda at: places[names[at]])


def _name(tool: Any) -> int:
    return hash(tool_name(tool)) if isinstance(tool, dict) else 0


def _without_billing(body: Body) -> Body:
    """Only from instructions: elsewhere the line may be what the conversation is about."""
    edits: Body = {name: _cleaned(body[name]) for name in SYSTEM_FIELDS if name in body}
    for name in ("messages", "input"):
        if isinstance(body.get(name), list):
            edits[name] = [
                turn | {"content": _cleaned(turn["content"])} if _instructs(turn) else turn
                for turn in body[name]
            ]
    return {name: value for name, value in edits.items() if value != body[name]}


def _instructs(turn: Any) -> bool:
    return (
        isinstance(turn, dict) and turn.get("role") in ("system", "developer") and "content" in turn
    )


def _cleaned(content: Any) -> Any:
    if isinstance(content, str):
        return BILLING_LINE.sub("", content)
    if not isinstance(content, list):
        return content
    parts = []
    for part in content:
        text = part.get("text") if isinstance(part, dict) else None
        if not isinstance(text, str) or (rest := _cleaned(text)) == text:
            parts.append(part)
        elif rest:
            parts.append(part | {"text": rest})
    return parts
