"""Built-in workloads. The fields of each are its options."""

import math
from functools import cache
from random import Random
from typing import Annotated, ClassVar

import msgspec
import numpy as np

from warmroute_bench.workloads.model import (
    BLOCK_TOKENS,
    Blocks,
    Conversation,
    Half,
    Turn,
    first_id,
)

_Tokens = Annotated[int, msgspec.Meta(ge=1, le=10_000_000)]
_Count = Annotated[int, msgspec.Meta(ge=1, le=100_000)]
_Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
# Conversations take the scopes from 0 up, and what they share takes those from here.
_SHARED_SCOPE = 1 << 30


def _run(start: int, tokens: int) -> Blocks:
    return np.arange(start, start + tokens // BLOCK_TOKENS, dtype=np.int64)


def _shared(number: int, tokens: int) -> Blocks:
    return _run(first_id(_SHARED_SCOPE + number), tokens)


def _extend(head: Blocks, start: int, tokens: int) -> Blocks:
    """`head`, then ids from `start` up to a prompt of `tokens`."""
    return np.concatenate([head, _run(start, tokens - len(head) * BLOCK_TOKENS)])


@cache
def _shuffled(count: int) -> list[int]:
    return Random(count).sample(range(count), count)


class Generator(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    arrivals: ClassVar[None] = None
    half: Half = "all"

    def draw(self, number: int, seed: int) -> Conversation:
        return self._generate(number, Random(f"{self.half} {seed} {number}"))

    def _generate(self, number: int, rng: Random) -> Conversation:
        raise NotImplementedError


class NoSharing(Generator, frozen=True):
    """Single requests, from half to one and a half times these lengths."""

    prompt_tokens: _Tokens = 8000
    output_tokens: _Tokens = 500

    def _generate(self, number: int, rng: Random) -> Conversation:
        prompt = math.ceil(self.prompt_tokens * rng.uniform(0.5, 1.5))
        output = math.ceil(self.output_tokens * rng.uniform(0.5, 1.5))
        turn = Turn(_run(first_id(number), prompt), prompt, output)
        return Conversation(str(number), (turn,))


class SharedPrefix(Generator, frozen=True):
    """Single requests: one of several prefixes, then a question."""

    prefixes: _Count = 150
    prefix_tokens: _Tokens = 6000
    question_tokens: _Tokens = 1200
    output_tokens: _Tokens = 1000
    # With a number of questions for each prefix, the prompts repeat in a fixed order.
    questions: Annotated[int, msgspec.Meta(ge=1, le=100)] | None = None

    def _generate(self, number: int, rng: Random) -> Conversation:
        prefix, scope = rng.randrange(self.prefixes), number
        if self.questions:
            prompts = self.prefixes * self.questions
            scope = _shuffled(prompts)[number % prompts]
            prefix = scope % self.prefixes
        tokens = self.prefix_tokens + self.question_tokens
        blocks = _extend(_shared(prefix, self.prefix_tokens), first_id(scope), tokens)
        turn = Turn(blocks, tokens, self.output_tokens)
        return Conversation(str(number), (turn,), system_tokens=self.prefix_tokens)


class Agents(Generator, frozen=True):
    """Coding agents. Counts, lengths and pauses are the medians of log-normal draws."""

    harnesses: _Count = 4  # Each has one system prompt for agents and one for sub-agents.
    system_tokens: _Tokens = 14_000
    opening_tokens: _Tokens = 8000
    turns: _Count = 40
    turn_tokens: _Tokens = 700
    output_tokens: _Tokens = 216
    think_seconds: Annotated[float, msgspec.Meta(ge=0, le=86_400)] = 10.0
    compact_tokens: _Tokens = 160_000  # A longer history is replaced by a summary.
    # The share of turns that...
    delegate: _Share = 0.03  # ...start from one to four sub-agents;
    rewrite: _Share = 0.05  # ...change the latest history, as dropping old reasoning does;
    clear: _Share = 0.01  # ...change early history, as clearing old tool results does;
    retool: _Share = 0.005  # ...change the tool list, inside the system prompt.

    def _generate(self, number: int, rng: Random) -> Conversation:
        return _Author(self, rng, number).conversation(str(number), main=True)


class _Author:
    """Writes one conversation and its sub-agents."""

    def __init__(self, shape: Agents, rng: Random, number: int) -> None:
        self._shape = shape
        self._rng = rng
        self._next_id = first_id(number)
        self._harness = rng.randrange(shape.harnesses)

    def conversation(self, name: str, main: bool) -> Conversation:
        shape, rng = self._shape, self._rng
        system_tokens = shape.system_tokens if main else shape.system_tokens * 2 // 3
        blocks = _shared(2 * self._harness + main, system_tokens)
        system = len(blocks)
        tokens = system_tokens + self._draw(shape.opening_tokens / (1 if main else 8), 0.8)
        turns: list[Turn] = []
        for at in range(self._draw(shape.turns / (1 if main else 4), 0.7)):
            blocks = _extend(blocks, self._next_id, tokens)
            self._next_id += len(blocks)
            output = self._draw(shape.output_tokens, 1.0)
            think = shape.think_seconds * rng.lognormvariate(0, 1.1) / (1 if main else 3)
            count = rng.randint(1, 4) if main and rng.random() < shape.delegate else 0
            agents = tuple(self.conversation(f"{name}/{at}.{n}", main=False) for n in range(count))
            turns.append(Turn(blocks, tokens, output, think if turns else 0.0, agents))
            tokens += output + self._draw(shape.turn_tokens, 1.2)
            if tokens > shape.compact_tokens:
                blocks = blocks[:system]
                tokens = system_tokens + self._draw(shape.opening_tokens, 0.3)
            else:
                blocks = blocks[: self._unbroken(len(blocks), system)]
        return Conversation(name, tuple(turns), system_tokens=system_tokens)

    def _unbroken(self, blocks: int, system: int) -> int:
        """How many of this prompt's blocks the next one keeps."""
        shape, rng = self._shape, self._rng
        if rng.random() < shape.retool:
            return rng.randint(0, system)
        if rng.random() < shape.clear:
            return rng.randint(system, (system + blocks) // 2)
        if rng.random() < shape.rewrite:
            return max(system, blocks - self._draw(4 * shape.turn_tokens / BLOCK_TOKENS, 0.8))
        return blocks

    def _draw(self, median: float, spread: float) -> int:
        return math.ceil(median * min(self._rng.lognormvariate(0, spread), 40))


GENERATORS: dict[str, type[Generator]] = {
    "agents": Agents,
    "shared-prefix": SharedPrefix,
    "no-sharing": NoSharing,
}
