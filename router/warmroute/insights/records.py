"""What is kept of a turn and a conversation. None of it is prompt text, apart from tool names."""

from operator import attrgetter
from typing import NamedTuple

import msgspec

from warmroute.insights.accounting import Tokens
from warmroute.insights.causes import Cause

# Sums by name. A name that is missing counts as 0.
Totals = dict[str, float]


class Candidate(NamedTuple):
    worker: str
    # In seconds under the default policy. None if the worker was not open to the request.
    score: float | None
    cached_tokens: int


class Turn(msgspec.Struct, array_like=True):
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


class About(msgspec.Struct, array_like=True):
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
_NAMES = ("turns", *Tokens._fields, *SUMMED)


def totals_of(turns: list[Turn]) -> Totals:
    columns = zip(*[(1, *turn.tokens, *_summed(turn)) for turn in turns], strict=True)
    totals: Totals = {
        name: value for name, value in zip(_NAMES, map(sum, columns), strict=True) if value
    }
    if timed := [turn.ttft for turn in turns if turn.ttft is not None]:
        totals |= {"timed": len(timed), "ttft": sum(timed)}
    for turn in turns:
        if turn.cause is not Cause.NONE:
            add(totals, {"breaks": 1, f"n:{turn.cause}": 1, f"lost:{turn.cause}": turn.tokens_lost})
    return totals


def add(totals: Totals, more: Totals) -> None:
    for name, value in more.items():
        totals[name] = totals.get(name, 0) + value
