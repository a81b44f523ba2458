"""The rules that choose a worker, behind one interface."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Protocol

from warmroute.index.cache import WorkerCache
from warmroute.index.view import Match
from warmroute.scheduling.conversations import Conversation
from warmroute.scheduling.load import Load
from warmroute.scheduling.rates import Rates


@dataclass(slots=True, eq=False)
class Target:
    """A worker as the scheduler sees it."""

    name: str
    cache: WorkerCache
    rates: Rates
    load: Load


@dataclass(slots=True)
class Choice:
    """All that a policy may know about a request. `matches` runs parallel to `targets`."""

    tokens: int
    conversation: Conversation
    return_rate: float
    targets: Sequence[Target]
    matches: Sequence[Match]
    now: float


class Policy(Protocol):
    def scores(self, choice: Choice) -> Sequence[float]:
        """One for each target. The lowest wins, and ties are broken at random."""


class RoundRobin:
    """Takes the worker that has waited longest for a turn, which survives workers dropping out."""

    def __init__(self) -> None:
        self._turn = 0
        self._last_turn: dict[str, int] = {}

    def scores(self, choice: Choice) -> Sequence[float]:
        chosen = min(choice.targets, key=lambda target: self._last_turn.get(target.name, 0))
        self._turn += 1
        self._last_turn[chosen.name] = self._turn
        return [target is not chosen for target in choice.targets]


class LeastRequests:
    def scores(self, choice: Choice) -> Sequence[float]:
        return [target.load.requests for target in choice.targets]


def lowest(scores: Sequence[float], rng: Random) -> int:
    best = min(scores)
    return rng.choice([at for at, score in enumerate(scores) if score == best])
