"""A task that talks to Redis must end at whatever step it is cancelled.

A restarted worker is only taken back once the task that kept its record has ended.
"""

import asyncio
from unittest.mock import Mock

import pytest

from tests.support.events import Followed
from tests.support.pool import valkey
from warmroute.index.record import WorkerRecord
from warmroute.index.urls import client_for
from warmroute.replicas.exchange import Exchange
from warmroute.replicas.news import News


def exchange(redis):
    return Exchange(redis, Mock(news=lambda _: News("one", {}, 0, {}, [])))


WORK = {
    "record": lambda redis: WorkerRecord(redis, "w", 1.0, Followed().follower).keep(),
    "speak": lambda redis: exchange(redis)._speak(),
    "listen": lambda redis: exchange(redis)._listen(),
}


@pytest.mark.parametrize("work", WORK)
async def test_a_cancellation_is_never_lost(work):
    with valkey() as store:
        async with client_for(store.url) as redis:
            for steps in range(1, 9):
                await redis.ping()
                task = asyncio.create_task(WORK[work](redis))
                for _ in range(steps):
                    await asyncio.sleep(0)
                task.cancel()
                await asyncio.wait([task], timeout=15)
                assert not task.cancel(), f"still running when cancelled after {steps} steps"
