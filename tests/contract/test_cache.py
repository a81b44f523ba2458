"""What is cached, what is evicted, and the events that say so."""

import msgspec
import pytest

from tests.contract.wire import BLOCK, BLOCKS, hashes, of_type, token_ids

STORED, REMOVED = "BlockStored", "BlockRemoved"


def fill(worker, blocks, seed):
    """Use this many blocks at once; all but the last stay cached."""
    worker.complete(token_ids((blocks - 1) * BLOCK + 1, seed))


@pytest.mark.parametrize(
    ("length", "cached"), [(BLOCK, 0), (BLOCK + 1, 1), (2 * BLOCK, 1), (2 * BLOCK + 5, 2)]
)
def test_a_repeat_recomputes_its_last_token(worker, length, cached):
    assert worker.complete(token_ids(length)) == 0
    assert worker.complete(token_ids(length)) == cached * BLOCK


def test_only_leading_blocks_hit(worker):
    prompt = token_ids(3 * BLOCK + 1)
    worker.complete(prompt)
    prompt[BLOCK + 3] = 7
    assert worker.complete(prompt) == BLOCK


def test_wire_format(worker, subscriber):
    prompt = token_ids(2 * BLOCK + 5)
    worker.complete(prompt)
    worker.complete(prompt)  # A hit says nothing.
    (event,) = subscriber.collect()
    blocks = event.pop("block_hashes")
    assert len(set(blocks)) == 2
    assert all(0 <= block < 2**64 for block in blocks)
    assert event == {
        "type": STORED,
        "parent_block_hash": None,
        "token_ids": prompt[: 2 * BLOCK],
        "block_size": BLOCK,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
        "extra_keys": [None, None],
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
    }
    (topic, sequence, payload), (_, following, _) = subscriber.messages
    assert topic.decode() == subscriber.source["topic"]
    assert len(sequence) == 8
    assert int.from_bytes(following) == int.from_bytes(sequence) + 1
    timestamp, _, rank = msgspec.msgpack.decode(payload)
    assert (type(timestamp), rank) == (float, 0)


def test_chunks_and_extensions_chain_to_their_parent(worker, subscriber):
    prompt = token_ids(7 * BLOCK + 1)
    worker.complete(prompt[: 6 * BLOCK + 1])
    worker.complete(prompt)
    events = subscriber.collect()
    assert [len(event["block_hashes"]) for event in events] == [4, 2, 1]
    last_hashes = [event["block_hashes"][-1] for event in events]
    assert [event["parent_block_hash"] for event in events] == [None, *last_hashes[:-1]]
    assert [token for event in events for token in event["token_ids"]] == prompt[:-1]


@pytest.mark.parametrize(("generated", "blocks"), [(4, 0), (5, 1)])
def test_generated_tokens_fill_blocks_except_the_last_one(worker, subscriber, generated, blocks):
    prompt = token_ids(BLOCK - 4)
    worker.complete(prompt, max_tokens=generated)
    starts = [event["token_ids"][:-4] for event in subscriber.collect()]
    assert starts == [prompt] * blocks


def test_each_copy_is_stored_and_removed(worker, subscriber):
    for _ in range(3):
        worker.complete(token_ids(2 * BLOCK))
    fill(worker, BLOCKS - 1, seed=1)
    events = subscriber.collect()
    head, *copies = hashes(STORED, events)[:4]
    assert len(set(copies)) == 1
    assert hashes(REMOVED, events) == [*copies, head]


def test_eviction_takes_the_least_recently_used_tail_first(worker, subscriber):
    first, second = token_ids(3 * BLOCK + 1, seed=1), token_ids(3 * BLOCK + 1, seed=2)
    worker.complete(first)
    worker.complete(second)
    worker.complete(first[: BLOCK + 1])  # Refreshes only the head.
    fill(worker, BLOCKS - 3, seed=3)  # Beside the null block, two are left.
    assert worker.complete(second[: BLOCK + 1]) == BLOCK
    assert worker.complete(first[: BLOCK + 1]) == BLOCK
    events = subscriber.collect()
    _, a2, a3, _, b2, b3 = hashes(STORED, events)[:6]
    assert of_type(REMOVED, events) == [
        {"type": REMOVED, "block_hashes": [block], "medium": "GPU", "group_idx": 0}
        for block in (a3, a2, b3, b2)
    ]


def test_a_step_evicts_before_it_stores(worker, subscriber):
    fill(worker, BLOCKS - 1, seed=1)
    fill(worker, 3, seed=2)
    subscriber.collect()
    batch = msgspec.msgpack.decode(subscriber.messages[-2][-1])[1]
    assert [event["type"] for event in batch] == [REMOVED, REMOVED, STORED]


def test_a_salt_separates_entries_and_marks_the_first_block(worker, subscriber):
    prompt = token_ids(2 * BLOCK + 1)
    worker.complete(prompt)
    assert worker.complete(prompt, cache_salt="tenant", session_id="talk") == 0
    assert worker.complete(prompt, cache_salt="tenant") == 2 * BLOCK
    plain, salted = subscriber.collect()
    assert (salted["extra_keys"], salted["session_id"]) == ([["tenant"], None], "talk")
    assert not set(plain["block_hashes"]) & set(salted["block_hashes"])


def test_a_reset_empties_the_cache_and_hashes_repeat(worker, subscriber):
    worker.complete(token_ids(BLOCK + 1))
    before = subscriber.collect()
    assert worker.complete(token_ids(BLOCK + 1)) == 0
    assert subscriber.collect() == before


def test_replay_repeats_the_live_bytes(worker, subscriber):
    fill(worker, 2, seed=1)
    fill(worker, 2, seed=2)
    subscriber.collect()
    wanted = subscriber.messages[1:]
    first = int.from_bytes(wanted[0][1])
    end = [b"", b"", b"\xff" * 8, b""]
    assert subscriber.replay(first) == [*([b"", *frames] for frames in wanted), end]
    assert subscriber.replay(first + 100) == [end]
