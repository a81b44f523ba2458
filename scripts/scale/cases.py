"""Each case runs in a new process, so that one's memory and garbage do not count in another."""

import asyncio
import gc
import os
import time
from collections.abc import Sequence
from statistics import median

from scripts.scale.feed import feed
from scripts.scale.fleet import BLOCK, MODEL, Chain, Fleet, Stalls, new_hashes, new_keys, payload
from warmroute.index.change import Change
from warmroute.index.follower import Batch
from warmroute.index.record import WorkerRecord
from warmroute.index.server import connect
from warmroute.process import settle_heap
from warmroute.prompt.keys import root_key
from warmroute.scheduling.request import Ticket
from warmroute_bench.overhead.usage import resident_bytes

PROMPT_BLOCKS = 128_000 // BLOCK
NEW_BLOCKS = 30
# Enough that no request is held, whatever the index holds.
_CAPACITY_BLOCKS = 2_000_000
_ROOT = root_key(MODEL)

Row = dict[str, float]


async def at_size(workers: int, blocks: int, rounds: int) -> Row:
    async with connect(None) as redis:
        fleet = Fleet(workers, _CAPACITY_BLOCKS)
        events, snapshots, forgetting, loading, collecting = (Stalls() for _ in range(5))
        settle_heap()
        empty, unused = resident_bytes([os.getpid()]), (await redis.info())["used_memory"]
        fleet.fill(blocks, events)
        held, row = fleet.blocks, {}
        row["index bytes"] = (resident_bytes([os.getpid()]) - empty) / held
        with collecting:
            gc.collect()

        records = [WorkerRecord(redis, str(n), 1.0, f) for n, f in enumerate(fleet.followers)]
        for record in records:
            await snapshots.watch(record.flush())
        row["record bytes"] = ((await redis.info())["used_memory"] - unused) / held
        row |= _decisions(fleet, rounds)
        for follower in fleet.followers:
            with forgetting:
                follower.forget()

        began = time.process_time()
        await loading.watch(asyncio.gather(*(record.load() for record in records)))
        row["load"] = time.process_time() - began
        assert fleet.blocks == held
    stalls = {"event": events, "snapshot": snapshots, "forget": forgetting, "collect": collecting}
    stalls["loading"] = loading
    return row | {name: stall.longest for name, stall in stalls.items()}


def _decisions(fleet: Fleet, rounds: int) -> Row:
    """Median seconds from submit through release, with two streams running on each worker."""
    shared = new_keys(PROMPT_BLOCKS - NEW_BLOCKS)
    for target in fleet.targets:
        target.cache.apply(Change(new_hashes(len(shared)), shared))
        for _ in range(2):
            fleet.scheduler.first_token(fleet.begin(new_keys(200)), fleet.now)
    times: dict[str, list[float]] = {"cold": [], "warm": [], "shared": []}
    for _ in range(rounds):
        cold, new = new_keys(PROMPT_BLOCKS - NEW_BLOCKS), new_keys(NEW_BLOCKS)
        prompts = cold, cold + new, shared + new_keys(NEW_BLOCKS)
        openings = cold[0], cold[0], new[0]
        for (name, taken), keys, opening in zip(times.items(), prompts, openings, strict=True):
            began = time.thread_time()
            fleet.end(ticket := fleet.begin(keys, opening))
            taken.append(time.thread_time() - began)
            assert ticket.match.blocks == (0 if name == "cold" else len(cold))
    return {name: median(taken) for name, taken in times.items()}


async def ingestion(scale: float) -> Row:
    """Tokens for each second of CPU."""
    fleet = Fleet(1, _CAPACITY_BLOCKS)
    long = [Chain(_ROOT) for _ in range(int(40 * scale))]
    replies = [Chain(_ROOT) for _ in range(32)]
    prefill = [payload([chain.grow(512)]) for chain in long for _ in range(16)]
    decode = [payload([chain.grow(1)]) for _ in range(int(800 * scale)) for chain in replies]
    evictions = [payload(chain.evict(512)) for chain in long for _ in range(16)]
    row = {}
    async with connect(None) as redis:
        settle_heap()
        for name, payloads, blocks in (
            ("prefill", prefill, 512),
            ("decode", decode, 1),
            ("evictions", evictions, 512),
        ):
            seconds = await feed(fleet.followers[0], redis, payloads)
            row[name] = len(payloads) * blocks * BLOCK / seconds
    assert fleet.blocks == len(decode)
    return row


async def later_turn(blocks: int, new: int, turns: int) -> Row:
    """Seconds for each turn on four workers. Its events store its new blocks and evict as many."""
    row = {}
    async with connect(None) as redis:
        talk = _Talk(blocks, new, turns)
        follower, scheduling, applying = talk.follower, 0.0, 0.0
        for events in talk.payloads:
            began = time.thread_time()
            talk.step()
            middle = time.thread_time()
            follower.apply(Batch(follower.next_sequence, events))
            scheduling, applying = (
                scheduling + middle - began,
                applying + time.thread_time() - middle,
            )
        row["scheduler"], row["events"] = scheduling / turns, applying / turns

        for name, pause, count in ("busy", 0.004, turns), ("quiet", 0.05, turns // 8):
            talk = _Talk(blocks, new, turns)
            row[name] = await feed(talk.follower, redis, talk.payloads[:count], pause) / count
    return row


class _Talk:
    """Conversations of eight later turns each, all of whose events are written beforehand."""

    def __init__(self, blocks: int, new: int, turns: int) -> None:
        self.fleet = Fleet(4, 10 * _CAPACITY_BLOCKS)
        self.follower = self.fleet.followers[0]
        self.payloads: list[bytes] = []
        self._prompts: list[tuple[Sequence[int], int]] = []
        self._ticket: Ticket | None = None
        self._apply(payload([(old := Chain(_ROOT)).grow(new * turns)]))
        chains = [Chain(_ROOT) for _ in range(turns // 8)]
        for chain in chains:
            self._apply(payload([chain.grow(blocks - 4 * new)]))
        # The other workers are as busy, so that no conversation moves.
        for chain in chains:
            self.fleet.end(self.fleet.begin(chain.keys[:], id(chain), self.fleet.targets[:1]))
            for target in self.fleet.targets[1:]:
                self.fleet.scheduler.first_token(self.fleet.begin(new_keys(4), 0, [target]), 0)
        for turn in range(turns):
            chain = chains[turn % len(chains)]
            self.payloads.append(payload([*old.evict(new), chain.grow(new)]))
            self._prompts.append((chain.keys[:], id(chain)))
        self._prompts.reverse()
        self._new = new
        settle_heap()

    def step(self) -> None:
        """Ends the last turn and begins the next."""
        if self._ticket:
            self.fleet.end(self._ticket)
        if self._prompts:
            keys, opening = self._prompts.pop()
            self._ticket = self.fleet.begin(keys, opening)
            assert self._ticket.match.blocks == len(keys) - self._new

    def _apply(self, events: bytes) -> None:
        self.follower.apply(Batch(self.follower.next_sequence, events))
