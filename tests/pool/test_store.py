"""The store layer against real Valkey servers, without vLLM."""

import logging
import random
import shutil
import subprocess
import time
from contextlib import ExitStack

import pytest

from tests.support.pool import MIB, valkey, valkey_cluster, wait_for
from tests.support.vllm import free_port
from warmroute_pool import monitor, wire
from warmroute_pool.blocks import PART_BYTES, Layout
from warmroute_pool.options import read_options
from warmroute_pool.pool import Block, Pool

HOUR = 3_600_000


@pytest.fixture(autouse=True)
def _probe_often(monkeypatch):
    monkeypatch.setattr(monitor, "PROBE_SECONDS", 0.05)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def store(stack):
    return stack.enter_context(valkey())


@pytest.fixture(params=[valkey, valkey_cluster])
def any_store(request, stack):
    return stack.enter_context(request.param())


@pytest.fixture
def connect(stack):
    def connect(url, size=2 * MIB, namespace="model", **options):
        options = read_options({"url": url, "timeout_seconds": 20, **options})
        worker = Worker(options, Layout(namespace, size))
        stack.callback(worker.close)
        return worker

    return connect


class Worker(Pool):
    """A pool whose prompts are named, with each block's content following from its key."""

    def keys(self, prompt, count):
        return [f"{prompt}-{n}".encode() for n in range(count)]

    def name(self, prompt, n):
        return self._layout.name(self.keys(prompt, n + 1)[n])

    def content(self, key):
        return random.Random(key).randbytes(self._layout.block_bytes)

    def put(self, prompt, count, retention=0):
        blocks = [
            Block(key, memoryview(self.content(key)), (n + 1) * 128, retention)
            for n, key in enumerate(self.keys(prompt, count))
        ]
        return self.save(blocks).result()

    def get(self, prompt, count):
        """The numbers of the blocks that loaded, having checked every byte of them."""
        size = self._layout.block_bytes
        blocks = [Block(key, memoryview(bytearray(size))) for key in self.keys(prompt, count)]
        loaded = self.load(blocks).result().keys
        assert all(b.row.obj == self.content(b.key) for b in blocks if b.key in loaded)
        return [n for n, block in enumerate(blocks) if block.key in loaded]

    def has(self, prompt, count):
        return self.find(self.keys(prompt, count))

    def skip(self, seconds):
        """Move the worker's view of the store's clock forward."""
        now = self.monitor.now
        self.monitor.now = lambda: now() + seconds * 1000


def expiry(store, worker, prompt, n):
    return store.client.pexpiretime(worker.name(prompt, n) + b":0")


def test_one_worker_loads_what_another_saved(any_store, connect):
    first, second = connect(any_store.url), connect(any_store.url)
    assert second.has("a", 12) == [False] * 12
    saved = first.put("a", 10)
    assert (saved.complete, saved.moved_bytes) == (True, 20 * MIB)
    assert second.has("a", 12) == [True] * 10 + [False] * 2
    assert second.get("a", 12) == list(range(10))
    assert (first.id, first.monitor.epoch) == (second.id, second.monitor.epoch)
    assert 0 < first.id < 2**48
    assert not first.counters.take() + second.counters.take()


@pytest.mark.parametrize("size", [1, 4096, PART_BYTES, PART_BYTES + 1, 8 * MIB])
def test_any_block_size(store, connect, size):
    worker = connect(store.url, size)
    worker.put("a", 3)
    assert worker.get("a", 3) == [0, 1, 2]


def test_more_blocks_than_one_batch(store, connect):
    worker = connect(store.url, 64, threads=1)
    assert len(worker.put("a", 1300).keys) == 1300
    assert all(worker.has("a", 1300))
    assert len(worker.get("a", 1300)) == 1300


def test_blocks_take_little_more_memory_than_their_size(store, connect):
    connect(store.url, 8 * MIB).put("a", 8)
    used = sum(map(store.client.memory_usage, store.client.keys()))
    assert 64 * MIB < used < 65 * MIB


def test_namespaces_share_nothing(store, connect):
    first, second = connect(store.url), connect(store.url, namespace="other")
    first.put("a", 2)
    assert (second.has("a", 2), second.get("a", 2)) == ([False, False], [])
    assert first.id != second.id


def test_blocks_already_there_are_reported_but_not_sent(store, connect):
    connect(store.url).put("a", 3)
    saved = connect(store.url).put("a", 4)
    assert (len(saved.keys), saved.moved_bytes) == (4, 2 * MIB)


def swap_in(client, name, other):
    for suffix in (b":sum", b":0", b":1", b":2"):
        client.copy(other + suffix, name + suffix, replace=True)


