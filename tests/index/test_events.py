import pytest

from tests.support.events import Followed, removed, stored
from warmroute.index.follower import Batch

TOKENS = range(100, 112)
BIG = 2**64 - 5


@pytest.fixture
def worker():
    return Followed()


def test_chained_stores_spell_one_prefix(worker):
    worker.send(stored([1, BIG], TOKENS[:8]))
    worker.send(stored([3], TOKENS[8:], parent=BIG))
    assert worker.blocks(TOKENS) == 3
    assert worker.blocks([*TOKENS[:4], 0, 0, 0, 0, *TOKENS[8:]]) == 1


def test_the_last_token_is_never_cached(worker):
    worker.send(stored([1, 2, 3], TOKENS))
    assert worker.match(TOKENS).cached_tokens == 8
    assert worker.match([*TOKENS, 7]).cached_tokens == 12


def test_a_block_stays_until_its_last_copy_goes(worker):
    for _ in range(3):
        worker.send(stored([1], TOKENS[:4]))
    worker.send(removed([1]), removed([1]))
    assert worker.blocks(TOKENS) == 1
    worker.send(removed([1]))
    assert worker.blocks(TOKENS) == 0
    assert len(worker.index) == 0


def test_a_hole_ends_the_match(worker):
    worker.send(stored([1, 2, 3], TOKENS), removed([2]))
    assert worker.blocks(TOKENS) == 1


def test_byte_hashes_work_like_integers(worker):
    first, second = bytes(range(32)), bytes(range(1, 33))
    worker.send(stored([first], TOKENS[:4]), stored([second], TOKENS[4:8], parent=first))
    assert worker.blocks(TOKENS) == 2
    worker.send(removed([second]))
    assert worker.blocks(TOKENS) == 1


def test_a_clear_empties_the_cache(worker):
    worker.send(stored([1, 2, 3], TOKENS), {"type": "AllBlocksCleared"})
    assert len(worker.index) == 0


def test_salt_and_adapter_keep_prefixes_apart(worker):
    worker.send(stored([1], TOKENS[:4], extra_keys=[["a"]]))
    worker.send(stored([2, 3], TOKENS[:8], lora_name="a", extra_keys=[["a"], ["a"]]))
    worker.send(stored([4, 5, 6], TOKENS, lora_name="a", extra_keys=[["a", "a"], ["a"], ["a"]]))
    assert worker.blocks(TOKENS) == 0
    assert worker.blocks(TOKENS, salt="a") == 1
    assert worker.blocks(TOKENS, adapter="a") == 2
    assert worker.blocks(TOKENS, adapter="a", salt="a") == 3


def test_prompts_that_differ_only_in_media_do_not_remove_each_other(worker):
    worker.send(stored([1], TOKENS[:4], extra_keys=[[["cat", 0]]]))
    worker.send(stored([2], TOKENS[:4], extra_keys=[[["dog", 0]]]), removed([1]))
    assert worker.blocks(TOKENS) == 1
    worker.send(removed([2]))
    assert worker.blocks(TOKENS) == 0


def test_an_event_with_fewer_hashes_than_its_tokens_need_is_skipped(worker):
    worker.send(stored([2, 3], TOKENS))
    assert len(worker.index) == 0


@pytest.mark.parametrize("kind", ["mamba", "sliding_window"])
@pytest.mark.parametrize("order", [1, -1])
def test_groups_that_share_hashes_do_not_disturb_each_other(worker, kind, order):
    events = [
        stored([1, 2, 3], TOKENS, group_idx=0, kv_cache_spec_kind=kind),
        stored([1, 2, 3], TOKENS, group_idx=1, kv_cache_spec_kind="full_attention"),
        stored([1, 2, 3], TOKENS, group_idx=2, kv_cache_spec_kind=kind),
    ]
    worker.send(*events[::order])
    worker.send(removed([1, 2], group_idx=0), removed([1], group_idx=2))
    assert worker.blocks(TOKENS) == 3
    worker.send(removed([3], group_idx=1))
    assert worker.blocks(TOKENS) == 2


def test_the_events_block_size_wins():
    worker = Followed(block_size=16)
    worker.send(stored([1, 2], range(128), block_size=64))
    worker.send(stored([3], range(128, 144), parent=2, block_size=16))
    assert worker.match(range(200)).cached_tokens == 128


def test_unknown_types_and_keys_are_ignored(worker):
    worker.send({"type": "Invented", "what": [1]}, stored([1], TOKENS[:4], invented={"a": 1}))
    assert worker.blocks(TOKENS) == 1


@pytest.mark.parametrize("payload", [b"", b"\xc1", b"\x93\x01\x91\x93\x01\x02\x03\x00"])
def test_an_unreadable_batch_ends_trust_but_not_the_stream(worker, payload):
    worker.send(stored([1], TOKENS[:4]))
    worker.follower.apply(Batch(1, payload))
    assert worker.blocks(TOKENS) == 0
    worker.send(stored([1], TOKENS[:4]))
    assert worker.blocks(TOKENS) == 1


def test_blocks_after_a_prefix_stored_before_we_listened_are_still_followed(worker):
    worker.claim(TOKENS)
    worker.send(stored([3], TOKENS[8:], parent=2))
    assert (worker.cache.confirmed_blocks, worker.blocks(TOKENS)) == (1, 3)
    worker.send(removed([3]))
    assert worker.blocks(TOKENS) == 2


def test_blocks_of_an_unknown_prefix_are_not_guessed(worker):
    worker.send(stored([3], TOKENS[:4], parent=2))
    assert len(worker.index) == 0


def test_removals_apply_in_order_with_the_stores_between_them(worker):
    worker.send(stored([1, 2, 3], TOKENS))
    worker.send(removed([3]), removed([2]), stored([2], TOKENS[4:8], parent=1), removed([9]))
    assert (worker.blocks(TOKENS), worker.cache.confirmed_blocks) == (2, 2)


@pytest.mark.parametrize("token", [-1, 2**32, 0.5, "a", None, [1]])
def test_a_token_that_is_no_id_makes_the_batch_unreadable(worker, token):
    worker.send(stored([1], [1, 2, 3, token]))
    assert (worker.follower.counts["unreadable"], len(worker.index)) == (1, 0)
