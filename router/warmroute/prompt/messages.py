"""/v1/messages as a conversation."""

from warmroute.api import Body
from warmroute.prompt.conversation import (
    BILLING_HEADER,
    Conversation,
    Settings,
    function_tool,
    tool_call,
)
from warmroute.prompt.errors import Unsupported
from warmroute.prompt.memo import Memo, fold


def convert(body: Body, settings: Settings, memo: Memo) -> Conversation:
    system = body.get("system") or ""
    if not isinstance(system, str):
        system = _system_text(system)
    messages, roles = fold(body["messages"], _add_message, memo)
    if "system" in roles and settings.merge_inline_system:
        system += "".join([m["content"] for m in messages if m["role"] == "system"])
        messages = [m for m in messages if m["role"] != "system"]
    if system:
        messages = [{"role": "system", "content": system}, *messages]

    effort = (body.get("output_config") or {}).get("effort")
    if (body.get("thinking") or {}).get("type") in ("disabled", "between_tools"):
        effort = settings.disabled_thinking_effort
    unusable = (body.get("tool_choice") or {}).get("type") == "none"
    tools = None if unusable and settings.hide_unusable_tools else body.get("tools")
    return Conversation(
        messages=messages,
        tools=None if tools is None else fold(tools, _add_tool, memo).results,
        kwargs=body.get("chat_template_kwargs") or {},
        effort=effort,
    )


def _add_message(message: Body, messages: list[Body], roles: set[str]) -> None:
    role, content = message["role"], message["content"]
    if role == "system":
        if text := _system_text(content):
            roles.add(role)
            messages.append({"role": role, "content": text})
    elif isinstance(content, str):
        messages.append({"role": role, "content": content})
    else:
        _add_blocks(messages, role, content)


def _system_text(content: str | list[Body]) -> str:
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if any(block["type"] != "text" for block in blocks):
        raise Unsupported("a system message holds more than text")
    return "".join(b["text"] for b in blocks if not b["text"].startswith(BILLING_HEADER))


def _add_blocks(messages: list[Body], role: str, blocks: list[Body]) -> None:
    """Tool results become messages of their own, ahead of the rest of their message."""
    message: Body = {"role": role}
    for block in blocks:
        kind = block["type"]
        if kind == "text":
            if text := block["text"]:
                message.setdefault("content", []).append(text)
        elif kind == "tool_use" and block["id"]:
            call = tool_call(block["id"], block["name"], block.get("input"))
            message.setdefault("tool_calls", []).append(call)
        elif kind == "tool_result" and role == "user":
            result = block.get("content") or ""
            if not isinstance(result, str):
                result = _result(result)
            call_id = block.get("tool_use_id") or ""
            messages.append({"role": "tool", "content": result, "tool_call_id": call_id})
        elif kind == "thinking":
            message["reasoning"] = message.get("reasoning", "") + block["thinking"]
        elif kind != "redacted_thinking":
            raise Unsupported(f"a message holds a block of type {kind!r}")
    if texts := message.get("content"):
        parts = texts[0] if len(texts) == 1 else [{"type": "text", "text": t} for t in texts]
        message["content"] = parts
    if texts or role != "user":
        messages.append(message)


def _result(blocks: list[Body]) -> str | list[Body]:
    texts, references = [], []
    for block in blocks:
        if block["type"] == "text":
            texts.append(block["text"])
        elif block["type"] == "tool_reference":
            references.append({"type": "tool_reference", "name": block["tool_name"]})
        else:
            raise Unsupported(f"a tool result holds a block of type {block['type']!r}")
    text = "\n".join(texts)
    if references and text:
        references.append({"type": "text", "text": text})
    return references or text


def _add_tool(tool: Body, tools: list[Body], _: set[str]) -> None:
    schema = tool["input_schema"]
    if "type" not in schema:
        schema = schema | {"type": "object"}
    tools.append(function_tool(tool | {"parameters": schema}))
