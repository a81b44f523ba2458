"""Batches from another process, through real sockets, into the index and a real Valkey."""

import asyncio
import os
import time
from collections.abc import Sequence
from contextlib import closing
from multiprocessing import get_context
from multiprocessing.connection import Connection

import zmq
from redis.asyncio import Redis

from warmroute.index.follower import Batch, Follower
from warmroute.index.record import WorkerRecord
from warmroute.index.sockets import EventSockets, EventSource
from warmroute.index.subscriber import Subscriber
from warmroute.tasks import stop
from warmroute_bench.overhead.usage import cpu_seconds, family


def _publish(pipe: Connection) -> None:
    with zmq.Context() as context, context.socket(zmq.XPUB) as publisher:
        publisher.setsockopt(zmq.SNDHWM, 0)
        pipe.send(publisher.bind_to_random_port("tcp://127.0.0.1"))
        first, payloads, pause = pipe.recv()
        publisher.recv()
        for sequence, payload in enumerate(payloads, first):
            publisher.send_multipart([b"", sequence.to_bytes(8), payload])
            if pause:
                time.sleep(pause)
        pipe.recv()


async def feed(
    follower: Follower, redis: Redis, payloads: Sequence[bytes], pause: float = 0.0
) -> float:
    """The CPU seconds that they cost this process, with ZMQ's thread, and Valkey."""
    ours = family(os.getpid())
    last, done, apply = follower.next_sequence + len(payloads), asyncio.Event(), follower.apply

    def watch(batch: Batch) -> None:
        apply(batch)
        if follower.next_sequence == last:
            done.set()

    context = get_context("spawn")
    pipe, other_end = context.Pipe()
    (publisher := context.Process(target=_publish, args=(other_end,), daemon=True)).start()
    source = EventSource("127.0.0.1", f"tcp://*:{pipe.recv()}", None, "")
    pipe.send((follower.next_sequence, payloads, pause))
    record = WorkerRecord(redis, "fed", 1.0, follower)
    await record.flush()
    follower.apply = watch  # type: ignore[method-assign]
    with closing(EventSockets()) as sockets:
        before = cpu_seconds(ours)
        tasks = [asyncio.create_task(Subscriber(follower, sockets, source).run())]
        tasks.append(asyncio.create_task(record.keep()))
        await done.wait()
        await record.flush()
        seconds = cpu_seconds(ours) - before
        await stop(tasks)
    del follower.apply
    pipe.send(None)
    publisher.join()
    assert not follower.counts["orphans"] + follower.counts["gaps"] + follower.counts["unreadable"]
    return seconds
