"""A request of any API as one list of items, each with its place in the client's own body.

The converters in `prompt/` renumber messages and refuse media, so they cannot serve here.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from warmroute.api import Api, Body
from warmroute.prompt.text import texts, turns

SYSTEM_FIELDS = ("system", "instructions")
_NAME_CHARS = 128
_encode = msgspec.json.Encoder().encode


class Item(NamedTuple):
    # system, user, assistant or tool; or prompt, for the whole of a completions request.
    role: str
    text: str
    # Its index in the request's list of messages, or -1 if it is a field of its own.
    at: int
    reasoning: str = ""
    call_id: str = ""


class Tool(NamedTuple):
    name: str
    definition: str


@dataclass(frozen=True, slots=True)
class Outline:
    api: Api
    body: Body
    # The instructions that lead the request, and all that follows them.
    system: list[Item]
    history: list[Item]
    tools: list[Tool]
    # What each message became, by its index.
    parts: dict[int, list[Item]] = field(default_factory=dict)

    @property
    def system_text(self) -> str:
        return "\n".join([item.text for item in self.system])

    @property
    def list_name(self) -> str:
        return self.api.history

    def where(self, item: Item) -> str:
        if item.at >= 0:
            return f"{self.list_name}[{item.at}]"
        return {Api.COMPLETIONS: "prompt", Api.RESPONSES: "instructions"}.get(self.api, "system")

    def start(self, index: int) -> int:
        """Where in the request's messages this item of the history begins."""
        return self.history[index].at if index < len(self.history) else len(turns(self.body))


def outline(api: Api, body: Body, most: int | None = None, like: Outline | None = None) -> Outline:
    """With `most`, it leaves out the tools and may stop at that many items of history.

    A message that `like` has in the same place is replaced by that very object. It is then not
    read again, here or by a renderer with a memo.
    """
    if api is Api.COMPLETIONS:
        return Outline(api, body, [], [Item("prompt", _text(body.get("prompt")), -1)], [])
    items = [Item("system", _text(body[name]), -1) for name in SYSTEM_FIELDS if body.get(name)]
    thought, lead = "", len(items)
    own, theirs = turns(body), turns(like.body) if like else []
    known, parts = like.parts if like else {}, {}
    for at, turn in enumerate(own):
        if most and len(items) - lead >= most:
            break
        if not isinstance(turn, dict):
            continue
        if at < len(theirs) and same_json(turn, theirs[at]):
            own[at] = turn = theirs[at]
        if turn.get("type") == "reasoning":
            thought += _text(turn.get("content") or turn.get("summary"))
            continue
        parts[at] = known[at] if at in known and turn is theirs[at] else [*_items(turn, at)]
        for item in parts[at]:
            lead += lead == len(items) and item.role == "system"
            items.append(item._replace(reasoning=thought) if thought else item)
            thought = ""
    listed = () if most else body.get("tools") or ()
    tools = [_tool(tool) for tool in listed if isinstance(tool, dict)]
    return Outline(api, body, items[:lead], items[lead:], tools, parts)


def same_json(first: Any, second: Any) -> bool:
    """Stricter than `==`, since the order of keys can reach the prompt."""
    return bool(first == second) and _encode(first) == _encode(second)


def tool_name(tool: Body) -> str:
    return str(_function(tool).get("name") or tool.get("type"))[:_NAME_CHARS]


def _function(tool: Body) -> Body:
    return tool["function"] if isinstance(tool.get("function"), dict) else tool


def _tool(tool: Body) -> Tool:
    inner = _function(tool)
    schema = inner.get("parameters") or inner.get("input_schema") or inner.get("tools")
    return Tool(tool_name(tool), f"{inner.get('description')}\n{_json(schema)}")


def _items(turn: Body, at: int) -> Iterator[Item]:
    role, content = turn.get("role"), turn.get("content")
    if role is None and "output" in turn:
        yield Item("tool", _text(turn["output"]), at, call_id=str(turn.get("call_id")))
    elif role is None:
        yield Item("assistant", _call(turn), at)
    elif role == "tool":
        yield Item("tool", _text(content), at, call_id=str(turn.get("tool_call_id")))
    elif role == "assistant":
        yield _assistant(turn, at)
    else:
        results = _blocks(content, "tool_result")
        for block in results:
            yield Item("tool", _text(block.get("content")), at, "", str(block.get("tool_use_id")))
        if (text := _text(content)) or not results:
            yield Item("system" if role in ("system", "developer") else "user", text, at)


def _assistant(turn: Body, at: int) -> Item:
    content = turn.get("content")
    text = _text(content)
    thought = _text(turn.get("reasoning") or turn.get("reasoning_content"))
    thought += "".join([_text(block.get("thinking")) for block in _blocks(content, "thinking")])
    if "</think>" in text:
        inline, _, text = text.partition("</think>")
        thought += inline.removeprefix("<think>").strip()
    calls = [call.get("function") or call for call in turn.get("tool_calls") or ()]
    calls += _blocks(content, "tool_use")
    return Item("assistant", "\n".join([text.strip(), *map(_call, calls)]).strip(), at, thought)


def _call(call: Body) -> str:
    arguments = call.get("arguments", call.get("input"))
    if isinstance(arguments, str):
        # vLLM parses them, so their spacing does not reach the prompt.
        with suppress(msgspec.DecodeError):
            arguments = msgspec.json.decode(arguments)
    return f"{call.get('name')} {_json(arguments)}"


def _blocks(content: Any, kind: str) -> list[Body]:
    blocks = content if isinstance(content, list) else ()
    return [block for block in blocks if isinstance(block, dict) and block.get("type") == kind]


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(filter(None, map(_text, content)))
    if not isinstance(content, dict):
        return "" if content is None else str(content).strip()
    if content.get("type") in ("tool_result", "tool_use", "thinking", "redacted_thinking"):
        return ""
    return _text(content["text"]) if "text" in content else "\n".join(texts(content))


def _json(value: Any) -> str:
    return _encode(value).decode()
