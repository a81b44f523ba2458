"""The form that the chat, messages and responses APIs share on their way to a chat template."""

from dataclasses import dataclass, field
from typing import Any

from warmroute.api import Body
from warmroute.prompt.errors import Unsupported

# Claude Code starts its system prompt with this line, whose value changes on every request.
BILLING_HEADER = "x-anthropic-billing-header"


@dataclass(slots=True)
class Conversation:
    """Messages are in the chat API's form. They may be the request's own: never change them."""

    messages: list[Body]
    tools: list[Body] | None = None
    kwargs: Body = field(default_factory=dict)
    effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    # Templates that print a tool call as JSON show its key order, which depends on the API.
    call_name_first: bool = False


@dataclass(frozen=True, slots=True)
class Settings:
    """How a worker converts requests, as far as its flags and its template decide that."""

    hide_unusable_tools: bool = False
    merge_inline_system: bool = False
    disabled_thinking_effort: str = "none"


def function_tool(definition: Body) -> Body:
    """A tool as vLLM gives it to templates: known keys only, in a fixed order."""
    function = {
        "name": definition["name"],
        "description": definition.get("description"),
        "parameters": definition.get("parameters"),
    }
    for key in ("strict", "defer_loading"):
        if definition.get(key) is not None:
            function[key] = definition[key]
    return {"type": "function", "function": function}


def tool_call(call_id: str, name: str, arguments: Any) -> Body:
    return {"id": call_id, "function": {"name": name, "arguments": arguments}, "type": "function"}


def refuse(body: Body, *fields: str) -> None:
    """Leave the request to a worker if it sets any of these fields."""
    for name in fields:
        if body.get(name) is not None:
            raise Unsupported(f"the request sets {name}")
