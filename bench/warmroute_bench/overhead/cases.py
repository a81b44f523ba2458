"""What is measured, and how much traffic each measurement takes."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from warmroute.api import Api

KB = 1024
SIZES_KB = (4, 128, 512)
# A turn adds about 830 tokens, or a tenth of a small request.
TURN_BYTES = 3 * KB
LOAD_CONCURRENCY = 16
STREAMS, CHUNKS = 32, 400


class Kind(StrEnum):
    LATER = "later"  # A turn that extends the one before.
    WHOLE = "whole"  # The same, not streamed.
    COLD = "cold"  # A first turn.
    BREAK = "break"  # A turn whose system prompt has changed.
    FALLBACK = "fallback"  # A later turn that only a worker can tokenize.
    LOAD = "load"  # Later turns, many at once.
    BURST = "burst"  # Long replies, written as fast as possible.
    PACED = "paced"  # Long replies, each chunk written once the last has arrived.


@dataclass(frozen=True, slots=True)
class Case:
    kind: Kind
    api: Api
    size_kb: int
    template: Path | None = None

    @property
    def template_name(self) -> str:
        return self.template.stem if self.template else "plain"

    @property
    def chunks(self) -> int:
        """In each reply."""
        return CHUNKS if self.kind in (Kind.BURST, Kind.PACED) else 1

    @property
    def concurrency(self) -> int:
        return STREAMS if self.chunks > 1 else LOAD_CONCURRENCY if self.kind is Kind.LOAD else 1

    @property
    def repeats_history(self) -> bool:
        return self.kind not in (Kind.COLD, Kind.BREAK)

    @property
    def turn_bytes(self) -> int:
        return min(self.size_kb * KB // 10, TURN_BYTES)

    def shape(self, scale: float) -> tuple[int, int]:
        """The conversations of one round, and the turns of each that are measured."""
        if self.chunks > 1:
            return max(2, round(STREAMS * scale)), 1
        small = self.turn_bytes < TURN_BYTES
        if self.kind is Kind.COLD:
            conversations, turns = (100 if small else 8), 1
        elif self.kind is Kind.BREAK:
            conversations, turns = (25, 4) if small else (4, 2)
        elif self.kind is Kind.LOAD:
            conversations, turns = (200, 4) if small else (2 * LOAD_CONCURRENCY, 5)
        else:
            # Few enough turns that requests stay within a fifth of their nominal size.
            conversations, turns = (50, 4) if small else (4, 10)
        return max(2, round(conversations * scale)), turns

    def __str__(self) -> str:
        return f"{self.kind}, {self.api}, {self.size_kb} KB, {self.template_name}"


def select(
    kinds: list[Kind], apis: list[Api], sizes: list[int], templates: list[Path | None]
) -> list[Case]:
    """Every combination. Where a list is empty, each kind of case has its own default."""
    return [
        Case(kind, api, size, template)
        for template in templates
        for kind in kinds or (list(Kind) if template is None else [Kind.LATER])
        for api in apis or _usual_apis(kind, template)
        for size in sizes or _usual_sizes(kind)
    ]


def _usual_apis(kind: Kind, template: Path | None) -> list[Api]:
    if kind is not Kind.LATER:
        return [Api.CHAT]
    return [Api.CHAT, Api.MESSAGES, Api.RESPONSES, *([] if template else [Api.COMPLETIONS])]


def _usual_sizes(kind: Kind) -> tuple[int, ...]:
    if kind in (Kind.BURST, Kind.PACED):
        return SIZES_KB[:1]
    return SIZES_KB[:2] if kind is Kind.LOAD else SIZES_KB