DAMAGE = {
    "changed byte": lambda client, name, _: client.setrange(name + b":1", 500, b"damage"),
    "truncated": lambda client, name, _: client.set(name + b":0", b"short"),
    "lengthened": lambda client, name, _: client.append(name + b":2", b"more"),
    "wrong type": lambda client, name, _: (
        client.delete(name + b":1"),
        client.lpush(name + b":1", "item"),
    ),
    "another block's value": swap_in,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_block_is_rejected_and_written_again(store, connect, damage):
    worker = connect(store.url)
    worker.put("a", 4)
    DAMAGE[damage](store.client, worker.name("a", 1), worker.name("a", 2))
    assert worker.get("a", 4) == [0, 2, 3]
    assert worker.counters.take() == {"corrupt_blocks": 1}
    worker.put("a", 4)
    assert worker.get("a", 4) == [0, 1, 2, 3]


def test_a_partly_evicted_block_is_a_miss(store, connect):
    worker = connect(store.url)
    worker.put("a", 3)
    store.client.delete(worker.name("a", 1) + b":1")
    assert worker.has("a", 3) == [True, False, True]
    assert worker.put("a", 3).moved_bytes == 2 * MIB
    assert worker.get("a", 3) == [0, 1, 2]


def test_a_flush_in_the_middle_of_a_load(store, connect, monkeypatch):
    worker = connect(store.url, threads=1, timeout_seconds=1)
    wait_for(lambda: worker.put("a", 3).complete)
    frame = wire.frame
    with monkeypatch.context() as patch:
        patch.setattr(wire, "frame", lambda values: (store.flush(), frame(values))[1])
        assert worker.get("a", 3) == []
    wait_for(lambda: worker.put("a", 3).complete and worker.get("a", 3) == [0, 1, 2])


@pytest.mark.parametrize("fault", ["flush", "restart"])
def test_the_epoch_changes_and_blocks_return(store, connect, fault):
    worker = connect(store.url)
    worker.put("a", 3)
    epoch = worker.monitor.epoch
    getattr(store, fault)()
    wait_for(lambda: worker.monitor.up and worker.monitor.epoch != epoch)
    assert worker.put("a", 3).moved_bytes == 6 * MIB


def test_a_flush_is_noticed_before_the_next_probe(store, connect):
    worker = connect(store.url, refresh_seconds=3600)
    worker.monitor.close()
    worker.put("a", 3)
    store.flush()
    assert worker.put("a", 3).moved_bytes == 6 * MIB


def test_a_store_that_is_down_at_start(store, connect):
    store.kill()
    worker = connect(store.url)
    assert (worker.monitor.up, worker.has("a", 1), worker.get("a", 1)) == (False, [False], [])
    assert not worker.put("a", 2).complete
    assert worker.counters.take()["dropped_blocks"] == 2
    store.start()
    wait_for(lambda: worker.monitor.up)
    assert worker.put("a", 2).complete


def test_a_frozen_store_opens_the_breaker(store, connect):
    worker = connect(store.url, timeout_seconds=0.5)
    wait_for(lambda: worker.put("a", 2).complete)
    with store.frozen():
        assert worker.get("a", 2) == []
        assert not worker.monitor.up
        assert worker.has("a", 2) == [False, False]
        assert not worker.put("b", 2).complete
    wait_for(lambda: worker.get("a", 2) == [0, 1])


def test_a_transfer_gives_up_at_its_deadline(store, connect):
    connect(store.url).put("a", 2)
    worker = connect(store.url, transfer_seconds=1e-9)
    assert (worker.get("a", 2), worker.put("b", 2).complete) == ([], False)


def test_losing_a_cluster_node(stack, connect):
    cluster = stack.enter_context(valkey_cluster())
    worker = connect(cluster.url, 4096)
    worker.put("a", 60)
    assert all(node.blocks() for node in cluster.nodes)
    assert worker.monitor.capacity_bytes == 3 * 512 * MIB
    epoch, lost = worker.monitor.epoch, len(cluster.nodes[0].blocks())
    cluster.nodes[0].kill()
    wait_for(lambda: not worker.monitor.up)
    assert worker.get("a", 60) == []
    cluster.nodes[0].start()
    cluster.wait_until_whole()
    wait_for(lambda: worker.monitor.up)
    assert worker.monitor.epoch != epoch
    assert len(worker.get("a", 60)) == 60 - lost
    assert worker.put("a", 60).moved_bytes == lost * 4096


def test_a_store_that_refuses_writes_is_still_read(stack, connect, caplog):
    store = stack.enter_context(valkey(32 * MIB, "--maxmemory-policy", "noeviction"))
    worker = connect(store.url)
    assert "will refuse new blocks" in caplog.text
    worker.put("a", 3)
    store.client.config_set("maxmemory", 4 * MIB)
    assert not worker.put("b", 3, HOUR).complete
    assert worker.counters.take()["dropped_blocks"] == 3
    assert worker.monitor.up
    assert worker.get("a", 3) == [0, 1, 2]


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ((), None),
        (("--maxmemory-policy", "allkeys-lru"), "set maxmemory-policy volatile-ttl"),
        (("--maxmemory-samples", 5), "set maxmemory-samples 64"),
        (("--maxmemory", 0), "no memory limit"),
    ],
)
def test_warnings_about_eviction(stack, connect, caplog, flags, warning):
    connect(stack.enter_context(valkey(64 * MIB, *flags)).url)
    warnings = [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
    assert [warning in text for text in warnings] == ([True] if warning else [])


def test_a_password_works_and_is_never_logged(stack, connect, caplog):
    caplog.set_level(logging.INFO, "vllm")
    store = stack.enter_context(valkey(password="s3cret/word"))
    assert not connect(store.url.replace("//", "//:s3cret@")).monitor.up
    worker = connect(store.url.replace("//", "//:s3cret%2Fword@"))
    worker.put("a", 1)
    assert worker.get("a", 1) == [0]
    assert "is down" in caplog.text and "s3cret" not in caplog.text


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls(stack, connect, tmp_path):
    key, cert, port = tmp_path / "key.pem", tmp_path / "cert.pem", free_port()
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=store -addext"
    subprocess.run(
        [*request.split(), "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert],
        check=True,
        capture_output=True,
    )
    flags = ["--tls-port", port, "--tls-cert-file", cert, "--tls-key-file", key]
    try:
        stack.enter_context(valkey(64 * MIB, *flags, "--tls-auth-clients", "no"))
    except RuntimeError as error:
        if "Bad directive" not in str(error):
            raise
        pytest.skip("this server was built without TLS")
    assert not connect(f"rediss://127.0.0.1:{port}").monitor.up
    worker = connect(f"rediss://127.0.0.1:{port}?ssl_ca_certs={cert}")
    worker.put("a", 3)
    assert worker.get("a", 3) == [0, 1, 2]


def test_a_full_store_evicts_old_prefixes_and_tails_first(stack, connect):
    store = stack.enter_context(valkey(48 * MIB))
    worker = connect(store.url, MIB // 2, refresh_seconds=3600)
    worker.put("old", 10)
    worker.skip(3600)
    for length in range(5, 121, 5):
        worker.put("a", length)
    assert not any(worker.has("old", 10))
    kept = worker.has("a", 120)
    assert all(kept[:40])
    # The store samples keys to evict, so it can overlook a few.
    assert kept[90:].count(False) >= 15


def test_a_prefix_is_refreshed_once_a_window(store, connect):
    worker = connect(store.url, 64, refresh_seconds=3600)
    now = worker.monitor.now()
    worker.monitor.now = lambda: now
    worker.put("a", 50)
    head = expiry(store, worker, "a", 0)
    assert worker.put("a", 51).keys == [b"a-50"]
    worker.skip(3600)
    refreshed = worker.save([Block(key, None, 128) for key in worker.keys("a", 1)]).result()
    assert (refreshed.keys, refreshed.moved_bytes) == ([b"a-0"], 0)
    assert expiry(store, worker, "a", 0) == head + HOUR


def test_a_marked_prefix_outlives_newer_unmarked_ones(stack, connect):
    worker = connect(stack.enter_context(valkey(48 * MIB)).url, MIB // 2)
    worker.put("marked", 20, HOUR)
    worker.put("plain", 20)
    for n in range(12):
        worker.skip(60)
        worker.put(f"later{n}", 15)
    assert worker.get("marked", 20) == list(range(20))
    assert not any(worker.has("plain", 20))


def test_reuse_by_any_worker_restarts_a_lease(store, connect):
    first, second = connect(store.url, 64), connect(store.url, 64)
    first.put("a", 2, HOUR)
    before = expiry(store, first, "a", 1)
    second.skip(1800)
    second.put("a", 3)
    assert expiry(store, first, "a", 1) >= before + HOUR // 2
    assert expiry(store, first, "a", 1) >= expiry(store, first, "a", 2) + HOUR


def test_a_shorter_mark_shortens_nothing(store, connect):
    worker = connect(store.url, 64)
    worker.put("a", 1, HOUR)
    before = expiry(store, worker, "a", 0)
    worker.skip(600)
    worker.put("a", 2, 1000)
    assert expiry(store, worker, "a", 0) >= before + 600_000


def test_workers_share_one_quota_which_ended_leases_return_to(any_store, connect):
    capacity = connect(any_store.url).monitor.capacity_bytes
    share = 11 * MIB / capacity
    first, second = (connect(any_store.url, namespace=n, retention_share=share) for n in "ab")
    first.put("a", 3, HOUR)
    first.put("a", 3, 2 * HOUR)
    assert second.put("b", 4, HOUR).complete
    assert second.counters.take() == {"retention_refused_blocks": 2}
    wait_for(lambda: first.monitor.retained_bytes == 10 * MIB)
    second.skip(3 * 3600)
    wait_for(lambda: first.monitor.retained_bytes == 0)
    second.put("b", 4, HOUR)
    assert not second.counters.take()


def test_unused_blocks_expire(store, connect):
    worker = connect(store.url, 64, ttl_seconds=600)
    worker.put("a", 1)
    assert 0 < expiry(store, worker, "a", 0) / 1000 - time.time() <= 661
