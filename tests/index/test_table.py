"""The tree of strands against caches that keep every block by itself."""

from collections import Counter, OrderedDict
from random import Random

import pytest

from warmroute.index import table as table_module
from warmroute.index.cache import WorkerCache
from warmroute.index.change import Change
from warmroute.index.table import BlockTable, depths, extend

SLOTS = (0, 1, 70)


class Plain:
    """A block's two hashes are twice its key and one more, as for prompts with other media."""

    def __init__(self, capacity):
        self.capacity = capacity
        self.copies = Counter()
        self.assumed = OrderedDict()
        self.stored = 0

    def confirmed(self, key):
        return self.copies[2 * key] + self.copies[2 * key + 1] > 0

    def depth(self, keys, depth=0):
        while depth < len(keys) and (keys[depth] in self.assumed or self.confirmed(keys[depth])):
            depth += 1
        return depth

    def claim(self, keys):
        free = [key for key in keys[: self.capacity] if not self.confirmed(key)]
        added = [key for key in free if key not in self.assumed]
        for key in reversed(free):
            self.assumed[key] = self.stored
            self.assumed.move_to_end(key)
        return added

    def store(self, hashes):
        for block in hashes:
            self.stored += not self.confirmed(block // 2)
            self.copies[block] += 1
            self.assumed.pop(block // 2, None)
        self.age()

    def age(self):
        while self.assumed and (
            len(self.assumed) > self.capacity
            or next(iter(self.assumed.values())) <= self.stored - self.capacity
        ):
            self.assumed.popitem(last=False)


class World:
    def __init__(self, seed):
        self.rng = Random(seed)
        self.table = BlockTable()
        self.pairs = []
        for slot in SLOTS:
            cache, capacity = WorkerCache(self.table, slot), self.rng.choice((8, 25, 1000))
            cache.reset("m", 1, capacity)
            self.pairs.append((cache, Plain(capacity)))
        self.prompts, self._keys = [[]], 0
        self.claims = []

    def prompt(self):
        keys = self.rng.choice(self.prompts)
        keys = keys[: self.rng.randint(0, len(keys))] if self.rng.random() < 0.4 else keys
        if not keys or self.rng.random() < 0.3:
            new = self.rng.randint(1, 6)
            keys, self._keys = [*keys, *range(self._keys, self._keys + new)], self._keys + new
            self.prompts.append(keys)
        return keys

    def step(self):
        rng, keys = self.rng, self.prompt()
        cache, plain = rng.choice(self.pairs)
        action, start = rng.random(), rng.choice((0, rng.randrange(len(keys))))
        twin = rng.random() < 0.1
        hashes = [2 * key + twin for key in keys[start:]]
        if action < 0.25:
            self.claims.append((cache, plain, cache.claim(keys), plain.claim(keys)))
        elif action < 0.35 and self.claims:
            cache, plain, claim, added = self.claims.pop(rng.randrange(len(self.claims)))
            cache.retract(claim)
            for key in added:
                plain.assumed.pop(key, None)
        elif action < 0.45:
            cache.fulfil(cache.claim(keys))
            plain.claim(keys)
            plain.age()
        elif action < 0.7:
            parent = 2 * keys[start - 1] if start and plain.copies[2 * keys[start - 1]] else None
            cache.apply(Change(hashes, keys if parent is None else keys[start:], parent))
            plain.store(hashes)
        elif action < 0.99:
            hashes = rng.choice((hashes, hashes[::-1], rng.choices(hashes, k=3)))
            cache.apply(Change(hashes, ()))
            plain.copies -= Counter(hashes)
        else:
            cache.clear()
            plain.copies.clear()
            plain.assumed.clear()


def depth_of(table, keys, slot):
    found = [depth for depth, slots in depths(table.path(keys)).items() if slots >> slot & 1]
    assert len(found) <= 1
    return sum(found)


@pytest.mark.parametrize("displaced", [2, 4096])
def test_lookups_agree_with_plain_caches(monkeypatch, displaced):
    monkeypatch.setattr(table_module, "_MOST_DISPLACED", displaced)
    for seed in range(60):
        world = World(seed)
        for _ in range(120):
            world.step()
            keys = world.rng.choice(world.prompts)
            start = world.rng.randint(0, plain_most(world, keys))
            for cache, plain in world.pairs:
                assert cache.assumed_blocks == len(plain.assumed)
                assert depth_of(world.table, keys, cache.slot) == plain.depth(keys)
                assert extend(world.table.path(keys), start, cache.slot) == plain.depth(keys, start)
        for cache, _ in world.pairs:
            cache.clear()
        assert len(world.table) == 0


def plain_most(world, keys):
    """A lower tier is only asked to go on from blocks that some cache holds."""
    return max(plain.depth(keys) for _, plain in world.pairs)


def test_snapshots_rebuild_blocks_and_copies():
    for seed in range(60):
        world, table = World(seed), BlockTable()
        for _ in range(120):
            world.step()
        for original, plain in world.pairs:
            cache = WorkerCache(table, original.slot)
            changes = original.snapshot()
            original.clear()
            for change in changes:
                cache.apply(change, aside=True)
            plain.assumed.clear()
            for keys in world.prompts:
                assert depth_of(table, keys, cache.slot) == plain.depth(keys)
            for block in list(plain.copies.elements()):
                assert cache.holds(block) and cache.key_of(block) == block // 2
                cache.apply(Change([block], ()))
            assert cache.confirmed_blocks == 0


def test_a_conversation_stays_one_strand_though_each_reply_is_spelled_anew():
    table, keys = BlockTable(), []
    cache = WorkerCache(table, 0)
    for turn in range(0, 10_000, 100):
        keys += range(turn, turn + 10)
        new = [*keys[-10:], *range(turn + 50, turn + 90)]
        cache.apply(Change(new, new, keys[-11] if turn else None))
    assert [count for _, count in table.path(keys)] == [1000]

    loaded = WorkerCache(table := BlockTable(), 0)
    for change in cache.snapshot():
        loaded.apply(change, aside=True)
    assert [count for _, count in table.path(keys)] == [1000]
