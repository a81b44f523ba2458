"""The cache of runs against a plain one that handles every block on its own."""

from dataclasses import dataclass
from random import Random

import pytest

from warmroute_bench.engine.cache import BlockCache


@dataclass(eq=False)
class Block:
    key: int | None = None
    holders: int = 0


class PlainCache:
    def __init__(self, blocks):
        self.free = [Block() for _ in range(blocks)]
        self.copies = {}

    def acquire(self, keys):
        blocks = []
        for key in keys:
            if not self.copies.get(key):
                break
            blocks.append(block := self.copies[key][0])
            if not block.holders:
                self.free.remove(block)
            block.holders += 1
        return blocks

    def allocate(self, blocks, count):
        evicted = []
        for _ in range(count):
            blocks.append(block := self.free.pop(0))
            if block.key is not None:
                evicted.append(block.key)
                self.copies[block.key].remove(block)
            block.key, block.holders = None, 1
        return evicted

    def store(self, blocks, keys):
        for block, key in zip(blocks, keys, strict=False):
            block.key = key
            self.copies.setdefault(key, []).append(block)

    def release(self, blocks):
        for block in reversed(blocks):
            block.holders -= 1
            if not block.holders:
                self.free.insert(0 if block.key is None else len(self.free), block)


def branching_keys(rng):
    path = [rng.random() < 0.15 for _ in range(rng.randint(1, 14))]
    return [hash(tuple(path[: depth + 1])) for depth in range(len(path))]


@pytest.mark.parametrize("seed", range(20))
def test_runs_behave_like_single_blocks(seed):
    rng = Random(seed)
    size = rng.choice([12, 30, 80])
    cache, plain = BlockCache(size), PlainCache(size)
    held = []
    for _ in range(1500):
        action = rng.random()
        if action < 0.2 or not held:
            keys = branching_keys(rng)
            limit = rng.randint(0, len(keys))
            lease, blocks = cache.acquire(cache.match(keys, limit)), plain.acquire(keys[:limit])
            assert lease.blocks == len(blocks)
            held.append((keys, lease, blocks))
        elif action < 0.75:
            keys, lease, blocks = rng.choice(held)
            count = rng.randint(0, min(4, cache.free))
            assert cache.allocate(lease, count) == plain.allocate(blocks, count)
            new_keys = keys[lease.keyed : rng.randint(lease.keyed, lease.blocks)]
            plain.store(blocks[lease.keyed :], new_keys)
            cache.store(lease, new_keys)
        else:
            _, lease, blocks = held.pop(rng.randrange(len(held)))
            cache.release(lease)
            plain.release(blocks)
        in_use = {block for _, _, blocks in held for block in blocks}
        assert cache.free == len(plain.free) == size - len(in_use)
        cached = [key for key, copies in plain.copies.items() for _ in copies]
        assert sorted(cache.contents()) == sorted(cached)
