"""A source of conversations, with the limits and the seed under which it is played."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from random import Random

import msgspec
import numpy as np

from warmroute_bench.workloads.claude_code import ClaudeCode
from warmroute_bench.workloads.files import trace_files
from warmroute_bench.workloads.generators import GENERATORS
from warmroute_bench.workloads.model import (
    BLOCK_TOKENS,
    Conversation,
    Half,
    Source,
    TraceError,
    Turn,
)
from warmroute_bench.workloads.mooncake import Mooncake

_MOST_SKIPPED = 1000


def open_source(trace: str, half: Half = "all") -> Source:
    """`trace` is a path, or a generator with its options, as in `agents:turns=20,delegate=0`."""
    name, _, options = trace.partition(":")
    if name in GENERATORS:
        fields = dict(option.partition("=")[::2] for option in options.split(",") if option)
        try:
            return msgspec.convert(fields | {"half": half}, GENERATORS[name], strict=False)
        except msgspec.ValidationError as error:
            raise TraceError(f"{trace}: {error}") from error
    if not Path(trace).exists():
        raise TraceError(f"{trace} is neither a path nor one of {', '.join(GENERATORS)}")
    files = trace_files(Path(trace))
    lines = [file for file in files if file.name.endswith(".jsonl")]
    if lines and len(lines) < len(files):
        raise TraceError(f"{trace} has both Mooncake (.jsonl) and Claude Code (.json) files")
    return Mooncake(files, half) if lines else ClaudeCode(files, half)


@dataclass(frozen=True, slots=True)
class Workload:
    source: Source
    seed: int = 0
    max_think: float = 60.0
    max_context: int = 200_000  # A conversation ends before its first longer turn.
    scale: float = 1.0  # Shrinks prompts and replies, before `max_context` applies.

    def conversations(self) -> Iterator[Conversation]:
        """Without end: a closed loop takes the next whenever one finishes."""
        skipped = 0
        for number in count():
            conversation = self._limit(self.source.draw(number, self.seed))
            skipped = 0 if conversation.turns else skipped + 1
            if conversation.turns:
                yield conversation
            elif skipped == _MOST_SKIPPED:
                raise TraceError(f"no conversation begins within {self.max_context:,} tokens")

    def arrivals(self, rate: float | None = None) -> Iterator[tuple[float, Conversation]]:
        """An open loop: start times, with `rate` conversations a second.

        Recorded times are played once, and scaled if there is a rate. Others are Poisson.
        """
        times = self.source.arrivals
        if times is None:
            if rate is None:
                raise TraceError("this workload has no times of its own, so it needs a rate")
            rng, now = Random(self.seed), 0.0
            for conversation in self.conversations():
                yield (now := now + rng.expovariate(rate)), conversation
        else:
            scale = len(times) / rate / times[-1] if rate and times[-1] else 1.0
            for number, time in enumerate(times):
                conversation = self._limit(self.source.draw(number, self.seed))
                if conversation.turns:
                    yield time * scale, conversation

    def _limit(self, conversation: Conversation) -> Conversation:
        turns: list[Turn] = []
        for turn in map(self._shrink, conversation.turns):
            if turn.prompt_tokens + turn.output_tokens > self.max_context:
                break
            agents = tuple(agent for agent in map(self._limit, turn.agents) if agent.turns)
            turns.append(replace(turn, think=min(turn.think, self.max_think), agents=agents))
        system_tokens = int(conversation.system_tokens * self.scale)
        return replace(conversation, turns=tuple(turns), system_tokens=system_tokens)

    def _shrink(self, turn: Turn) -> Turn:
        """Every prompt keeps the blocks at the same positions, so what was shared still is."""
        if self.scale == 1:
            return turn
        tokens = max(int(turn.prompt_tokens * self.scale), 1)
        kept = (np.arange(1, tokens // BLOCK_TOKENS + 1) / self.scale).astype(int) - 1
        return replace(
            turn,
            blocks=turn.blocks[kept[kept < len(turn.blocks)]],
            prompt_tokens=tokens,
            output_tokens=max(round(turn.output_tokens * self.scale), 1),
        )
