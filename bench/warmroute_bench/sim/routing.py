"""What the simulator asks of a router, and all that it tells one."""

from dataclasses import dataclass

from warmroute.scheduling.request import Usage
from warmroute_bench.engine import Removed, Stored


@dataclass(slots=True, eq=False)
class Call:
    """A request as it reaches a router: nothing here tells of its reply or its next turn."""

    keys: list[int]
    tokens: int
    session: str  # The true conversation, only for rules whose clients must name it.

    # The router fills in the rest.
    worker: int | None = None
    max_load_tokens: int | None = None


class Router:
    tick_seconds = 1.0

    @property
    def held(self) -> int:
        return 0

    def submit(self, call: Call, now: float) -> None:
        """Give the call a worker, or hold it, or raise `QueueFull`."""
        raise NotImplementedError

    def admit(self, now: float) -> list[Call]:
        """Held calls that now have a worker. Follows each first token, release and tick."""
        return []

    def tick(self, now: float) -> list[Call]:
        """As `admit`, for a router that looks at its held calls only on a timer."""
        return self.admit(now)

    def first_token(self, call: Call, now: float) -> None:
        pass

    def release(self, call: Call, usage: Usage, now: float) -> None:
        pass

    def end_session(self, session: str) -> None:
        """Only for rules whose clients must say that they are done."""

    def cache_event(self, worker: int, event: Stored | Removed) -> None:
        pass

    def observe_loads(self, worker: int, tokens: int, seconds: float) -> None:
        """The worker's totals of pool reads, as its /metrics has them."""
