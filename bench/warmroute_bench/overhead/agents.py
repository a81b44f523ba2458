"""Coding agents' requests, with the standard library's source as their text."""

import sysconfig
from functools import cache
from pathlib import Path
from random import Random

import msgspec

from warmroute.api import Api, Body
from warmroute_bench.traffic.dialects import DIALECTS, Tool, ToolCall

MODEL = "instant"
MAX_TOKENS = 4096
MAX_HEAD_BYTES = 24 << 10
_TOOL_NAMES = ("read", "search", "edit", "run", "write", "list", "fetch", "plan")
_TOOL_BYTES = 1024
_SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "line": {"type": "integer"}},
    "required": ["path"],
}
# Accents, other scripts and emoji each give a Python string a wider form, which costs more.
_FOREIGN = ("Größe geprüft", "テストは成功しました", "проверка → готово", "all passed ✅ 🎉")
_FOREIGN_CHANCE = 0.2
_CALL_BYTES = 280  # What a tool round takes besides its result, roughly.


@cache
def _source() -> str:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(file.read_text(encoding="utf-8", errors="replace") for file in files)


def _excerpt(rng: Random, length: int) -> str:
    start = _source().find("\n", rng.randrange(len(_source()) - 2 * length - 1000)) + 1
    return _source()[start : start + length]


class Agent:
    """One conversation. All those of a size share their system prompt and tools."""

    def __init__(self, api: Api, size: int, turn_bytes: int, seed: str) -> None:
        self._api = api
        self._dialect = DIALECTS.get(api, DIALECTS[Api.CHAT])
        self._turn_bytes = turn_bytes
        shared, head = Random(turn_bytes), min(turn_bytes * 8, size // 4, MAX_HEAD_BYTES)
        names = _TOOL_NAMES[: max(1, head // 2 // _TOOL_BYTES)]
        about = min(_TOOL_BYTES, turn_bytes // 2)
        self._tools = [Tool(name, _excerpt(shared, about), _SCHEMA) for name in names]
        self._system = _excerpt(shared, min(turn_bytes * 4, head // 2))
        self._rng = Random(seed)
        self._status = ""
        task = f"Task {self._rng.getrandbits(48):x}. Explain this:\n"
        self._history: list[Body] = [
            {"role": "user", "content": task + _excerpt(self._rng, turn_bytes // 2)}
        ]
        length = len(msgspec.json.encode(self.body(stream=True)))
        # The first turn adds a round of its own.
        while length + turn_bytes < size:
            length += len(msgspec.json.encode(self.advance("")))

    def advance(self, tag: str) -> list[Body]:
        """Adds a tool call and its result, which ends in `tag`."""
        rng = self._rng
        length = int(max(self._turn_bytes - _CALL_BYTES, 20) * rng.uniform(0.2, 1.7))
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
            lines = [f"{message['role']}: {message['content']}" for message in self._history]
            prompt = "\n".join([system, *lines, ""])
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
