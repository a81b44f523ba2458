"""What goes into the engine and what comes out of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from warmroute_bench.engine.cache import Lease


@dataclass(slots=True, eq=False)
class Request:
    # Chained keys of the full blocks of prompt and output. Blocks past its end are not cached.
    keys: Sequence[int]
    prompt_tokens: int
    output_tokens: int
    max_load_tokens: int | None = None  # From the host tier and the pool together.

    # The engine fills in the rest.
    cached_tokens: int | None = None  # At first admission; a preemption does not change it.
    loaded_tokens: int = 0  # The part of `cached_tokens` that came from a tier.
    generated: int = 0
    computed: int = 0  # Tokens whose KV is held. The newest generated token's is not.
    first_token_at: float | None = None
    lease: Lease = field(default_factory=Lease)

    @property
    def finished(self) -> bool:
        return self.generated == self.output_tokens


class Medium(StrEnum):
    GPU = "GPU"
    HOST = "CPU"
    POOL = "STORAGE"


class Stored(NamedTuple):
    request: Request
    start: int  # Position of the first of these blocks in `request.keys`.
    keys: Sequence[int]
    medium: Medium = Medium.GPU


class Removed(NamedTuple):
    keys: Sequence[int]  # One copy of each, in order of eviction.
    medium: Medium = Medium.GPU


class Cleared(NamedTuple):
    pass


Event = Stored | Removed | Cleared


@dataclass(slots=True)
class Step:
    """One scheduler step, or `repeats` of them in which the same batch only decodes."""

    start: float
    end: float
    repeats: int
    prefill_tokens: int
    sampled: list[Request]  # Each gains `repeats` tokens when the step ends.
    events: list[Event]


@dataclass(slots=True)
class Totals:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    loaded_tokens: int = 0  # Part of `cached_tokens`.
    prefill_tokens: int = 0  # Includes what preempted requests computed again.
    generated_tokens: int = 0
    finished: int = 0
    aborted: int = 0
    preemptions: int = 0
    prefill_seconds: float = 0.0  # Steps with any prefill in them.
    decode_seconds: float = 0.0
