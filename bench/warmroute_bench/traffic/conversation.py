"""One agent conversation: a history that grows by the server's reply and some new input."""

from random import Random

from warmroute.api import Api, Body
from warmroute_bench.traffic.dialects import DIALECTS, Tool, ToolCall
from warmroute_bench.traffic.words import filler
from warmroute_bench.traffic.workload import Workload

TOOL_NAMES = ("read", "write", "find", "run")
TOOL_SHARE = 0.25  # Of the shared prompt.
TOOL_SCHEMA_TOKENS = 45  # What a tool costs beyond its description, roughly.
TOOL_CALL_CHANCE = 0.75
_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}


class Conversation:
    def __init__(self, workload: Workload, model: str, number: int) -> None:
        self.number = number
        self.api = Api(workload.api)
        self._dialect = DIALECTS[self.api]
        self._workload = workload
        self._model = model
        self._system, self._tools = _shared_prompt(workload)
        self._rng = Random(f"{workload.seed} conversation {number}")
        self._history: list[Body] = [
            {"role": "user", "content": filler(self._rng, workload.opening_tokens)}
        ]
        self.start_delay = self._rng.uniform(0, workload.start_spread)

    def body(self) -> Body:
        workload = self._workload
        body = {
            "model": self._model,
            **self._dialect.body(
                self._system, self._history.copy(), workload.reply_tokens, workload.stream
            ),
            "stream": workload.stream,
            "temperature": 0,
            "ignore_eos": True,  # A real model's replies then have the asked length too.
        }
        if workload.cache_salt:
            body["cache_salt"] = workload.cache_salt
        if self._tools:
            body["tools"] = [self._dialect.tool(tool) for tool in self._tools]
        return body

    def pause(self) -> float:
        return self._rng.uniform(*self._workload.pause)

    def advance(self, reply: str) -> None:
        rng = self._rng
        text = filler(rng, self._workload.turn_tokens)
        if self._tools and rng.random() < TOOL_CALL_CHANCE:
            call_id = f"call_{self.number}_{len(self._history)}"
            call = ToolCall(call_id, rng.choice(self._tools).name, {"path": filler(rng, 2)}, text)
            self._history += self._dialect.tool_round(reply, call)
        else:
            self._history += [
                {"role": "assistant", "content": reply},
                {"role": "user", "content": text},
            ]


def _shared_prompt(workload: Workload) -> tuple[str, list[Tool]]:
    rng = Random(f"{workload.seed} system")
    if not workload.tools:
        return filler(rng, workload.system_tokens), []
    each = int(workload.system_tokens * TOOL_SHARE / len(TOOL_NAMES))
    words = max(1, each - TOOL_SCHEMA_TOKENS)
    tools = [Tool(name, filler(rng, words), _SCHEMA) for name in TOOL_NAMES]
    left = workload.system_tokens - len(tools) * (words + TOOL_SCHEMA_TOKENS)
    return filler(rng, max(0, left)), tools
