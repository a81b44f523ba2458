"""What goes into the engine and what comes out of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from warmroute_bench.engine.cache import Lease


@dataclass(slots=True, eq=False)
class Request:
    # Chained keys of the full blocks of prompt and output. Blocks past its end are not cached.
    keys: Sequence[int]
    prompt_tokens: int
    output_tokens: int

    # The engine fills in the rest.
    cached_tokens: int | None = None  # At first admission; a preemption does not change it.
    generated: int = 0
    computed: int = 0  # Tokens whose KV is held. The newest generated token's is not.
    first_token_at: float | None = None
    lease: Lease = field(default_factory=Lease)

    @property
    def finished(self) -> bool:
        return self.generated == self.output_tokens


class Stored(NamedTuple):
    request: Request
    start: int  # Position of the first of these blocks in `request.keys`.
    keys: Sequence[int]


class Removed(NamedTuple):
    keys: Sequence[int]  # One copy of each, in order of eviction.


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
    prefill_tokens: int = 0  # Includes what preempted requests computed again.
    generated_tokens: int = 0
    finished: int = 0
    aborted: int = 0
    preemptions: int = 0
    prefill_seconds: float = 0.0  # Steps with any prefill in them.
    decode_seconds: float = 0.0
