from tests.support.events import Followed, removed, stored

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
