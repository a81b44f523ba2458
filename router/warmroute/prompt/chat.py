"""/v1/chat/completions as a conversation."""

from warmroute.api import Body
from warmroute.prompt.conversation import Conversation, Settings, function_tool, refuse


def convert(body: Body, settings: Settings) -> Conversation:
    refuse(body, "chat_template", "truncate_prompt_tokens", "documents")
    hidden = settings.hide_unusable_tools and body.get("tool_choice") == "none"
    tools = None if hidden else body.get("tools")
    return Conversation(
        messages=body["messages"],
        tools=[_tool(tool) for tool in tools] if tools else None,
        kwargs=body.get("chat_template_kwargs") or {},
        effort=body.get("reasoning_effort"),
        add_generation_prompt=body.get("add_generation_prompt", True),
        continue_final_message=body.get("continue_final_message", False),
    )


def _tool(tool: Body) -> Body:
    converted = function_tool(tool["function"])
    if (deferred := tool.get("defer_loading")) is not None:
        converted["function"].setdefault("defer_loading", deferred)
        converted["defer_loading"] = deferred
    return converted
