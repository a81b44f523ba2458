"""Plain counters on the request path. The admin port reads them when it is asked."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from warmroute.scheduling.request import Ticket, Usage


@dataclass(slots=True)
class TokenTally:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    predicted_cached_tokens: int = 0
    # Of the cached tokens, those beyond what the GPU was known to hold.
    loaded_tokens: int = 0
    declined_loads: int = 0
    # Requests whose worker reported its cached tokens, and those that we had predicted wrongly.
    predictions: int = 0
    mispredictions: int = 0


class Tally:
    def __init__(self) -> None:
        self.requests: Counter[tuple[str, str, int]] = Counter()
        self.refused: Counter[int] = Counter()
        self.retries = 0
        self.tokens: defaultdict[str, TokenTally] = defaultdict(TokenTally)

    def keep_only(self, workers: set[str]) -> None:
        """Forget those that were removed."""
        for key in [key for key in self.requests if key[0] not in workers]:
            del self.requests[key]
        for name in self.tokens.keys() - workers:
            del self.tokens[name]

    def record(
        self, worker: str, path: str, status: int, ticket: Ticket | None, usage: Usage | None
    ) -> None:
        self.requests[worker, path, status] += 1
        if ticket and usage:
            tokens = self.tokens[worker]
            tokens.prompt_tokens += usage.prompt_tokens
            tokens.predicted_cached_tokens += ticket.cached_tokens
            tokens.declined_loads += ticket.plan.declines_pool
            if usage.cached_tokens is not None:
                tokens.cached_tokens += usage.cached_tokens
                if ticket.target.pool or ticket.target.host.confirmed_blocks:
                    tokens.loaded_tokens += max(usage.cached_tokens - ticket.match.cached_tokens, 0)
                tokens.predictions += 1
                tokens.mispredictions += usage.cached_tokens != ticket.cached_tokens
