"""What a turn's prompt tokens were, and their price and modelled energy."""

from dataclasses import dataclass
from typing import NamedTuple

from warmroute.scheduling.rates import decode_work, prefill_work


class Tokens(NamedTuple):
    """The parts of a prompt, in the order in which they lie."""

    read: int = 0
    # From host memory or the pool.
    loaded: int = 0
    # Computed for the previous turn, and now again.
    recomputed: int = 0
    written: int = 0
    # Computed and not kept: a last partial block, or all without prefix caching.
    uncached: int = 0

    @property
    def cached(self) -> int:
        return self.read + self.loaded


def split(prompt: int, cached: int, loaded: int, seen_before: int, cacheable: int) -> Tokens:
    """`seen_before` is how far a break reached, and `cacheable` how far the worker stores."""
    stored = cacheable if cacheable > cached else cached
    recomputed = min(seen_before, stored) - cached if seen_before > cached else 0
    return Tokens(
        cached - loaded, loaded, recomputed, stored - cached - recomputed, prompt - stored
    )


@dataclass(frozen=True, slots=True)
class Tariff:
    # Of a million input tokens.
    price: float
    write_factor: float
    read_factor: float
    # Of a whole worker.
    prefill_watts: float
    decode_watts: float

    def costs(self, tokens: Tokens) -> tuple[float, float, float]:
        """What they cost, what they would with no cache, and how much of it is owed to a break."""
        read, loaded, recomputed, written, uncached = tokens
        each, reading, writing = self.price / 1e6, self.read_factor, self.write_factor
        return (
            ((read + loaded) * reading + (recomputed + written) * writing + uncached) * each,
            sum(tokens) * each,
            recomputed * (writing - reading) * each,
        )

    def prefill_wh(self, start: int, end: int, scale: float) -> float:
        """`scale` is the worker's learned seconds for each reference second."""
        return prefill_work(end, start) * scale * self.prefill_watts / 3600

    def decode_wh(self, output: int, prompt: int, batch: int, scale: float) -> float:
        """A step serves the whole batch, so each request bears its share."""
        return decode_work(output, prompt * batch) / batch * scale * self.decode_watts / 3600
