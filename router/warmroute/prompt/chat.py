"""/v1/chat/completions as a conversation."""

from warmroute.api import Body
from warmroute.prompt.conversation import Conversation, Settings, function_tool, refuse
from warmroute.prompt.memo import Memo, fold


def convert(body: Body, settings: Settings, memo: Memo) -> Conversation:
    refuse(body, "chat_template", "truncate_prompt_tokens", "documents")
    hidden = settings.hide_unusable_tools and body.get("tool_choice") == "none"
    tools = None if hidden else body.get("tools")
    return Conversation(
        messages=body["messages"],
        tools=fold(tools, _add_tool, memo).results if tools else None,
        kwargs=body.get("chat_template_kwargs") or {},
        effort=body.get("reasoning_effort"),
        add_generation_prompt=body.get("add_generation_prompt", True),
        continue_final_message=body.get("continue_final_message", False),
    )


def _add_tool(tool: Body, tools: list[Body], _: set[str]) -> None:
    converted = function_tool(tool["function"])
    if (deferred := tool.get("defer_loading")) is not None:
        converted["function"].setdefault("defer_loading", deferred)
        converted["defer_loading"] = deferred
    tools.append(converted)
