"""A harness's state, which can be edited and written as a request to any chat-like API."""

import json
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from random import Random

from warmroute.api import Api, Body
from warmroute_bench.traffic.dialects import DIALECTS, Tool, ToolCall
from warmroute_bench.traffic.words import filler

TOOL_NAMES = ("bash", "create", "edit", "find_file", "open", "search_dir", "submit")
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
DATE_FORMATS = (
    "Today's date: %Y-%m-%d",
    "Today is %A, %B %d, %Y.",
    "Date: %a %b %d %Y",
    "Current time: %Y-%m-%dT%H:%M:%SZ",
    "It is %I:%M %p.",
    "Heute ist der %d.%m.%Y, %H:%M Uhr.",
    "Fecha: %d/%m/%Y",
    "今天是%Y年%m月%d日。",
    "Generated %a, %d %b %Y %H:%M:%S GMT",
)


@dataclass(slots=True)
class Message:
    role: str
    text: str
    reasoning: str = ""
    # An assistant's call, or the one that a result answers.
    call: ToolCall | None = None


@dataclass(slots=True)
class Session:
    model: str
    api: Api
    system: str
    tools: list[Tool]
    date_format: str = DATE_FORMATS[0]
    now: datetime = datetime(2026, 3, 9, 14, 5, 30)
    thinking: bool = True
    messages: list[Message] = field(default_factory=list)
    fields: Body = field(default_factory=dict)

    def body(self, max_tokens: int = 1, stream: bool = False) -> Body:
        dialect = DIALECTS[self.api]
        system = f"{self.system}\n\n{self.now.strftime(self.date_format)}"
        history = [item for message in self.messages for item in _WRITERS[self.api](message)]
        return {
            "model": self.model,
            **dialect.body(system, history, max_tokens, stream),
            "tools": [dialect.tool(tool) for tool in self.tools],
            "chat_template_kwargs": {"enable_thinking": self.thinking},
            "stream": stream,
            **self.fields,
        }


def new_session(rng: Random, model: str, api: Api, system: str, tool_words: int = 30) -> Session:
    tools = [Tool(name, filler(Random(name), tool_words), SCHEMA) for name in TOOL_NAMES]
    session = Session(model, api, system, tools, rng.choice(DATE_FORMATS))
    session.now += timedelta(minutes=rng.randrange(500_000))
    return session


def tool_round(rng: Random, result_words: int) -> list[Message]:
    name, arguments = rng.choice(TOOL_NAMES), {"path": filler(rng, 2)}
    call = ToolCall(f"call_{rng.getrandbits(48):x}", name, arguments, "")
    return [
        Message("assistant", filler(rng, 25), filler(rng, 40), call),
        Message("tool", filler(rng, result_words), call=call),
    ]


def generated_history(rng: Random, rounds: int = 10) -> list[Message]:
    history = [Message("system", filler(rng, 300)), Message("user", filler(rng, 150))]
    for _ in range(rounds):
        if rng.random() < 0.8:
            history += tool_round(rng, rng.randrange(20, 400))
        else:
            history.append(Message("assistant", filler(rng, 40), filler(rng, 40)))
            history.append(Message("user", filler(rng, 30)))
    return history


def read_history(path: Path) -> list[Message]:
    """Chat messages: a JSON list, or one under `history` (SWE-agent's) or `messages`."""
    found = json.loads(path.read_bytes())
    history, call = [], None
    for message in found if isinstance(found, list) else found.get("history") or found["messages"]:
        role = message["role"]
        if role != "tool":
            call = None
        for entry in (message.get("tool_calls") or ())[:1]:
            function = entry["function"]
            call = ToolCall(entry["id"], function["name"], json.loads(function["arguments"]), "")
        text = message.get("content") or ""
        # Recorded histories seldom have reasoning, so the reply stands in for it.
        thought = f"Next: {text[:200]}" if role == "assistant" else ""
        history.append(Message(role, text, message.get("reasoning_content") or thought, call))
    return history


def _chat(message: Message) -> list[Body]:
    written: Body = {"role": message.role, "content": message.text}
    if message.reasoning:
        written["reasoning_content"] = message.reasoning
    if (call := message.call) and message.role == "tool":
        written["tool_call_id"] = call.id
    elif call:
        written["tool_calls"] = [{"id": call.id, "type": "function", "function": call.function}]
    return [written]


def _messages(message: Message) -> list[Body]:
    if (call := message.call) and message.role == "tool":
        result = {"type": "tool_result", "tool_use_id": call.id, "content": message.text}
        return [{"role": "user", "content": [result]}]
    blocks: list[Body] = [{"type": "text", "text": message.text}]
    if message.reasoning:
        blocks.insert(0, {"type": "thinking", "thinking": message.reasoning, "signature": "s"})
    if call:
        blocks.append(
            {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
        )
    return [{"role": message.role, "content": blocks}]


def _responses(message: Message) -> list[Body]:
    if (call := message.call) and message.role == "tool":
        return [{"type": "function_call_output", "call_id": call.id, "output": message.text}]
    items: list[Body] = [{"role": message.role, "content": message.text}]
    if message.reasoning:
        content = [{"type": "reasoning_text", "text": message.reasoning}]
        items.insert(0, {"type": "reasoning", "id": "r", "summary": [], "content": content})
    if call:
        items.append({"type": "function_call", "call_id": call.id, **call.function})
    return items


_WRITERS = {Api.CHAT: _chat, Api.MESSAGES: _messages, Api.RESPONSES: _responses}
