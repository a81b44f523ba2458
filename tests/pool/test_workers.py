"""Real vLLM workers on a real store: what they share, and how they ride out its faults."""

import random

import msgspec
import pytest
import zmq

from tests.pool.talk import (
    BLOCK,
    BLOCKS,
    CACHED,
    Conversation,
    ask,
    gauge,
    new_prompt,
    wait_until_up,
    worker,
)
from tests.support.pool import MIB, metric, wait_for
from tests.support.vllm import running

pytestmark = pytest.mark.pool


@pytest.fixture(scope="module", autouse=True)
def _no_hash_seed():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONHASHSEED", raising=False)
        yield


@pytest.fixture(scope="module")
def writer_and_reader(store):
    """Both start while the store is down, and one finds its URL in the environment."""
    store.kill()
    workers = [worker(store.url), worker(None, env={"WARMROUTE_POOL_URL": store.url})]
    with running(workers):
        assert not any(gauge(worker, "up") for worker in workers)
        store.start()
        yield workers


@pytest.fixture
def pair(store, writer_and_reader):
    wait_until_up(*writer_and_reader)
    yield writer_and_reader
    store.client.config_set("maxmemory", 1024 * MIB, "maxmemory-policy", "volatile-ttl")


def test_two_workers_share_with_no_hash_seed_set(store, pair):
    writer, reader = pair
    talk = Conversation(store, writer)
    read = metric(reader, "kv_offload_tiering_read_bytes_total")
    talk.assert_loads(store, reader)
    block_bytes = sum(map(store.client.strlen, store.client.keys(min(talk.blocks) + b":[0-9]*")))
    read = metric(reader, "kv_offload_tiering_read_bytes_total") - read
    assert read == BLOCKS * block_bytes
    assert metric(reader, "kv_offload_tiering_read_time_total") > 0
    assert gauge(reader, "capacity_tokens") == 1024 * MIB * BLOCK // block_bytes
    assert gauge(writer, "id") == gauge(reader, "id") > 0
    assert gauge(writer, "epoch") == gauge(reader, "epoch") > 0


@pytest.mark.parametrize("fault", ["flush", "restart"])
def test_an_emptied_store_is_refilled_from_the_device(store, pair, fault):
    writer, reader = pair
    talk, epoch = Conversation(store, writer), gauge(reader, "epoch")
    getattr(store, fault)()
    wait_for(lambda: gauge(reader, "epoch") != epoch)  # Though the engine is idle.
    wait_until_up(writer, reader)
    assert ask(reader, talk.prompt, max_offload_tokens=0) == talk.computed
    assert not store.blocks()
    assert ask(writer, talk.prompt) == talk.loaded
    talk.assert_loads(store, reader)


def test_blocks_are_announced_when_written_and_when_found_there(store, pair):
    def announced(events):
        tokens = []
        while len(tokens) < CACHED:
            for event in msgspec.msgpack.decode(events.recv_multipart()[-1])[1]:
                if event.get("medium") == "STORAGE":
                    tokens += event["token_ids"]
        return tokens

    before, prompt = store.blocks(), new_prompt()
    for subject in pair:
        with zmq.Context() as context, context.socket(zmq.SUB) as events:
            events.rcvtimeo = 60_000
            events.subscribe(b"")
            events.connect(subject.events_endpoint)
            while not events.poll(200):  # What is sent before the subscription arrives is lost.
                ask(subject, new_prompt()[: BLOCK + 1], max_offload_tokens=0)
            for _ in range(2):  # Marked blocks are announced on every use.
                ask(subject, prompt, warmroute_retain=[[CACHED, 60]])
                assert announced(events) == prompt[:CACHED]
                assert len(store.blocks() - before) == BLOCKS


def test_a_corrupted_store(store, pair):
    writer, reader = pair
    talk, corrupt = Conversation(store, writer), gauge(reader, "corrupt_blocks_total")
    for name in talk.blocks:
        store.client.setrange(name + b":0", 1000, random.randbytes(64))
    assert ask(reader, talk.prompt) == talk.computed
    wait_for(lambda: gauge(reader, "corrupt_blocks_total") == corrupt + BLOCKS)
    talk.assert_loads(store, reader)


def test_a_frozen_store(store, pair):
    writer, reader = pair
    talk = Conversation(store, writer)
    with store.frozen():
        assert ask(reader, talk.prompt) == talk.computed
        assert ask(writer, talk.prompt) == talk.loaded
        wait_for(lambda: not gauge(reader, "up"))
    wait_until_up(writer, reader)
    talk.assert_loads(store, reader)


def test_a_dead_store(store, pair):
    writer, reader = pair
    talk = Conversation(store, writer)
    store.kill()
    assert ask(reader, talk.prompt) == talk.computed
    store.start()
    wait_for(lambda: ask(writer, talk.prompt) == talk.loaded and talk.blocks <= store.blocks())
    wait_until_up(reader)
    talk.assert_loads(store, reader)


def test_a_full_store_that_refuses_writes(store, pair):
    writer, reader = pair
    talk, prompt = Conversation(store, writer), new_prompt()
    dropped = gauge(writer, "dropped_blocks_total")
    store.client.config_set("maxmemory-policy", "noeviction", "maxmemory", MIB)
    computed = ask(writer, prompt)
    wait_for(lambda: gauge(writer, "dropped_blocks_total") >= dropped + BLOCKS)
    assert ask(reader, prompt) == computed
    talk.assert_loads(store, reader)
    store.client.config_set("maxmemory", 1024 * MIB)
    Conversation(store, writer).assert_loads(store, reader)


def test_a_marked_prefix_survives_pressure_that_evicts_others(store, pair):
    writer, reader = pair
    store.flush()
    marked = Conversation(store, writer)
    one_prompt = sum(map(store.client.memory_usage, store.client.keys()))
    # The mark arrives on a full hit of the device's cache, after the store has lost the blocks.
    store.flush()
    ask(writer, marked.prompt, warmroute_retain=[[CACHED, 1800]])
    wait_for(lambda: marked.blocks <= store.blocks() and gauge(reader, "retained_bytes"))
    plain = Conversation(store, writer)
    store.client.config_set("maxmemory", store.client.info()["used_memory"] + 3 * one_prompt)
    wait_for(lambda: ask(writer, new_prompt()) and not plain.blocks & store.blocks(), 120)
    assert ask(reader, plain.prompt) == plain.computed
    marked.assert_loads(store, reader)


def test_reuse_from_the_device_extends_a_mark(store, pair):
    writer, _ = pair
    talk = Conversation(store, writer, warmroute_retain=[[2 * BLOCK + 5, 1800]])

    def expiries():
        return sorted(store.client.expiretime(name + b":0") for name in talk.blocks)

    before = expiries()
    assert [when - before[0] > 1700 for when in before] == [False, False, True, True]
    wait_for(lambda: ask(writer, talk.prompt) and expiries()[2] > before[3] + 1)


@pytest.mark.parametrize("field", ["soon", [[128]], [[-1, 60]], {"128": 60}])
def test_a_malformed_mark_is_ignored_and_counted(pair, field):
    writer, _ = pair
    invalid = gauge(writer, "retention_invalid_total")
    ask(writer, [1, 2, 3], warmroute_retain=field)
    wait_for(lambda: gauge(writer, "retention_invalid_total") == invalid + 1)
