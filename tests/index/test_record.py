"""The record, on a real Valkey."""

import asyncio

import pytest

from tests.support.events import Followed, removed, stored
from warmroute.index.record import WorkerRecord
from warmroute.index.server import connect
from warmroute.prompt.keys import pack_tokens

URL = "http://worker:8000"
A, B = range(70_000, 70_012), range(100, 112)


@pytest.fixture
async def redis():
    async with connect(None) as redis:
        yield redis


def recorded(redis, started=1.5):
    worker = Followed()
    return worker, WorkerRecord(redis, URL, started, worker.follower)


async def restored(redis, started=1.5):
    worker, record = recorded(redis, started)
    await record.load()
    return worker


async def test_a_new_router_learns_blocks_copies_and_position(redis):
    worker, record = recorded(redis)
    worker.send(stored([1, 2, 2**64 - 1], A), stored([1], A[:4]))
    await record.flush()
    worker.send(stored([4, 5, 6], B), removed([6]))
    await record.flush()

    second = await restored(redis)
    assert (second.blocks(A), second.blocks(B)) == (3, 2)
    assert second.follower.position == worker.follower.position
    second.send(removed([1]), stored([7], B[8:], parent=5))
    assert (second.blocks(A), second.blocks(B)) == (3, 3)


async def test_the_record_of_an_earlier_engine_is_ignored(redis):
    worker, record = recorded(redis)
    worker.send(stored([1, 2, 3], A))
    await record.flush()
    assert (await restored(redis, started=99.5)).blocks(A) == 0


async def test_a_clear_reaches_the_record(redis):
    worker, record = recorded(redis)
    worker.send(stored([1, 2, 3], A))
    await record.flush()
    worker.send({"type": "AllBlocksCleared"})
    await record.flush()
    assert (await restored(redis)).blocks(A) == 0


async def test_the_record_holds_no_token_ids_and_expires(redis):
    worker, record = recorded(redis)
    worker.send(stored([1, 2, 3], A))
    await record.flush()
    (key,) = await redis.keys("*:blocks")
    assert pack_tokens(A[:1]) not in b"".join(await redis.lrange(key, 0, -1))
    assert all([await redis.ttl(key) > 0 for key in await redis.keys()])


async def test_churn_does_not_grow_the_record(redis):
    worker, record = recorded(redis)
    for turn in range(300):
        hashes = list(range(turn * 100, turn * 100 + 100))
        worker.send(
            stored(hashes, range(turn, turn + 400)), removed([h - 100 for h in hashes if turn])
        )
        await record.flush()
    (key,) = await redis.keys("*:blocks")
    assert sum(map(len, await redis.lrange(key, 0, -1))) < 100_000
    assert list((await restored(redis)).cache.snapshot()) == list(worker.cache.snapshot())


async def test_events_during_a_long_snapshot_reach_the_record_once(redis):
    worker, record = recorded(redis)
    worker.send(*(stored([n], [n] * 4) for n in range(1000)))
    writing, sent = asyncio.create_task(record.flush()), 0
    while not writing.done() and sent < 900:
        worker.send(removed([sent]), stored([5000 + sent], [5000 + sent] * 4))
        sent += 1
        await asyncio.sleep(0)
    await writing
    await record.flush()
    second = await restored(redis)
    second.send(removed([5000 + n for n in range(sent)]))
    assert second.cache.confirmed_blocks == 1000 - sent


async def test_only_the_lease_holder_writes(redis):
    (worker, record), (rival, rival_record) = recorded(redis), recorded(redis)
    worker.send(stored([1, 2, 3], A))
    rival.send(stored([4, 5, 6], B))
    await record.flush()
    await rival_record.flush()
    third = await restored(redis)
    assert (third.blocks(A), third.blocks(B)) == (3, 0)


async def test_a_flushed_server_gets_a_whole_record_again(redis):
    worker, record = recorded(redis)
    worker.send(stored([1, 2, 3], A))
    await record.flush()
    await redis.flushall()
    worker.send(stored([4, 5, 6], B))
    await record.flush()
    await record.flush()
    second = await restored(redis)
    assert (second.blocks(A), second.blocks(B)) == (3, 3)


async def test_a_damaged_record_is_ignored(redis):
    worker, record = recorded(redis)
    worker.send(stored([1, 2, 3], A))
    await record.flush()
    await redis.rpush(*await redis.keys("*:blocks"), b"damaged")
    assert (await restored(redis)).blocks(A) == 0


async def test_branches_and_host_memory_come_back_from_a_snapshot_and_from_changes(redis):
    worker, record = recorded(redis)
    other = [*A[:4], *B]

    def on_host(hashes):
        return stored(hashes, [], medium="CPU")

    worker.send(stored([1, 2, 3], A), on_host([1, 2, 3]), removed([3]))
    await record.flush()
    worker.send(stored([4, 5, 6], B, parent=1), on_host([5, 6]), removed([6, 5]))
    for _ in ("changes", "snapshot"):
        await record.flush()
        second = await restored(redis)
        matches = [second.match([*tokens, 0]) for tokens in (A, other)]
        assert [(match.blocks, match.host_tokens) for match in matches] == [(2, 12), (2, 16)]
        worker.follower.journal = None
