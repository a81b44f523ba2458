"""A scheduler whose workers hold made-up conversations, and the events that vLLM would send."""

import asyncio
import time
from array import array
from collections import deque
from collections.abc import Awaitable, Iterator, Sequence
from dataclasses import dataclass
from random import Random

import msgspec
import numpy as np

from warmroute.index.change import Change
from warmroute.index.follower import Follower
from warmroute.prompt.keys import chain_keys, pack_tokens
from warmroute.scheduling.request import Job, Ticket, Usage
from warmroute.scheduling.scheduler import POLICIES, Scheduler
from warmroute.scheduling.target import Target

MODEL = "model"
# The smallest that vLLM uses, which makes the most blocks.
BLOCK = 16
SYSTEM_BLOCKS = 1000
# Each reply is spelled otherwise in the next prompt, so the tree branches at every turn.
TURN_BLOCKS, REPLY_BLOCKS, TURNS = 30, 10, 50

_random = np.random.default_rng(0)


def new_keys(blocks: int) -> "array[int]":
    return array("Q", _random.bytes(8 * blocks))


def new_hashes(blocks: int) -> list[int]:
    """As the router keeps them."""
    return [number >> 4 for number in new_keys(blocks)]


@dataclass(frozen=True, slots=True)
class KeyedPrompt:
    """Tokenizing and keying are measured by `warmroute bench overhead`, so this has its keys."""

    blocks: Sequence[int]
    exact: bool = True

    @property
    def token_count(self) -> int:
        return len(self.blocks) * BLOCK + 1

    def keys(self, root: int, block_size: int) -> Sequence[int]:
        return self.blocks


class Stalls:
    """Keeps the longest CPU time of the blocks that it wraps."""

    def __init__(self) -> None:
        self.longest = self._began = 0.0

    def __enter__(self) -> None:
        self._began = time.thread_time()

    def __exit__(self, *_: object) -> None:
        self.longest = max(self.longest, time.thread_time() - self._began)

    async def watch(self, work: Awaitable[object]) -> None:
        """Wraps each turn of the loop until the work is done."""
        task = asyncio.ensure_future(work)
        while not task.done():
            with self:
                await asyncio.wait([task], timeout=0.0005)
        await task


class Fleet:
    def __init__(self, workers: int, capacity_blocks: int) -> None:
        self.scheduler = Scheduler(POLICIES["warmroute"](), Random(0))
        self.targets = [self.scheduler.add_target(str(number)) for number in range(workers)]
        for target in self.targets:
            self.scheduler.reset_target(target, MODEL, BLOCK, capacity_blocks * BLOCK)
        self.followers = [Follower(target.cache, target.host) for target in self.targets]
        self.now = 0.0

    @property
    def blocks(self) -> int:
        return sum(target.cache.confirmed_blocks for target in self.targets)

    def fill(self, blocks: int, stalls: Stalls) -> None:
        """Twice over, since tables that have seen evictions are larger than new ones."""
        system = new_keys(SYSTEM_BLOCKS)
        for target in self.targets:
            cache, held = target.cache, deque[Sequence[int]]()
            cache.apply(Change(hashes := new_hashes(SYSTEM_BLOCKS), system))
            share = blocks // len(self.targets)
            for _ in range(2 * share // (TURNS * (TURN_BLOCKS + REPLY_BLOCKS)) + 1):
                for change in _conversation(hashes[-1], held):
                    with stalls:
                        cache.apply(change)
                while cache.confirmed_blocks > share:
                    with stalls:
                        cache.apply(Change(list(held.popleft()), ()))

    def begin(self, keys: Sequence[int], opening: int = 0, only: Sequence[Target] = ()) -> Ticket:
        self.now += 0.001
        job = Job(MODEL, KeyedPrompt(keys), opening=opening)  # type: ignore[arg-type]
        ticket = self.scheduler.submit(job, only or self.targets, self.now).ticket
        assert ticket, "the fleet has room, so nothing is held"
        return ticket

    def end(self, ticket: Ticket) -> None:
        self.now += ticket.prefill.expected_wait
        self.scheduler.first_token(ticket, self.now)
        self.now += 0.05
        usage = Usage(ticket.choice.tokens, ticket.cached_tokens, 8)
        self.scheduler.release(ticket, True, usage, self.now)


def _conversation(parent: int, held: deque[Sequence[int]]) -> Iterator[Change]:
    """Its stores. `held` gets its hashes in the order of their eviction."""
    size, prompts = TURN_BLOCKS + REPLY_BLOCKS, []
    keys, hashes = new_keys(TURNS * size), new_hashes(TURNS * size)
    for start in range(0, TURNS * size, size):
        yield Change(hashes[start : start + size], keys[start : start + size], parent)
        parent = hashes[start + TURN_BLOCKS - 1]
        prompts.append(hashes[start : start + TURN_BLOCKS])
        held.append(array("Q", hashes[start + TURN_BLOCKS : start + size][::-1]))
    held.extend(array("Q", turn[::-1]) for turn in reversed(prompts))


class Chain:
    """One conversation on one worker, told in vLLM's events."""

    def __init__(self, root: int) -> None:
        self.keys = array("Q")
        self.hashes: list[int] = []
        self._root = root

    def grow(self, blocks: int) -> dict[str, object]:
        tokens = _random.integers(150_000, size=blocks * BLOCK).tolist()
        parent, hashes = self.hashes[-1] if self.hashes else None, new_keys(blocks).tolist()
        last = self.keys[-1] if self.keys else self._root
        self.keys.extend(chain_keys(last, pack_tokens(tokens), BLOCK))
        self.hashes += hashes
        return {
            "type": "BlockStored",
            "block_hashes": hashes,
            "parent_block_hash": parent,
            "token_ids": tokens,
            "block_size": BLOCK,
            "lora_id": None,
            "medium": "GPU",
            "lora_name": None,
            "extra_keys": [None] * blocks,
            "group_idx": 0,
            "kv_cache_spec_kind": "full_attention",
        }

    def evict(self, blocks: int) -> list[dict[str, object]]:
        """From the end, one block to an event."""
        del self.keys[-blocks:]
        removal = {"type": "BlockRemoved", "medium": "GPU", "group_idx": 0}
        return [{**removal, "block_hashes": [self.hashes.pop()]} for _ in range(blocks)]


def payload(events: Sequence[dict[str, object]]) -> bytes:
    return msgspec.msgpack.encode([time.time(), events, 0])
