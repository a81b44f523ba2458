"""Chat messages rewritten as vLLM and transformers hand them to a template."""

import json
from typing import Any

import msgspec

from warmroute.api import Body
from warmroute.prompt.conversation import BILLING_HEADER, Conversation
from warmroute.prompt.errors import Unsupported
from warmroute.prompt.memo import Folded, Memo, fold

# Where each kind of part keeps its text.
TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
    "tool_reference": "name",
}
# Keys that vLLM knows are dropped from a part. Others, such as cache_control, reach the template.
KNOWN_PART_KEYS = {"type", "closed", "prompt_cache_breakpoint", *TEXT_KEYS.values()}


def normalize(conversation: Conversation, memo: Memo, *, parts: bool, developer: bool) -> Folded:
    """Messages for a template that does or does not take content `parts` and `developer`."""
    name_first = conversation.call_name_first
    messages, traits = fold(conversation.messages, _add_message, memo, parts, name_first)
    if not messages:
        raise Unsupported("the request has no messages")
    if "developer role" in traits and not developer:
        messages = _without_developer(messages)
    return Folded(messages, traits)


def _add_message(
    source: Body, messages: list[Body], traits: set[str], parts: bool, name_first: bool
) -> None:
    role, content = source["role"], source.get("content")
    if parts or type(content) is not str or not content or role == "system":
        content = _content(source, parts, traits)
    message = {"role": role, "content": content}
    if role == "assistant":
        message = _assistant(message, source, name_first, traits)
    elif role == "tool":
        if (call_id := source.get("tool_call_id")) is not None:
            message["tool_call_id"] = call_id
    elif role == "developer":
        traits.add("developer role")
        if source.get("tools") is not None:
            raise Unsupported("a developer message has tools")
    elif role == "system" and messages:
        traits.add("inline system")
    if "name" in source or "task" in source:
        message |= {k: source[k] for k in ("name", "task") if type(source.get(k)) is str}
    messages.append(message)


def _content(source: Body, as_parts: bool, traits: set[str]) -> str | list[Body]:
    role, content = source["role"], source.get("content")
    if not content and role == "assistant" and source.get("refusal"):
        content = source["refusal"]
    if content is None:
        parts = []
    elif isinstance(content, str):
        parts = [{"type": "text", "text": content}]
    elif isinstance(content, list):
        traits.add("content parts")
        parts = [_part(part) for part in content]
    else:
        raise Unsupported("a message's content is neither text nor a list")
    if role == "system":
        parts = _without_billing_header(parts)
    if not as_parts:
        return "\n".join([text for part in parts if (text := part.get("text", part.get("name")))])
    if role == "tool" and all(part["type"] == "text" for part in parts):
        return "\n".join([part["text"] for part in parts])
    return parts


def _part(part: Body) -> Body:
    kind = part["type"]
    if kind not in TEXT_KEYS or "uuid" in part:
        raise Unsupported(f"a message holds a part of type {kind!r}")
    text = part[TEXT_KEYS[kind]]
    if not isinstance(text, str):
        raise Unsupported("a text part holds no text")
    if kind == "tool_reference":
        return {"type": kind, "name": text}
    converted = {"type": "text", "text": text}
    if len(part) > 2:
        converted |= {key: value for key, value in part.items() if key not in KNOWN_PART_KEYS}
    return converted


def _without_billing_header(parts: list[Body]) -> list[Body]:
    kept = []
    for part in parts:
        if not part.get("text", "").startswith(BILLING_HEADER):
            kept.append(part)
        elif rest := part["text"].partition("\n")[2]:
            kept.append(part | {"text": rest})
    return kept


def _assistant(message: Body, source: Body, name_first: bool, traits: set[str]) -> Body:
    if calls := source.get("tool_calls"):
        traits.add("tool calls")
        message["tool_calls"] = [_tool_call(call, name_first) for call in calls]
    reasoning = source.get("reasoning")
    if reasoning is None and (reasoning := source.get("reasoning_content")) is None:
        return message
    if not isinstance(reasoning, str):
        raise Unsupported("a message's reasoning is not text")
    traits.add("reasoning")
    return {
        "thinking": reasoning,
        **message,
        "reasoning": reasoning,
        "reasoning_content": reasoning,
    }


def _tool_call(call: Body, name_first: bool) -> Body:
    function = call["function"]
    name, arguments = function["name"], _arguments(function["arguments"])
    if name_first:
        function = {"name": name, "arguments": arguments}
    else:
        function = {"arguments": arguments, "name": name}
    return {"id": call["id"], "function": function, "type": call["type"]}


def _arguments(arguments: Any) -> Body:
    """Anything but a JSON object counts as no arguments."""
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments)
        except msgspec.DecodeError:
            try:
                arguments = json.loads(arguments)  # vLLM's parser also takes NaN and 1e999.
            except json.JSONDecodeError:
                return {}
    return arguments if isinstance(arguments, dict) else {}


def _without_developer(messages: list[Body]) -> list[Body]:
    """Developer messages become system messages, and those are merged at the front."""
    system = [message for message in messages if message["role"] in ("system", "developer")]
    if len(system) == 1 and system[0] is messages[0]:
        return [messages[0] | {"role": "system"}, *messages[1:]]
    texts = [
        content if isinstance(content, str) else "\n".join(part["text"] for part in content)
        for content in (message["content"] for message in system)
    ]
    others = [message for message in messages if message["role"] not in ("system", "developer")]
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]
