"""The rules that choose a worker, behind one interface."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Protocol

from warmroute.index.view import Match
from warmroute.scheduling.conversations import Conversation
from warmroute.scheduling.habits import Habits
from warmroute.scheduling.target import Target
from warmroute.scheduling.transfer import Plan


@dataclass(slots=True)
class Choice:
    """All that a policy may know about a request. Its three lists run in parallel."""

    tokens: int
    conversation: Conversation
    # Where the last job with the same placement hint went.
    hinted: Target | None
    habits: Habits
    targets: Sequence[Target]
    matches: Sequence[Match]
    plans: Sequence[Plan]
    # How many requests for the model are held for each worker, and whether this one may be.
    held: float
    may_hold: bool
    now: float


class Policy(Protocol):
    # Whether a shortlist of a large fleet is enough for it.
    shortlists: bool

    def scores(self, choice: Choice) -> Sequence[float] | None:
        """One for each target: the lowest wins, ties at random. None holds the request."""


class RoundRobin:
    """Takes the worker that has waited longest for a turn, which survives workers dropping out."""

    shortlists = False

    def __init__(self) -> None:
        self._turn = 0
        self._last_turn: dict[str, int] = {}

    def scores(self, choice: Choice) -> Sequence[float]:
        chosen = min(choice.targets, key=lambda target: self._last_turn.get(target.name, 0))
        self._turn += 1
        self._last_turn[chosen.name] = self._turn
        return [target is not chosen for target in choice.targets]


class LeastRequests:
    shortlists = False

    def scores(self, choice: Choice) -> Sequence[float]:
        return [target.load.requests for target in choice.targets]


def lowest(scores: Sequence[float], rng: Random) -> int:
    best = min(scores)
    return rng.choice([at for at, score in enumerate(scores) if score == best])
