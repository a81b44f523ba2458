"""What is kept of a turn and a conversation. None of it is prompt text, apart from tool names."""

from collections.abc import Sequence
from itertools import zip_longest
from operator import attrgetter

import msgspec

from warmroute.insights.accounting import Tokens
from warmroute.insights.causes import NO_BREAK, Cause

# Sums by name. A name that is missing counts as 0.
Totals = dict[str, float]
# The same in the order of `COLUMNS`, as they are added up and stored. It may end early.
Row = Sequence[float]


class Candidate(msgspec.Struct, array_like=True, gc=False):
    worker: str
    # In seconds under the default policy. None if the worker was not open to the request.
    score: float | None
    cached_tokens: int


class Turn(msgspec.Struct, array_like=True, gc=False):
    time: float
    kind: str
    tokens: Tokens
    output_tokens: int
    # False if the worker reported no cached tokens, so that the prediction stands in.
    measured: bool
    ttft: float | None
    cause: Cause
    where: str
    detail: str
    first_changed_token: int | None
    tokens_lost: int
    sharing_lost: int
    stabiliser_saved: int
    energy_wh: float
    break_energy_wh: float
    cost: float
    cost_without_cache: float
    break_cost: float
    # A key of `placement.REASONS`.
    reason: str
    # The chosen worker first, then its closest rivals.
    candidates: list[Candidate]

    @property
    def broke(self) -> bool:
        return self.cause is not NO_BREAK.cause


class About(msgspec.Struct, array_like=True, gc=False):
    """A conversation as of its last turn."""

    id: str
    name: str
    client: str
    model: str
    parent: str | None
    worker: str
    prompt_tokens: int
    last_seen: float


class Break(msgspec.Struct, array_like=True):
    conversation: About
    turn: Turn


SUMMED = (
    "output_tokens",
    "tokens_lost",
    "sharing_lost",
    "stabiliser_saved",
    "energy_wh",
    "break_energy_wh",
    "cost",
    "cost_without_cache",
    "break_cost",
)
_summed = attrgetter(*SUMMED)
_CAUSES = list(Cause)
COLUMNS = (
    *("turns", "timed", "ttft", *Tokens._fields, *SUMMED, "breaks"),
    *(f"{kind}:{cause}" for cause in _CAUSES for kind in ("n", "lost")),
)


def rounded(seconds: float, parts: int = 1000) -> float:
    """Short in JSON, and several times faster than `round` with digits."""
    return round(seconds * parts) / parts


def row_of(turn: Turn) -> Row:
    row = (1, 0, 0) if turn.ttft is None else (1, 1, turn.ttft)
    sums = (*row, *turn.tokens, *_summed(turn))
    if not turn.broke:
        return sums
    return (*sums, 1, *(0, 0) * _CAUSES.index(turn.cause), 1, turn.tokens_lost)


def summed(rows: Sequence[Row]) -> Row:
    return rows[0] if len(rows) == 1 else [*map(sum, zip_longest(*rows, fillvalue=0))]


def totals_of(row: Row) -> Totals:
    return {name: value for name, value in zip(COLUMNS, row, strict=False) if value}
