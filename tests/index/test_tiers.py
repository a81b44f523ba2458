from tests.support.events import Followed, removed, stored
from warmroute.index.pool import PoolHints, sketch

TOKENS = range(100, 117)


def tiers(match):
    return match.cached_tokens, match.host_tokens, match.pool_tokens


def on_host(hashes):
    return stored(hashes, [], block_size=0, medium="CPU")


def test_host_memory_continues_what_the_gpu_still_holds():
    worker = Followed()
    worker.send(stored([1, 2, 3, 4], TOKENS[:16]), on_host([2, 3]), removed([4, 3, 2]))
    assert tiers(worker.match(TOKENS)) == (4, 12, 12)
    worker.send(removed([3], medium="CPU"))
    assert worker.match(TOKENS).host_tokens == 8


def test_host_memory_survives_a_clear_but_not_a_restart():
    worker = Followed()
    worker.send(stored([1], TOKENS[:4]), on_host([1]), on_host([1]), {"type": "AllBlocksCleared"})
    assert tiers(worker.match(TOKENS)) == (0, 4, 4)
    worker.follower.forget()
    assert len(worker.index) == 0


def test_a_block_loaded_into_host_memory_takes_its_salt_from_the_gpus_event():
    worker = Followed()
    worker.send(stored([1], TOKENS[:4], medium="CPU"))
    worker.send(stored([1], TOKENS[:4], extra_keys=[["a"]]), removed([1]))
    assert worker.match(TOKENS).host_tokens == 0
    assert worker.match(TOKENS, salt="a").host_tokens == 4


def pool(capacity_blocks):
    hints = PoolHints()
    hints.describe(capacity_blocks * 64, epoch=1)
    return hints


def test_the_pool_knows_where_an_earlier_turn_ended():
    for blocks in range(1, 50):
        hints = pool(1000)
        hints.record(sketch(range(blocks)), 64, 0)
        assert hints.depth(range(60), 1) == blocks
        assert hints.depth(range(100, 160), 1) == 0


def test_the_pool_drops_the_tail_of_its_least_recent_prompt():
    hints = pool(112)
    for start in (0, 1000, 0, 2000):
        hints.record(sketch(range(start, start + 48)), 64, 0)
    assert [hints.depth(range(at, at + 48), 1) for at in (0, 1000, 2000)] == [48, 16, 48]


def test_hints_expire_and_go_with_the_pools_contents():
    hints = pool(1000)
    hints.record(sketch(range(32)), 64, 0)
    assert hints.depth(range(32), 4000) == 0
    hints.record(sketch(range(32)), 64, 4000)
    hints.describe(64_000, epoch=2)
    assert hints.depth(range(32), 4000) == 0
    hints.record(sketch(range(32)), 64, 4000)
    # A worker that has yet to notice the flush does not empty the pool again.
    hints.describe(64_000, epoch=1)
    assert hints.depth(range(32), 4000) == 32
