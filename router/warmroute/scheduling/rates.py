"""How long a worker takes for prefill and decode, learned from its traffic.

The shape of the cost is that of a reference machine: round figures for a mid-sized model on a
recent GPU. What is learned is how many times slower or faster a worker is.
"""

import math
from bisect import bisect_left
from collections import deque
from itertools import accumulate

_REQUEST_SECONDS = 0.02
_TOKEN_SECONDS = 2.5e-5
_ATTENTION_SECONDS = 1e-9
_STEP_SECONDS = 0.008
HELD_TOKEN_SECONDS = 4e-8

_WINDOW = 48
_FASTEST = 0.05
_UNSORTED_SHARE = 0.2
# A worker gets figures of its own only on clear evidence, or noise would tilt the balance.
_OWN_SAMPLES = 12
_OWN_RATIO = 1.5
# No more than this share of its samples may say the opposite.
_TAIL = 0.1


def prefill_work(tokens: int, cached: int) -> float:
    """Reference seconds to compute a prompt of which the first `cached` tokens are present."""
    return (tokens - cached) * (_TOKEN_SECONDS + _ATTENTION_SECONDS * (tokens + cached) / 2)


def decode_work(output_tokens: float, held_tokens: float) -> float:
    return output_tokens * (_STEP_SECONDS + HELD_TOKEN_SECONDS * held_tokens)


class Gauge:
    """Real seconds per reference second: a median weighted by work, which outliers cannot move."""

    def __init__(self) -> None:
        self.scale = 1.0
        # Nearly all of the weight lies between these.
        self.low = self.high = 1.0
        self.samples: deque[tuple[float, float]] = deque(maxlen=_WINDOW)
        self._weight = self._unsorted = 0.0

    def observe(self, ratio: float, work: float) -> None:
        self.samples.append((ratio, work))
        self._unsorted += max(work, self._weight / _WINDOW)
        # Sorting for every sample would be the dearest part of a turn.
        if self._unsorted < _UNSORTED_SHARE * self._weight:
            return
        ratios, weights = zip(*sorted(self.samples), strict=True)
        below = list(accumulate(weights))
        self.scale = max(ratios[bisect_left(below, below[-1] / 2)], _FASTEST)
        self.low = ratios[bisect_left(below, below[-1] * _TAIL)]
        self.high = ratios[bisect_left(below, below[-1] * (1 - _TAIL))]
        self._weight, self._unsorted = below[-1], 0.0


class FleetSpeed:
    """What all workers of a model have shown."""

    def __init__(self) -> None:
        self.level = Gauge()
        self.relative = Gauge()
        # By the work's power of two: how many samples, and the mean logarithm of their ratios.
        self._usual: dict[int, tuple[int, float]] = {}

    def observe(self, ratio: float, work: float, size: float) -> float | None:
        """Returns the ratio as a multiple of what is usual for that size, once there is a usual."""
        self.level.observe(ratio, work)
        power, logarithm = math.frexp(size)[1], math.log(max(ratio, _FASTEST))
        seen, usual = self._usual.get(power, (0, 0.0))
        self._usual[power] = min(seen + 1, _WINDOW), usual + (logarithm - usual) / (seen + 1)
        if not seen:
            return None
        self.relative.observe(relative := math.exp(logarithm - usual), work)
        return relative


class Speed:
    """The fleet's, unless the worker clearly differs.

    No machine has the reference's shape: a CPU is far slower for each token than for each request.
    So only requests of like size are compared, or a run of short turns would look like speed.
    """

    def __init__(self, fleet: FleetSpeed) -> None:
        self._level = fleet.level
        self._fleet = fleet
        self._own = Gauge()
        self._known = False

    @property
    def scale(self) -> float:
        own, usual = self._own, self._fleet.relative.scale
        if self._known and not own.low <= usual <= own.high:
            factor = own.scale / usual
            if not 1 / _OWN_RATIO < factor < _OWN_RATIO:
                return self._level.scale * factor
        return self._level.scale

    def observe(self, work: float, seconds: float, fixed: float = 0.0) -> None:
        """Besides `work`, the reference would spend `fixed` on a request of any size."""
        if relative := self._fleet.observe(seconds / (work + fixed), work + fixed, work):
            self._own.observe(relative, work + fixed)
            self._known = len(self._own.samples) >= _OWN_SAMPLES


class Loads:
    """A worker's reads from the pool: their speed, and how much of what we expect they bring."""

    def __init__(self) -> None:
        self.token_seconds: float | None = None
        self.trust = 1.0
        self.tried_at = -math.inf
        self._totals = (0.0, 0.0)
        self._tokens = self._seconds = 0.0

    def observe_totals(self, tokens: float, seconds: float) -> None:
        """The worker's counters, which only grow."""
        read, took = tokens - self._totals[0], seconds - self._totals[1]
        self._totals = tokens, seconds
        if read > 0 and took > 0:
            self._tokens = self._tokens / 2 + read
            self._seconds = self._seconds / 2 + took
            self.token_seconds = self._seconds / self._tokens

    def observe_outcome(self, expected: int, delivered: int) -> None:
        self.trust += (min(max(delivered / expected, 0), 1) - self.trust) * 0.25


class ModelRates:
    def __init__(self) -> None:
        self.prefill = FleetSpeed()
        self.decode = FleetSpeed()
        self.output_tokens = 200.0
        self.replies = 0


class Rates:
    def __init__(self, model: ModelRates) -> None:
        self.model = model
        self.prefill = Speed(model.prefill)
        self.decode = Speed(model.decode)
        self.loads = Loads()

    def first_token_seconds(self, work: float) -> float:
        return (_REQUEST_SECONDS + work) * self.prefill.scale

    def observe_prefill(self, work: float, seconds: float) -> None:
        self.prefill.observe(work, seconds, _REQUEST_SECONDS)

    def observe_whole(self, prefill: float, decode: float, seconds: float) -> None:
        """An unstreamed answer shows only the total, which speaks for its larger part."""
        prefilling = (prefill + _REQUEST_SECONDS) * self.prefill.scale
        larger = self.prefill if prefilling >= decode * self.decode.scale else self.decode
        larger.observe(prefill + decode, seconds, _REQUEST_SECONDS)

    def observe_output(self, tokens: int) -> None:
        model = self.model
        model.replies += 1
        # Replies vary a hundredfold in length, so the mean needs a long memory.
        model.output_tokens += (tokens - model.output_tokens) / min(model.replies + 4, 500)
