"""The one form of every workload: conversations whose prompts are numbered blocks."""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from warmroute.settings import SettingsError

BLOCK_TOKENS = 64

Blocks = NDArray[np.int64]
Half = Literal["all", "tuning", "held-out"]


class TraceError(SettingsError):
    """The workload cannot be read; the message says where and why."""


@dataclass(frozen=True, slots=True, eq=False)
class Turn:
    # One id for each full block. Equal ids mean equal prompts up to there, in any conversation.
    blocks: Blocks
    prompt_tokens: int
    output_tokens: int
    think: float = 0.0  # Seconds between the end of what came before and this request.
    agents: tuple["Conversation", ...] = ()  # They run side by side before the next turn.


@dataclass(frozen=True, slots=True, eq=False)
class Conversation:
    id: str
    turns: tuple[Turn, ...]
    final: bool = True  # False if a later arrival has the same id.
    system_tokens: int = 0  # So much of each prompt is its system message, where that is known.


class Source(Protocol):
    @property
    def arrivals(self) -> list[float] | None:
        """When the first conversations start, in seconds, if that was recorded."""

    def draw(self, number: int, seed: int) -> Conversation:
        """There is one for every number from 0. A trace repeats, under new block ids."""


def first_id(scope: int) -> int:
    """Each scope has 2**32 block ids of its own."""
    return scope << 32


def split_blocks(ids: list[int], block_tokens: int, prompt_tokens: int) -> Blocks:
    """A trace's larger blocks as ours."""
    parts = block_tokens // BLOCK_TOKENS
    blocks = np.array(ids, np.int64)[:, None] * parts + np.arange(parts)
    return blocks.ravel()[: prompt_tokens // BLOCK_TOKENS]


def in_half(half: Half, checksum: int) -> bool:
    return half == "all" or (half == "held-out") == bool(checksum & 1)
