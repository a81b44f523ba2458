from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.events import Followed, removed, stored
from warmroute.index.cache import Change, WorkerCache
from warmroute.index.table import BlockTable

A, B, C = range(0, 12), range(100, 112), range(200, 212)


def test_blocks_just_sent_count_until_events_take_over():
    worker = Followed()
    worker.claim(A)
    assert worker.blocks(A) == 3
    worker.send(stored([1, 2, 3], A))
    assert worker.cache.assumed_blocks == 0
    worker.send(removed([3, 2]))
    assert worker.blocks(A) == 1


def test_a_failed_request_takes_back_only_its_own_blocks():
    worker = Followed()
    worker.claim(A[:4])
    worker.cache.retract(worker.claim(A))
    assert worker.blocks(A) == 1


def test_a_sibling_restores_the_blocks_of_a_leader_that_failed():
    worker = Followed()
    leader, sibling = worker.claim(A), worker.claim(A)
    worker.cache.retract(leader)
    worker.cache.fulfil(sibling)
    assert worker.blocks(A) == 3


def test_the_modelled_cache_evicts_the_least_recent_tail_first():
    worker = Followed(capacity=7 * 4)
    for tokens in (A, B, A, C):
        worker.compute(tokens)
    worker.cache.retract(worker.claim(range(1000, 2000)))
    assert [worker.blocks(tokens) for tokens in (A, B, C)] == [3, 1, 3]


def test_unconfirmed_blocks_go_once_a_cacheful_of_others_has_arrived():
    worker = Followed(capacity=6 * 4)
    worker.claim(A)
    worker.send(stored([1, 2, 3], B))
    assert worker.blocks(A) == 3
    worker.send(stored([4, 5, 6], C))
    assert worker.blocks(A) == 0


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.booleans(), st.lists(st.integers(0, 11)))))
def test_the_table_agrees_with_a_plain_count_of_copies(steps):
    table = BlockTable()
    caches = [WorkerCache(table, 1 << slot) for slot in (0, 1, 70)]
    copies = [Counter() for _ in caches]
    for worker, store, hashes in steps:
        # Two hashes to a key, as for prompts that differ only in their media.
        caches[worker].apply(Change(hashes, [h // 2 for h in hashes] if store else ()))
        copies[worker] = (
            copies[worker] + Counter(hashes) if store else copies[worker] - Counter(hashes)
        )
    depths = table.depths(range(6))
    for cache, held in zip(caches, copies, strict=True):
        expected = next(key for key in range(7) if not held[2 * key] + held[2 * key + 1])
        assert depths.get(cache.bit, 0) == expected
        assert Counter(cache.snapshot().hashes) == held
        cache.clear()
    assert len(table) == 0
