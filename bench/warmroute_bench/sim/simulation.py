"""Carries requests through a router to the engines, and their replies and events back."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from random import Random
from typing import cast

import numpy as np

from warmroute.scheduling.request import Usage
from warmroute.scheduling.scheduler import POLICIES, QueueFull
from warmroute_bench.baselines import BASELINES
from warmroute_bench.baselines.blocks import depth
from warmroute_bench.engine import Cleared, Engine, Event, Request
from warmroute_bench.results import Record
from warmroute_bench.sim.clock import Clock
from warmroute_bench.sim.node import Node
from warmroute_bench.sim.production import Production
from warmroute_bench.sim.routing import Call, Router
from warmroute_bench.sim.setup import Setup
from warmroute_bench.workloads import BLOCK_TOKENS, Conversation, Turn

METRICS_SECONDS = 3.0
RETRY_SECONDS = 5.0


@dataclass(slots=True, eq=False, kw_only=True)
class _Flight(Request):
    call: Call
    record: Record
    then: Callable[[], None]


class Simulation:
    def __init__(self, setup: Setup, policy: str, seed: int) -> None:
        self.setup = setup
        self.clock = Clock()
        self.records: list[Record] = []
        pool, rng = setup.new_pool(), Random(seed)
        self.router: Router = (
            Production(POLICIES[policy](), setup, rng)
            if policy in POLICIES
            else BASELINES[policy](setup, rng, pool)
        )
        self.nodes = [
            Node(
                Engine(
                    setup.profile,
                    block_size=setup.block_size,
                    host_tokens=setup.host_tokens,
                    pool=pool,
                ),
                self.clock,
                partial(self.clock.after, setup.event_delay, partial(self._deliver, worker)),
                self._first_token,
                self._finish,
            )
            for worker in range(setup.workers)
        ]
        self._unplaced: dict[Call, _Flight] = {}
        self._ever_sent: set[int] = set()
        self._reply_keys: Iterator[int] = count(1)
        self._ticking = False
        if pool:
            self._scrape()

    def send(self, conversation: Conversation, turn: Turn, then: Callable[[], None]) -> None:
        """`then` is called when the reply is complete."""
        size = self.setup.block_size
        keys = _keys(turn, size)
        call = Call(keys, turn.prompt_tokens, conversation.id)
        seen = depth(keys, self._ever_sent.__contains__)
        self._ever_sent.update(keys[seen:])
        ideal = min(seen, (turn.prompt_tokens - 1) // size) * size
        record = Record(self.clock.now, turn.prompt_tokens, turn.output_tokens, ideal)
        self.records.append(record)
        # The reply fills blocks that no later prompt has: traces do not say if one would.
        reply = (turn.prompt_tokens + turn.output_tokens) // size - len(keys)
        self._unplaced[call] = _Flight(
            [*keys, *islice(self._reply_keys, reply)],
            turn.prompt_tokens,
            turn.output_tokens,
            call=call,
            record=record,
            then=then,
        )
        self._submit(call)

    def _submit(self, call: Call) -> None:
        try:
            self.router.submit(call, self.clock.now)
        except QueueFull:
            self._unplaced[call].record.rejections += 1
            self.clock.after(RETRY_SECONDS, self._submit, call)
            return
        if call.worker is not None:
            self._forward(call)
        elif not self._ticking:
            self._ticking = True
            self.clock.after(self.router.tick_seconds, self._tick)

    def _tick(self) -> None:
        for call in self.router.tick(self.clock.now):
            self._forward(call)
        self._ticking = bool(self.router.held)
        if self._ticking:
            self.clock.after(self.router.tick_seconds, self._tick)

    def _admit(self) -> None:
        for call in self.router.admit(self.clock.now):
            self._forward(call)

    def _forward(self, call: Call) -> None:
        assert call.worker is not None
        flight = self._unplaced.pop(call)
        flight.max_load_tokens = call.max_load_tokens
        flight.record.placed, flight.record.worker = self.clock.now, str(call.worker)
        self.nodes[call.worker].add(flight)

    def _first_token(self, request: Request) -> None:
        flight = cast(_Flight, request)
        record = flight.record
        record.first_token = self.clock.now
        record.cached_tokens, record.loaded_tokens = flight.cached_tokens or 0, flight.loaded_tokens
        self.router.first_token(flight.call, self.clock.now)
        self._admit()

    def _finish(self, request: Request) -> None:
        flight = cast(_Flight, request)
        flight.record.finished = self.clock.now
        usage = Usage(flight.prompt_tokens, flight.cached_tokens, flight.output_tokens)
        self.router.release(flight.call, usage, self.clock.now)
        self._admit()
        flight.then()

    def _deliver(self, worker: int, events: list[Event]) -> None:
        for event in events:
            assert not isinstance(event, Cleared)
            self.router.cache_event(worker, event)

    def _scrape(self) -> None:
        for worker, node in enumerate(self.nodes):
            offload = node.engine.offload
            self.router.observe_loads(worker, offload.read_tokens, offload.read_seconds)
        self.clock.after(METRICS_SECONDS, self._scrape)


def _keys(turn: Turn, block_size: int) -> list[int]:
    """The turn's block ids, scattered one to one over 64 bits as real keys are."""
    step = block_size // BLOCK_TOKENS
    keys = (turn.blocks[step - 1 :: step].astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    return cast(list[int], (keys ^ keys >> 32).tolist())
