from dataclasses import replace
from random import Random

import pytest

from warmroute.scheduling.request import Usage
from warmroute_bench.baselines import BASELINES
from warmroute_bench.engine import Medium, Removed, Stored
from warmroute_bench.profiles import PROFILES
from warmroute_bench.sim.routing import Call
from warmroute_bench.sim.setup import Setup

SETUP = Setup(replace(PROFILES["8b-h200"], capacity_tokens=6400), workers=2, block_size=64)


def rule(name, **changes):
    return BASELINES[name](replace(SETUP, **changes), Random(0), None)


def keys(family, blocks):
    return [family * 10**6 + block for block in range(blocks)]


def send(router, family, blocks, now=0.0):
    router.submit(call := Call(keys(family, blocks), blocks * 64, str(family)), now)
    return call


def finish(router, call, now=0.0):
    router.first_token(call, now)
    router.release(call, Usage(call.tokens, 0, 0), now)
    return call


def test_session_hash_sticks_and_spreads():
    router = rule("session-hash")
    workers = [send(router, family, 1).worker for family in range(200)]
    assert workers == [send(router, family, 2).worker for family in range(200)]
    assert 70 < sum(workers) < 130


def test_sglang_follows_what_it_sent_until_the_gap_passes_64():
    router = rule("sglang")
    workers = [send(router, 0, 10).worker for _ in range(66)]
    assert set(workers[:65]) == {1 - workers[65]}


@pytest.mark.parametrize("name", ["llm-d", "dynamo", "lmetric"])
def test_event_fed_rules_follow_stores_removals_and_the_host_tier(name):
    router = rule(name)
    router.cache_event(0, Stored(None, 0, keys(0, 100), Medium.HOST))
    router.cache_event(1, Stored(None, 0, keys(0, 100)))
    assert finish(router, send(router, 0, 100)).worker == 1
    router.cache_event(1, Removed(keys(0, 100)[50:]))
    assert finish(router, send(router, 0, 100)).worker == 0


@pytest.mark.parametrize(("backlog_blocks", "stays"), [(10_000, True), (20_000, False)])
def test_llm_d_leaves_a_warm_worker_that_is_18_seconds_behind(backlog_blocks, stays):
    router = rule("llm-d")
    busy = send(router, 1, backlog_blocks).worker
    router.cache_event(busy, Stored(None, 0, keys(0, 100)))
    assert (send(router, 0, 100).worker == busy) == stays


def test_thunderagent_pauses_the_smallest_and_holds_no_longer_than_asked():
    router = rule("thunderagent", workers=1, max_hold=20)
    for family, blocks in [(0, 20), (1, 60), (1, 78)]:
        finish(router, send(router, family, blocks))
    router.admit(5.0)
    assert send(router, 1, 79, now=6.0).worker == 0
    small = send(router, 0, 21, now=6.0)
    assert (small.worker, router.admit(25.0), router.admit(26.0)) == (None, [], [small])


def test_thunderagent_resumes_when_a_conversation_ends():
    router = rule("thunderagent", workers=1)
    finish(router, send(router, 0, 70))
    second = send(router, 1, 70)
    assert router.admit(5.0) == []
    router.end_session("0")
    assert router.admit(10.0) == [second]
