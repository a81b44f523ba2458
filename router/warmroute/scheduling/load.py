"""The work that one worker has been given and has not finished."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

# A first token counts as late only well past its estimate, so that noise is not read as load.
_LATE_FACTOR = 2.0
_LATE_SECONDS = 0.5


@dataclass(slots=True, eq=False)
class Prefill:
    sent: float
    seconds: float
    expected_wait: float
    streamed: bool


class PrefillQueue:
    """A clock that runs down the estimated prefill, and is set right by each first token."""

    def __init__(self) -> None:
        self._waiting: dict[Prefill, None] = {}
        self._done_at = 0.0
        # When the prefill that other replicas have sent there would be done, were it alone.
        self.others_done_at = 0.0
        self._last_first_token = 0.0

    def __len__(self) -> int:
        return len(self._waiting)

    def backlog(self, now: float) -> float:
        """Estimated seconds of prefill that remain."""
        own, others = self._done_at - now, self.others_done_at - now
        return (own if own > 0 else 0.0) + (others if others > 0 else 0.0)

    def own_backlog(self, now: float) -> float:
        return max(self._done_at - now, 0.0)

    def wait(self, now: float) -> float:
        """Seconds until a new request's prefill would begin, counting how late the worker runs."""
        wait = self.backlog(now)
        for oldest in self._waiting:
            # An unstreamed request is silent while it decodes, so only streams can be late.
            if oldest.streamed:
                late = now - oldest.sent - _LATE_FACTOR * oldest.expected_wait - _LATE_SECONDS
                return wait + max(late, 0.0)
        return wait

    def add(self, seconds: float, to_first_token: float, streamed: bool, now: float) -> Prefill:
        start = max(self._done_at, now)
        if start == now:
            self._waiting = {other: None for other in self._waiting if other.streamed}
        prefill = Prefill(now, seconds, self.backlog(now) + to_first_token, streamed)
        self._waiting[prefill] = None
        self._done_at = start + seconds
        return prefill

    def first_token(self, prefill: Prefill, now: float) -> float:
        """Returns how long the worker spent on this prompt, without its wait in the queue."""
        self._waiting = {
            other: None
            for other in self._waiting
            if other is not prefill and (other.streamed or other.sent > prefill.sent)
        }
        self._done_at = now + self._remaining()
        spent = now - max(prefill.sent, self._last_first_token)
        self._last_first_token = now
        return spent

    def remove(self, prefill: Prefill, now: float) -> None:
        if self._waiting.pop(prefill, False) is None:
            self._done_at = min(self._done_at, now + self._remaining())

    def _remaining(self) -> float:
        return sum([prefill.seconds for prefill in self._waiting])


@dataclass(slots=True, eq=False)
class Write:
    """A large cold prefix on its way to the pool, from block `start` of `keys`."""

    keys: Sequence[int]
    start: int
    seconds: float
    done_at: float
    # A stream's first token will say when the write begins. Until then it cannot be over.
    certain: bool


class Rest(NamedTuple):
    since: float
    tokens: int


class Load:
    """Tokens here are a conversation's own: a prefix that it shares with others is left out."""

    def __init__(self) -> None:
        self.queue = PrefillQueue()
        # Loads from the pool queue on the worker's network link in the same way.
        self.link = PrefillQueue()
        self.writes: list[Write] = []
        self.capacity = 0
        # These two include the requests of other replicas, which are also counted apart.
        self.requests = 0
        self.tokens = 0
        self.others = (0, 0)
        # The prefixes that running requests share, each counted once, and how many use each.
        self.shared_tokens = 0
        self._prefixes: dict[tuple[int | None, int], int] = {}
        # Conversations between turns, in the order in which the worker would evict them.
        self.rests: dict[object, Rest] = {}
        self.resting_tokens = 0

    @property
    def resting(self) -> int:
        return len(self.rests)

    def use_prefix(self, family: int | None, tokens: int, change: int) -> None:
        before = self._prefixes.pop((family, tokens), 0)
        if after := before + change:
            self._prefixes[family, tokens] = after
        self.shared_tokens += tokens * (bool(after) - bool(before))

    def set_others(self, requests: int, tokens: int) -> None:
        self.requests += requests - self.others[0]
        self.tokens += tokens - self.others[1]
        self.others = requests, tokens

    def evicted_since(self, room: float) -> float:
        """When the most recent conversation that does not fit in `room` tokens began to rest."""
        for since, tokens in reversed(self.rests.values()):
            if (room := room - tokens) < 0:
                return since
        return -math.inf

    def pool_wait(self, keys: Sequence[int], blocks: int, now: float) -> float | None:
        """Seconds until the pool has these leading blocks, if the worker is about to write them."""
        self.forget_writes(now)
        for write in self.writes:
            if (
                write.start < blocks <= len(write.keys)
                and write.keys[blocks - 1] == keys[blocks - 1]
            ):
                # One that is overdue will probably be as late again.
                return abs(write.done_at - now)
        return None

    def forget_writes(self, now: float) -> None:
        self.writes = [write for write in self.writes if write.done_at > now or not write.certain]
