"""How a model's clients behave, as running averages."""

from collections import deque
from dataclasses import dataclass, field

_RATE = 0.02
_LONG_QUANTILE = 0.95
# The shares of continuing requests between which traffic goes from single requests to agents.
_SINGLE, _AGENTS = 0.4, 0.7


@dataclass(slots=True)
class Habits:
    # The share of turns that another follows. It starts high, since we expect agents.
    returning: float = 1.0
    # The share of requests that continue a conversation. It starts low, since it takes evidence.
    continuing: float = 0.0
    mean_rest: float = 30.0
    mean_turn: float = 1.0
    # Few conversations come back after resting this long.
    long_rest: float = 100.0
    _returns: int = 0
    _rests: deque[float] = field(default_factory=lambda: deque(maxlen=256))

    @property
    def agentic(self) -> float:
        """From 0 for single requests to 1 for conversations that go on turn after turn."""
        return min(max((self.continuing - _SINGLE) / (_AGENTS - _SINGLE), 0.0), 1.0)

    @property
    def back_soon(self) -> float:
        """The chance that a resting conversation returns while a request runs."""
        return self.continuing * self.mean_turn / max(self.mean_rest, self.mean_turn, 1e-6)

    def observe_new(self) -> None:
        self.continuing *= 1 - _RATE

    def observe_return(self, rest: float, turn: float) -> None:
        self.continuing += (1 - self.continuing) * _RATE
        self.returning += (1 - self.returning) * _RATE
        self._returns += 1
        self._rests.append(rest)
        if self._returns % 32 == 0:
            self.long_rest = sorted(self._rests)[int(_LONG_QUANTILE * len(self._rests))]
        rate = max(_RATE, 1 / self._returns)
        self.mean_rest += (rest - self.mean_rest) * rate
        self.mean_turn += (turn - self.mean_turn) * rate

    def observe_end(self) -> None:
        self.returning *= 1 - _RATE
