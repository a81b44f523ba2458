"""The router's own scheduler and index, told what a live router would learn."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from warmroute.index.change import Change
from warmroute.scheduling.policies import Policy
from warmroute.scheduling.request import Job, Request, Ticket, Usage
from warmroute.scheduling.scheduler import TICK_SECONDS, Scheduler
from warmroute.scheduling.target import Tiers
from warmroute_bench.engine import Medium, Removed, Stored
from warmroute_bench.sim.routing import Call, Router
from warmroute_bench.sim.setup import Setup

_MODEL = "sim"


@dataclass(frozen=True, slots=True)
class _Prompt:
    """Block keys with no tokens behind them."""

    token_count: int
    blocks: list[int]
    exact: bool = True

    @property
    def packed(self) -> bytes:
        return array("Q", self.blocks).tobytes()

    def between(self, start: int, stop: int) -> bytes:
        return b""

    def keys(self, root: int, block_size: int) -> Sequence[int]:
        return self.blocks


class Production(Router):
    tick_seconds = TICK_SECONDS

    def __init__(self, policy: Policy, setup: Setup, rng: Random) -> None:
        self.scheduler = Scheduler(policy, rng, max_hold=setup.max_hold)
        self.targets = [self.scheduler.add_target(str(n)) for n in range(setup.workers)]
        self._held: dict[Request, Call] = {}
        self._tickets: dict[Call, Ticket] = {}
        tiers = Tiers(
            host_tokens=setup.host_tokens,
            pool_id=1 if setup.pool_tokens else None,
            pool_tokens=setup.pool_tokens,
        )
        for target in self.targets:
            capacity = setup.profile.capacity_tokens
            self.scheduler.reset_target(target, _MODEL, setup.block_size, capacity)
            self.scheduler.set_tiers(target, tiers)

    @property
    def held(self) -> int:
        return self.scheduler.held

    def submit(self, call: Call, now: float) -> None:
        # Traces have no first message to hash, so conversations are known by their blocks alone.
        job = Job(_MODEL, _Prompt(call.tokens, call.keys))
        request = self.scheduler.submit(job, self.targets, now)
        if request.ticket:
            self._place(call, request)
        else:
            self._held[request] = call

    def tick(self, now: float) -> list[Call]:
        return [self._place(self._held.pop(one), one) for one in self.scheduler.admit(now)]

    def first_token(self, call: Call, now: float) -> None:
        self.scheduler.first_token(self._tickets[call], now)

    def release(self, call: Call, usage: Usage, now: float) -> None:
        self.scheduler.release(self._tickets.pop(call), True, usage, now)

    def cache_event(self, worker: int, event: Stored | Removed) -> None:
        if event.medium is not Medium.POOL:
            target = self.targets[worker]
            cache = target.cache if event.medium is Medium.GPU else target.host
            # Keys serve as the engine's hashes too.
            way: Sequence[int] = ()
            if isinstance(event, Stored):
                way = event.request.keys[: event.start + len(event.keys)]
            cache.apply(Change(event.keys, way))

    def observe_loads(self, worker: int, tokens: int, seconds: float) -> None:
        self.scheduler.observe_loads(self.targets[worker], tokens, seconds)

    def _place(self, call: Call, request: Request) -> Call:
        assert request.ticket
        self._tickets[call] = ticket = request.ticket
        call.worker, call.max_load_tokens = int(ticket.target.name), ticket.max_load_tokens
        return call
