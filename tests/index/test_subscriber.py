"""Sequence faults, on real ZMQ sockets with a publisher that the test controls."""

import asyncio
import socket
from contextlib import asynccontextmanager, closing

import pytest
import zmq
import zmq.asyncio

from tests.support.cluster import until
from tests.support.events import Followed, batch, removed, stored
from warmroute.index import subscriber as subscriber_module
from warmroute.index.sockets import EventSockets, EventSource
from warmroute.index.subscriber import Subscriber

A, B, C = range(0, 4), range(100, 104), range(200, 204)


class Publisher:
    def __init__(self, context, replay=True, connect_to=None, topic="kv"):
        self.history = []
        self.skip_once = set()
        self.topic = topic.encode()
        self.pub = context.socket(zmq.XPUB)
        if connect_to:
            self.pub.connect(connect_to)
        endpoint = connect_to or f"tcp://*:{self.pub.bind_to_random_port('tcp://127.0.0.1')}"
        self.router = context.socket(zmq.ROUTER)
        port = self.router.bind_to_random_port("tcp://127.0.0.1")
        self.source = EventSource(
            "127.0.0.1", endpoint, f"tcp://*:{port}" if replay else None, topic
        )

    async def send(self, sequence, *events, lose=False, timestamp=0.5):
        self.history.append(sent := batch(sequence, *events, timestamp=timestamp))
        if not lose:
            await self.pub.send_multipart([self.topic, sequence.to_bytes(8), sent.payload])

    async def serve_replay(self):
        while True:
            client, _, start = await self.router.recv_multipart()
            skip, self.skip_once = self.skip_once, set()
            for sequence, payload in list(self.history):
                if sequence >= int.from_bytes(start) and sequence not in skip:
                    frames = [client, b"", self.topic, sequence.to_bytes(8), payload]
                    await self.router.send_multipart(frames)
            await self.router.send_multipart([client, b"", b"", b"\xff" * 8, b""])


@pytest.fixture
async def context():
    context = zmq.asyncio.Context()
    yield context
    context.destroy(linger=0)


@pytest.fixture
async def sockets():
    with closing(EventSockets()) as sockets:
        yield sockets


@asynccontextmanager
async def following(publisher, sockets):
    worker = Followed()
    subscriber = Subscriber(worker.follower, sockets, publisher.source)
    tasks = [asyncio.create_task(subscriber.run()), asyncio.create_task(publisher.serve_replay())]
    await subscriber.caught_up.wait()
    await publisher.pub.recv()
    try:
        yield worker
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def test_batches_sent_before_the_subscription_are_replayed(context, sockets):
    publisher = Publisher(context)
    await publisher.send(0, stored([1], A))
    async with following(publisher, sockets) as worker:
        assert worker.blocks(A) == 1


async def test_a_hole_in_a_replay_is_asked_for_again(context, sockets):
    publisher = Publisher(context)
    for sequence, event in enumerate([stored([1], A), removed([1]), stored([2], B)]):
        await publisher.send(sequence, event)
    publisher.skip_once = {1}
    async with following(publisher, sockets) as worker:
        assert (worker.blocks(A), worker.blocks(B)) == (0, 1)


@pytest.mark.parametrize("replay", [True, False])
async def test_a_lost_removal_is_replayed_or_the_worker_distrusted(context, sockets, replay):
    publisher = Publisher(context, replay)
    async with following(publisher, sockets) as worker:
        await publisher.send(0, stored([1], A))
        await publisher.send(1, stored([2], B))
        await publisher.send(2, removed([1]), lose=True)
        await publisher.send(3, stored([3], C))
        await until(lambda: worker.blocks(C))
        assert (worker.blocks(A), worker.blocks(B)) == (0, replay)


async def test_a_replayed_batch_is_not_applied_again_when_it_arrives_live(context, sockets):
    publisher = Publisher(context)
    async with following(publisher, sockets) as worker:
        await publisher.send(0, stored([2], B), lose=True)
        for sequence in range(1, 20):
            await publisher.send(sequence, stored([1], A))
        await until(lambda: worker.blocks(A))
        await publisher.send(20, removed([1] * 19), stored([3], C))
        await until(lambda: worker.blocks(C))
        assert (worker.blocks(A), worker.blocks(B)) == (0, 1)
        assert worker.follower.counts["resets"] == 0


async def test_the_loss_of_the_last_batch_is_noticed(context, sockets):
    publisher = Publisher(context)
    await publisher.send(0, stored([1], A))
    async with following(publisher, sockets) as worker:
        await publisher.send(1, removed([1]), lose=True)
        await until(lambda: not worker.blocks(A))


async def test_a_gap_beyond_the_replay_buffer_drops_what_came_before(context, sockets):
    publisher = Publisher(context)
    await publisher.send(0, stored([1], A))
    async with following(publisher, sockets) as worker:
        publisher.history.clear()
        await publisher.send(7, stored([2], B), lose=True)
        await publisher.send(8, stored([3], C))
        await until(lambda: worker.blocks(C))
        assert (worker.blocks(A), worker.blocks(B)) == (0, 1)


@pytest.mark.parametrize("replay", [True, False])
async def test_a_sequence_that_returns_to_zero_is_a_restart(context, sockets, replay):
    publisher = Publisher(context, replay)
    async with following(publisher, sockets) as worker:
        await publisher.send(50, stored([1], A))
        await until(lambda: worker.blocks(A))
        publisher.history.clear()
        await publisher.send(0, stored([2], B))
        await until(lambda: worker.blocks(B))
        assert worker.blocks(A) == 0


async def test_a_restarted_engine_that_has_overtaken_the_old_sequence_is_noticed(context, sockets):
    publisher = Publisher(context)
    await publisher.send(0, stored([1], A))
    async with following(publisher, sockets) as worker:
        publisher.history.clear()
        await publisher.send(0, stored([2], B), lose=True, timestamp=9.5)
        await publisher.send(1, lose=True)
        await publisher.send(2, stored([3], C))
        await until(lambda: worker.blocks(C))
        assert (worker.blocks(A), worker.blocks(B)) == (0, 1)


async def test_workers_that_connect_to_one_address_are_told_apart_by_topic(context, sockets):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"tcp://localhost:{probe.getsockname()[1]}"
    one, two = (Publisher(context, False, address, topic) for topic in ("kv@1", "kv@10"))
    async with following(one, sockets) as first, following(two, sockets) as second:
        await one.send(0, stored([1], A))
        await two.send(0, stored([1], B))
        await until(lambda: first.blocks(A) and second.blocks(B))
        assert first.blocks(B) == second.blocks(A) == 0


async def test_a_loss_after_a_long_silence_is_noticed_too(context, sockets, monkeypatch):
    monkeypatch.setattr(subscriber_module, "_QUIET_SECONDS", 0.02)
    publisher = Publisher(context)
    await publisher.send(0, stored([1], A))
    async with following(publisher, sockets) as worker:
        await asyncio.sleep(0.2)
        await publisher.send(1, removed([1]), lose=True)
        await until(lambda: not worker.blocks(A))


async def test_a_flood_arrives_whole_and_so_does_a_lone_batch_after_it(context, sockets):
    publisher = Publisher(context, replay=False)
    async with following(publisher, sockets) as worker:
        for sequence in range(600):
            await publisher.send(sequence, stored([sequence], [sequence] * 4))
            await asyncio.sleep(0.001 if sequence % 10 == 0 else 0)
        await until(lambda: worker.cache.confirmed_blocks == 600)
        await asyncio.sleep(1)
        await publisher.send(600, removed([0]))
        await until(lambda: worker.cache.confirmed_blocks == 599)
