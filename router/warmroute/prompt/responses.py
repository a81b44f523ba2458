"""/v1/responses as a conversation."""

from typing import Any

from warmroute.api import Body
from warmroute.prompt.conversation import Conversation, Settings, function_tool, refuse, tool_call
from warmroute.prompt.errors import Unsupported
from warmroute.prompt.memo import Memo, fold

# A model sees a custom (free-text) tool as a function with this one argument.
CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The text payload for this tool."}},
    "required": ["input"],
    "additionalProperties": False,
}
_MORE_TOOLS = "additional_tools"


def convert(body: Body, settings: Settings, memo: Memo) -> Conversation:
    refuse(body, "previous_response_id", "previous_input_messages", "prompt")
    if body.get("truncation", "disabled") != "disabled":
        raise Unsupported("the request sets truncation")
    kwargs = body.get("chat_template_kwargs") or {}
    if any(value in (None, "auto") for value in kwargs.values()):
        raise Unsupported("a template argument is null or auto")

    items = body["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    messages, kinds = fold(items, _add_item, memo)
    if instructions := body.get("instructions"):
        messages = [{"role": "system", "content": instructions}, *messages]
    tools = body.get("tools") or []
    if _MORE_TOOLS in kinds:
        for item in items:
            if item.get("type") == _MORE_TOOLS:
                tools = _with_tools(tools, item["tools"])
    last: Body = next((item for item in reversed(items) if item.get("type") != _MORE_TOOLS), {})
    unfinished = last.get("type", "message") in ("message", "reasoning") and (
        last.get("status") in ("in_progress", "incomplete")
    )

    hidden = settings.hide_unusable_tools and body.get("tool_choice") == "none"
    return Conversation(
        messages=messages,
        tools=fold(tools, _add_tool, memo).results if tools and not hidden else None,
        kwargs=kwargs,
        effort=(body.get("reasoning") or {}).get("effort"),
        add_generation_prompt=not unfinished,
        continue_final_message=unfinished,
        call_name_first=True,
    )


def _add_item(item: Body, messages: list[Body], kinds: set[str]) -> None:
    kind = item.get("type", "message")
    if kind == "message":
        if item["role"] == "assistant":
            _add_to_assistant(messages, "content", _first_text(item["content"]))
        else:
            messages.append(item)
    elif kind in ("function_call", "custom_tool_call"):
        name = f"{item['namespace']}__{item['name']}" if item.get("namespace") else item["name"]
        arguments = item["arguments"] if kind == "function_call" else {"input": item["input"]}
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant"})
        call = tool_call(item["call_id"], name, arguments)
        messages[-1] = messages[-1] | {"tool_calls": [*messages[-1].get("tool_calls", ()), call]}
    elif kind in ("function_call_output", "custom_tool_call_output"):
        messages.append(
            {"role": "tool", "content": item["output"], "tool_call_id": item["call_id"]}
        )
    elif kind == "reasoning":
        if item.get("encrypted_content"):
            raise Unsupported("the input holds encrypted reasoning")
        text = _first_text(item.get("content") or item.get("summary"))
        _add_to_assistant(messages, "reasoning", text)
    elif kind == _MORE_TOOLS:
        kinds.add(kind)
    else:
        raise Unsupported(f"the input holds an item of type {kind!r}")


def _add_to_assistant(messages: list[Body], key: str, text: str) -> None:
    """Reasoning, text and calls in a row are one message, until one of the first two repeats."""
    if messages and messages[-1]["role"] == "assistant" and key not in messages[-1]:
        messages[-1] = messages[-1] | {key: text}
    else:
        messages.append({"role": "assistant", key: text})


def _first_text(content: Any) -> Any:
    """vLLM keeps only the first part of what the assistant said or thought."""
    if isinstance(content, str):
        return content
    return content[0]["text"] if content else ""


def _with_tools(tools: list[Body], added: list[Body]) -> list[Body]:
    names = [tool["name"] for tool in tools + added if "name" in tool]
    if len(set(names)) < len(names):
        raise Unsupported("additional_tools redefines a tool")
    return tools + added


def _add_tool(tool: Body, functions: list[Body], met: set[str], prefix: str = "") -> None:
    """Hosted tools, such as web search, never reach the template."""
    kind = tool["type"]
    if kind == "function":
        functions.append(function_tool(tool | {"name": prefix + tool["name"]}))
    elif kind == "custom":
        functions.append(function_tool(_custom(tool) | {"name": prefix + tool["name"]}))
    elif kind == "namespace":
        for inner in tool["tools"]:
            _add_tool(inner, functions, met, f"{tool['name']}__")
    elif kind == "tool_search" and tool.get("execution") == "client":
        if not (tool.get("description") and tool.get("parameters")):
            raise Unsupported("tool_search has no description or no parameters")
        functions.append(function_tool(tool | {"name": kind}))


def _custom(tool: Body) -> Body:
    description = tool.get("description")
    form = tool.get("format") or {}
    if form.get("type") == "grammar":
        rule = f"The `input` argument must match this {form['syntax']} grammar:\n"
        description = (f"{description}\n\n" if description else "") + rule + form["definition"]
    return {
        "description": description,
        "parameters": CUSTOM_PARAMETERS,
        "defer_loading": tool.get("defer_loading"),
    }
