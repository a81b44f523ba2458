"""Rules that send every request at once, and differ only in where."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random

from xxhash import xxh3_64_intdigest

from warmroute.scheduling.policies import lowest
from warmroute.scheduling.request import Usage
from warmroute_bench.baselines.blocks import Copies, depth
from warmroute_bench.engine import Medium, Removed, SimPool, Stored
from warmroute_bench.sim.routing import Call, Router
from warmroute_bench.sim.setup import Setup


class Rule(Router):
    """The worker with the lowest score wins, and ties are broken at random."""

    def __init__(self, setup: Setup, rng: Random, pool: SimPool | None) -> None:
        self.setup = setup
        self.rng = rng
        self.pool = pool
        self.in_flight = [0] * setup.workers

    def scores(self, call: Call) -> Sequence[float]:
        raise NotImplementedError

    def sent(self, call: Call, worker: int) -> None:
        pass

    def submit(self, call: Call, now: float) -> None:
        call.worker = lowest(self.scores(call), self.rng)
        self.in_flight[call.worker] += 1
        self.sent(call, call.worker)

    def release(self, call: Call, usage: Usage, now: float) -> None:
        assert call.worker is not None
        self.in_flight[call.worker] -= 1


class SessionHash(Rule):
    """A consistent hash of the conversation's id."""

    POINTS = 160

    def __init__(self, setup: Setup, rng: Random, pool: SimPool | None) -> None:
        super().__init__(setup, rng, pool)
        workers = list(range(setup.workers))
        self._ring = sorted((rng.getrandbits(64), worker) for worker in workers * self.POINTS)

    def scores(self, call: Call) -> Sequence[float]:
        at = bisect_left(self._ring, (xxh3_64_intdigest(call.session.encode()), 0))
        _, owner = self._ring[at % len(self._ring)]
        return [worker != owner for worker in range(self.setup.workers)]


class Sglang(Rule):
    """The best match among what was sent, unless it is poor or the load is far out of balance."""

    GAP, RATIO, MATCH = 64, 1.5, 0.3

    def __init__(self, setup: Setup, rng: Random, pool: SimPool | None) -> None:
        super().__init__(setup, rng, pool)
        self._trees: list[set[int]] = [set() for _ in range(setup.workers)]

    def scores(self, call: Call) -> Sequence[float]:
        most, least = max(self.in_flight), min(self.in_flight)
        if most - least > self.GAP and most > least * self.RATIO:
            return self.in_flight
        matches = [depth(call.keys, tree.__contains__) for tree in self._trees]
        best = max(matches)
        if best * self.setup.block_size <= self.MATCH * call.tokens:
            return self.in_flight
        loads = zip(self.in_flight, matches, strict=True)
        return [load if match == best else most + 1 for load, match in loads]

    def sent(self, call: Call, worker: int) -> None:
        self._trees[worker].update(call.keys)


@dataclass(slots=True)
class _View:
    """One worker, as its events and the requests sent to it show it."""

    gpu: Copies = field(default_factory=Copies)
    host: Copies = field(default_factory=Copies)
    active: Copies = field(default_factory=Copies)  # The blocks of requests in flight.
    prefill: float = 0.0  # Their uncached tokens, until the first token of each.

    def holds(self, key: int) -> bool:
        return key in self.gpu or key in self.active


class EventFed(Rule):
    """An exact index, in which the blocks of a request count from the moment it is sent."""

    HOST_CREDIT = 0.75
    POOL_CREDIT = 0.0

    def __init__(self, setup: Setup, rng: Random, pool: SimPool | None) -> None:
        super().__init__(setup, rng, pool)
        self.views = [_View() for _ in range(setup.workers)]
        self._prefills: dict[Call, float] = {}
        self._pool_depth = 0  # Of the request being placed, asked of the store itself.

    def uncached(self, call: Call, view: _View) -> float:
        """Tokens to compute, less the credit for those in a tier."""
        keys = call.keys
        on_gpu = depth(keys, view.holds)
        in_host = depth(keys, view.host.__contains__, on_gpu) if view.host else on_gpu
        credit = on_gpu + self.HOST_CREDIT * (in_host - on_gpu)
        if self.pool and self.POOL_CREDIT:
            credit += self.POOL_CREDIT * max(self._pool_depth - in_host, 0)
        return max(round(call.tokens - credit * self.setup.block_size), 1)

    def submit(self, call: Call, now: float) -> None:
        if self.pool and self.POOL_CREDIT:
            self._pool_depth = self.pool.store.depth(call.keys, len(call.keys))
        super().submit(call, now)

    def sent(self, call: Call, worker: int) -> None:
        view = self.views[worker]
        self._prefills[call] = self.uncached(call, view)
        view.prefill += self._prefills[call]
        view.active.update(call.keys)

    def first_token(self, call: Call, now: float) -> None:
        assert call.worker is not None
        self.views[call.worker].prefill -= self._prefills.pop(call)

    def release(self, call: Call, usage: Usage, now: float) -> None:
        super().release(call, usage, now)
        assert call.worker is not None
        self.views[call.worker].active.remove(call.keys)

    def cache_event(self, worker: int, event: Stored | Removed) -> None:
        if event.medium is not Medium.POOL:
            view = self.views[worker]
            blocks = view.gpu if event.medium is Medium.GPU else view.host
            (blocks.update if isinstance(event, Stored) else blocks.remove)(event.keys)


class LlmD(EventFed):
    """Among the warm workers, unless they are far behind, the fewest uncached tokens in flight."""

    HOST_CREDIT = 0.8
    WARM_SHARE = 0.8
    PENALTY_SECONDS = 18.0
    # Its operators calibrate the prefill rate with a prompt of one full chunk.
    CALIBRATION_TOKENS = 8192

    def scores(self, call: Call) -> Sequence[float]:
        new = [self.uncached(call, view) for view in self.views]
        queued = [view.prefill for view in self.views]
        is_warm = [call.tokens - tokens >= self.WARM_SHARE * call.tokens for tokens in new]
        warm = [tokens for tokens, ok in zip(queued, is_warm, strict=True) if ok]
        sticky = bool(warm) and self._seconds(min(warm) - min(queued)) <= self.PENALTY_SECONDS
        return [
            own + others if ok or not sticky else float("inf")
            for own, others, ok in zip(new, queued, is_warm, strict=True)
        ]

    def _seconds(self, tokens: float) -> float:
        profile, chunk = self.setup.profile, self.CALIBRATION_TOKENS
        return tokens / chunk * (profile.prefill_base + profile.chunk_time(chunk, 0))


class Dynamo(EventFed):
    """Blocks to prefill, queued and new, plus the distinct blocks that would be active."""

    POOL_CREDIT = 0.5

    def scores(self, call: Call) -> Sequence[float]:
        return [
            (view.prefill + self.uncached(call, view)) / self.setup.block_size
            + (len(view.active) + len(call.keys) - depth(call.keys, view.active.__contains__))
            for view in self.views
        ]


class Lmetric(EventFed):
    """Tokens to prefill, queued and new, times the batch size with this request."""

    def scores(self, call: Call) -> Sequence[float]:
        return [
            (view.prefill + self.uncached(call, view)) * (batch + 1)
            for view, batch in zip(self.views, self.in_flight, strict=True)
        ]
