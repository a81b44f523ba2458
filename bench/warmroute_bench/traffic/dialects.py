"""How a conversation is written, and a reply read, in each API."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import msgspec

from warmroute.api import Api, Body


class Tool(NamedTuple):
    name: str
    description: str
    schema: Body


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: Body
    result: str

    @property
    def function(self) -> Body:
        return {"name": self.name, "arguments": msgspec.json.encode(self.arguments).decode()}


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int | None  # None if the server does not report it.
    output_tokens: int


class Dialect(ABC):
    @abstractmethod
    def body(self, system: str, history: list[Body], max_tokens: int, stream: bool) -> Body: ...

    @abstractmethod
    def tool(self, tool: Tool) -> Body: ...

    @abstractmethod
    def tool_round(self, reply: str, call: ToolCall) -> list[Body]:
        """A reply that ends in a tool call, and the call's result."""

    @abstractmethod
    def text(self, payload: Body) -> str | None:
        """The text in a whole reply or a stream event; None if it has no model output."""

    @abstractmethod
    def usage(self, payload: Body) -> Usage | None:
        """The final usage, which only a whole reply or the end of a stream has."""


class Chat(Dialect):
    def body(self, system: str, history: list[Body], max_tokens: int, stream: bool) -> Body:
        head = [{"role": "system", "content": system}] if system else []
        body: Body = {"messages": head + history, "max_tokens": max_tokens}
        if stream:
            body["stream_options"] = {"include_usage": True}
        return body

    def tool(self, tool: Tool) -> Body:
        function = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
        return {"type": "function", "function": function}

    def tool_round(self, reply: str, call: ToolCall) -> list[Body]:
        calls = [{"id": call.id, "type": "function", "function": call.function}]
        return [
            {"role": "assistant", "content": reply, "tool_calls": calls},
            {"role": "tool", "tool_call_id": call.id, "content": call.result},
        ]

    def text(self, payload: Body) -> str | None:
        if not payload.get("choices"):
            return None
        choice = payload["choices"][0]
        said = choice.get("delta") or choice.get("message") or {}
        # Some servers announce the role at once, long before the first token.
        if "delta" in choice and [name for name in said if said[name]] == ["role"]:
            return None
        return said.get("content") or ""

    def usage(self, payload: Body) -> Usage | None:
        if not (usage := payload.get("usage")):
            return None
        details = usage.get("prompt_tokens_details") or {}
        return Usage(
            usage["prompt_tokens"], details.get("cached_tokens"), usage["completion_tokens"]
        )


class Messages(Dialect):
    def body(self, system: str, history: list[Body], max_tokens: int, stream: bool) -> Body:
        head = {"system": system} if system else {}
        return {**head, "messages": history, "max_tokens": max_tokens}

    def tool(self, tool: Tool) -> Body:
        return {"name": tool.name, "description": tool.description, "input_schema": tool.schema}

    def tool_round(self, reply: str, call: ToolCall) -> list[Body]:
        use = {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
        result = {"type": "tool_result", "tool_use_id": call.id, "content": call.result}
        return [
            {"role": "assistant", "content": [{"type": "text", "text": reply}, use]},
            {"role": "user", "content": [result]},
        ]

    def text(self, payload: Body) -> str | None:
        if payload.get("type") == "message":
            return "".join(block.get("text", "") for block in payload["content"])
        if payload.get("type") == "content_block_delta":
            return payload["delta"].get("text") or ""
        return None

    def usage(self, payload: Body) -> Usage | None:
        if not (usage := payload.get("usage")):
            return None
        cached = usage.get("cache_read_input_tokens")
        written = usage.get("cache_creation_input_tokens") or 0
        return Usage(
            usage["input_tokens"] + written + (cached or 0), cached, usage["output_tokens"]
        )


class Responses(Dialect):
    def body(self, system: str, history: list[Body], max_tokens: int, stream: bool) -> Body:
        head = {"instructions": system} if system else {}
        return {**head, "input": history, "max_output_tokens": max_tokens, "store": False}

    def tool(self, tool: Tool) -> Body:
        return {"type": "function", **Chat().tool(tool)["function"]}

    def tool_round(self, reply: str, call: ToolCall) -> list[Body]:
        return [
            {"role": "assistant", "content": reply},
            {"type": "function_call", "call_id": call.id, **call.function},
            {"type": "function_call_output", "call_id": call.id, "output": call.result},
        ]

    def text(self, payload: Body) -> str | None:
        if payload.get("object") == "response":
            messages = [item for item in payload["output"] if item["type"] == "message"]
            return "".join(part.get("text", "") for item in messages for part in item["content"])
        kind = payload.get("type", "")
        if kind == "response.output_text.delta":
            return str(payload["delta"])
        return "" if kind.endswith(".delta") else None

    def usage(self, payload: Body) -> Usage | None:
        if not (usage := payload.get("response", payload).get("usage")):
            return None
        cached = usage["input_tokens_details"]["cached_tokens"]
        return Usage(usage["input_tokens"], cached, usage["output_tokens"])


DIALECTS: dict[Api, Dialect] = {
    Api.CHAT: Chat(),
    Api.MESSAGES: Messages(),
    Api.RESPONSES: Responses(),
}
