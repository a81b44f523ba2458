"""Coding agents' requests, with the standard library's source as their text."""

import sysconfig
from functools import cache
from pathlib import Path
from random import Random

import msgspec

from warmroute.api import Api, Body
from warmroute_bench.overhead.cases import KB, Case, Kind
from warmroute_bench.traffic.dialects import DIALECTS, Tool, ToolCall

MODEL = "instant"
MAX_TOKENS = 4096
MAX_HEAD_BYTES = 24 * KB
_TOOL_NAMES = ("read", "search", "edit", "run", "write", "list", "fetch", "plan")
_TOOL_BYTES, _SCHEMA_BYTES = 1024, 200
_SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "line": {"type": "integer"}},
    "required": ["path"],
}
# Accents, other scripts and emoji each give a Python string a wider form, which costs more.
_FOREIGN = ("Größe geprüft", "テストは成功しました", "проверка → готово", "all passed ✅ 🎉")
_FOREIGN_CHANCE = 0.2
# What a tool round takes besides its result, as JSON and as plain text.
_CALL_BYTES, _PLAIN_CALL_BYTES = 280, 60


@cache
def _source() -> str:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(file.read_text(encoding="utf-8", errors="replace") for file in files)


def _excerpt(rng: Random, length: int) -> str:
    start = _source().find("\n", rng.randrange(len(_source()) - 2 * length - 1000)) + 1
    return _source()[start : start + length]


def _transcript(messages: list[Body]) -> str:
    return "".join(f"{message['role']}: {message['content']}\n" for message in messages)


class Agent:
    """One conversation. Its next turn will have about `size` bytes."""

    def __init__(self, case: Case, size: int, seed: str) -> None:
        self._api = case.api
        self._dialect = DIALECTS.get(case.api, DIALECTS[Api.CHAT])
        self._turn_bytes = turn_bytes = case.turn_bytes
        self._rng = Random(seed)
        # The system prompt and tools, which conversations share unless nothing may be cached.
        rng = self._rng if case.kind is Kind.COLD else Random(case.size_kb)
        half = min(case.size_kb * KB // 4, MAX_HEAD_BYTES) // 2
        names = _TOOL_NAMES[: max(1, half // _TOOL_BYTES)]
        about = max(half // len(names) - _SCHEMA_BYTES, 20)
        self._tools = [Tool(name, _excerpt(rng, about), _SCHEMA) for name in names]
        self._system = _excerpt(rng, half)
        self._status = ""
        task = f"Task {self._rng.getrandbits(48):x}. Explain this:\n"
        self._history: list[Body] = [
            {"role": "user", "content": task + _excerpt(self._rng, turn_bytes // 2)}
        ]
        length = len(msgspec.json.encode(self.body(stream=True)))
        while length + turn_bytes * 1.5 < size:
            added = self.advance("")
            plain = case.api is Api.COMPLETIONS
            length += len(msgspec.json.encode(_transcript(added) if plain else added))

    def advance(self, tag: str) -> list[Body]:
        """Adds a tool call and its result, which ends in `tag`."""
        rng = self._rng
        around = _PLAIN_CALL_BYTES if self._api is Api.COMPLETIONS else _CALL_BYTES
        length = int(max(self._turn_bytes - around, 20) * rng.uniform(0.2, 1.7))
        note = rng.choice(_FOREIGN) if rng.random() < _FOREIGN_CHANCE else "done"
        call = ToolCall(
            f"call_{rng.getrandbits(64):016x}",
            rng.choice(self._tools).name,
            {"path": f"src/module_{rng.randrange(100)}.py", "line": rng.randrange(2000)},
            f"{_excerpt(rng, length)}\n{note} {tag}",
        )
        added = self._dialect.tool_round("I will look at the next part.", call)
        self._history += added
        return added

    def break_cache(self) -> None:
        """As a harness does that puts the time in its system prompt."""
        self._status = f"\nThe time is {self._rng.getrandbits(40)}."

    def body(self, stream: bool) -> Body:
        system = self._system + self._status
        if self._api is Api.COMPLETIONS:
            prompt = f"{system}\n{_transcript(self._history)}"
            return {"model": MODEL, "prompt": prompt, "max_tokens": MAX_TOKENS, "stream": stream}
        fields = self._dialect.body(system, self._history.copy(), MAX_TOKENS, stream=False)
        tools = [self._dialect.tool(tool) for tool in self._tools]
        # The official clients write the history before the model, and the tools last.
        history = "input" if self._api is Api.RESPONSES else "messages"
        return {
            history: fields[history],
            "model": MODEL,
            **fields,
            "stream": stream,
            "tools": tools,
        }
