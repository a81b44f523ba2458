"""Claude Code traces in kv-cache-tester's format: one JSON file for each conversation."""

from dataclasses import replace
from functools import lru_cache
from pathlib import PurePath
from random import Random
from typing import Annotated

import msgspec
from xxhash import xxh3_64_intdigest

from warmroute_bench.workloads.files import File, decode
from warmroute_bench.workloads.model import (
    BLOCK_TOKENS,
    Conversation,
    Half,
    TraceError,
    Turn,
    first_id,
    in_half,
    split_blocks,
)

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    """A request, or a sub-agent with requests of its own."""

    type: str = ""
    prompt_tokens: _Count | None = msgspec.field(name="in", default=None)
    out: _Count | None = None
    hash_ids: list[Annotated[int, msgspec.Meta(ge=0, lt=1 << 26)]] | None = None
    think_time: float | None = None
    duration_ms: float | None = None
    requests: list[msgspec.Raw] = []


class _Trace(msgspec.Struct):
    requests: list[msgspec.Raw]
    block_size: Annotated[int, msgspec.Meta(gt=0, le=4096, multiple_of=BLOCK_TOKENS)] = 64


class ClaudeCode:
    """Plays the files in a seeded order, and reads each when it is first drawn."""

    arrivals = None

    def __init__(self, files: list[File], half: Half) -> None:
        self._files = [file for file in files if in_half(half, _checksum(file))]
        if not self._files:
            raise TraceError(f"no conversation falls in the {half} half")
        self._read = lru_cache(maxsize=1024)(_read)

    def draw(self, number: int, seed: int) -> Conversation:
        lap, position = divmod(number, len(self._files))
        order = Random(f"{seed} {lap}").sample(self._files, len(self._files))
        # Block ids restart in every file.
        return _copy(self._read(order[position]), str(number), first_id(number))


def _checksum(file: File) -> int:
    return xxh3_64_intdigest(PurePath(file.name).name.encode(errors="replace"))


def _copy(conversation: Conversation, name: str, offset: int) -> Conversation:
    turns = [
        Turn(
            turn.blocks + offset,
            turn.prompt_tokens,
            turn.output_tokens,
            turn.think,
            tuple(_copy(agent, f"{name}/{at}.{n}", offset) for n, agent in enumerate(turn.agents)),
        )
        for at, turn in enumerate(conversation.turns)
    ]
    return Conversation(name, tuple(turns))


def _read(file: File) -> Conversation:
    content = file.content()
    trace = decode(content, _Trace, file.name, lambda: 1)

    def conversation(requests: list[msgspec.Raw]) -> Conversation:
        turns: list[Turn] = []
        agents: list[Conversation] = []
        delegated = 0.0
        for text in map(bytes, requests):

            def line(text: bytes = text) -> int:
                return content.count(b"\n", 0, content.find(text)) + 1

            entry = decode(text, _Entry, file.name, line)
            if entry.type == "subagent":
                agents.append(conversation(entry.requests))
                delegated = max(delegated, (entry.duration_ms or 0) / 1000)
            elif entry.prompt_tokens is None or entry.out is None or entry.hash_ids is None:
                raise TraceError(
                    f"{file.name}, line {line()}: a request needs in, out and hash_ids"
                )
            else:
                blocks = split_blocks(entry.hash_ids, trace.block_size, entry.prompt_tokens)
                if len(blocks) < entry.prompt_tokens // trace.block_size * (
                    trace.block_size // BLOCK_TOKENS
                ):
                    raise TraceError(f"{file.name}, line {line()}: hash_ids is too short for `in`")
                # The recorded pause includes the sub-agents' time, and they are played anew.
                think = max((entry.think_time or 0.0) - delegated, 0.0) if turns else 0.0
                turns.append(Turn(blocks, max(entry.prompt_tokens, 1), max(entry.out, 1), think))
                delegated = 0.0
            if agents and turns:
                turns[-1] = replace(turns[-1], agents=(*turns[-1].agents, *agents))
                agents = []
        return Conversation("", tuple(turns))

    return conversation(trace.requests)
