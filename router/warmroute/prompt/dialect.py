"""Which API a request body is written for, where no path says."""

from warmroute.api import Api, Body

_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "image")
_ANTHROPIC_FIELDS = ("system", "thinking", "output_config", "stop_sequences")


def api_of(body: Body) -> Api:
    if "messages" not in body:
        if "input" in body:
            return Api.RESPONSES
        return Api.COMPLETIONS if "prompt" in body else Api.CHAT
    parts = [
        part for message in objects(body["messages"]) for part in objects(message.get("content"))
    ]
    anthropic = (
        any(name in body for name in _ANTHROPIC_FIELDS)
        or any("input_schema" in tool for tool in objects(body.get("tools")))
        or any(part.get("type") in _ANTHROPIC_BLOCKS for part in parts)
    )
    return Api.MESSAGES if anthropic and not only_chat(body) else Api.CHAT


def only_chat(body: Body) -> bool:
    return any("function" in tool for tool in objects(body.get("tools"))) or any(
        "tool_calls" in message or message.get("role") in ("tool", "developer")
        for message in objects(body.get("messages"))
    )


def objects(value: object) -> list[Body]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
