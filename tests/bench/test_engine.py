import math
from collections import Counter
from random import Random

import pytest

from warmroute_bench.engine import Cleared, Engine, Removed, Request, Stored
from warmroute_bench.profiles import PROFILES

BLOCK = 16
H200 = PROFILES["8b-h200"]


def engine_of(blocks=1000, **options):
    return Engine(H200, block_size=BLOCK, capacity_tokens=(blocks + 1) * BLOCK, **options)


def add(engine, prompt, output=1, family=0):
    keys = [family * 10**6 + block for block in range((prompt + output) // BLOCK)]
    engine.add(request := Request(keys, prompt, output))
    return request


def drain(engine, until=0.0):
    steps, now = [], 0.0
    while step := engine.start_step(now, until):
        engine.end_step(step)
        steps.append(step)
        now = step.end
        leases = [request.lease for request in engine.running]
        runs = {run for lease in leases for run in lease.runs}
        used = sum(len(run.keys) for run in runs) + sum(x.blocks - x.keyed for x in leases)
        assert engine.cache.free + used == engine.cache.total
    assert not engine.running and not engine.waiting
    return steps


def test_step_times_follow_the_profile():
    engine = engine_of()
    request = add(engine, 1000, output=2)
    prefill, decode = drain(engine)
    assert prefill.end * 1000 == pytest.approx(18 + 0.0147 * 1000 + 8.6e-7 * 1000 * 500)
    assert request.first_token_at == prefill.end
    assert decode.end - decode.start == pytest.approx(4.7e-3 + 33e-9 * 1000)


def test_prefill_is_chunked_and_decoding_goes_first():
    engine = engine_of(token_budget=100)
    add(engine, 40, output=3)
    add(engine, 300, family=1)
    assert [step.prefill_tokens for step in drain(engine)] == [100, 99, 99, 42]


def test_requests_of_one_step_share_a_prefix():
    engine = engine_of()
    requests = [add(engine, 5 * BLOCK + 1) for _ in range(3)]
    assert len(drain(engine)) == 1
    assert [request.cached_tokens for request in requests] == [0, 5 * BLOCK, 5 * BLOCK]


@pytest.mark.parametrize("limit", [{"max_running": 1}, {"blocks": 10, "token_budget": 100}])
def test_a_request_waits_for_a_slot_and_for_room_for_its_whole_prompt(limit):
    engine = engine_of(**limit)
    first, second = add(engine, 85, output=5), add(engine, 85, family=1)
    assert [step.sampled for step in drain(engine)] == [[first]] * 5 + [[second]]


def test_the_newest_request_is_preempted_and_computed_again():
    engine = engine_of(blocks=10)
    requests = [add(engine, 60, output=80, family=family) for family in range(2)]
    steps = drain(engine)
    assert engine.totals.preemptions == 1
    assert engine.totals.prefill_tokens > 120
    assert steps[-1].sampled == [requests[1]]
    assert [(r.generated, r.cached_tokens) for r in requests] == [(80, 0), (80, 0)]


def test_abort_during_a_step_and_while_waiting():
    engine = engine_of(max_running=1)
    running, waiting = add(engine, 40), add(engine, 40, family=1)
    step = engine.start_step(0.0)
    for request in (running, waiting, running):
        engine.abort(request)
    assert engine.end_step(step) == []
    assert (engine.cache.used, engine.totals.aborted, running.generated) == (0, 2, 0)
    assert len(engine.cache.contents()) == 2


def test_reset_fails_while_busy_and_reports_with_the_next_step():
    engine = engine_of()
    add(engine, 40)
    step = engine.start_step(0.0)
    assert not engine.reset_cache()
    engine.end_step(step)
    assert engine.reset_cache()
    again = add(engine, 40)
    assert drain(engine)[0].events == [Cleared(), Stored(again, 0, [0, 1])]


def test_without_prefix_caching_nothing_is_kept():
    engine = engine_of(prefix_caching=False)
    requests = [add(engine, 100) for _ in range(2)]
    assert not any(step.events for step in drain(engine))
    assert [request.cached_tokens for request in requests] == [0, 0]


def test_a_request_that_can_never_fit_is_refused():
    with pytest.raises(ValueError, match="cannot fit"):
        add(engine_of(blocks=2), 2 * BLOCK)


def test_merged_steps_stop_once_the_given_time_has_passed():
    engine = engine_of()
    add(engine, 100, output=1001)
    assert engine.quiet_time() == 0
    engine.end_step(engine.start_step(0.0))
    assert engine.quiet_time() == H200.decode_time(1, 100, 1000)
    step = engine.start_step(0.0, until=1.0)
    assert H200.decode_time(1, 100, step.repeats - 1) < 1.0 <= step.end


@pytest.mark.parametrize("seed", range(20))
def test_merged_steps_match_single_steps_and_events_match_the_cache(seed):
    def run(until):
        rng = Random(seed)
        engine = engine_of(blocks=60, token_budget=128)
        requests = [
            add(engine, rng.randint(1, 400), rng.randint(1, 300), family=rng.randrange(12))
            for _ in range(25)
        ]
        for number, request in enumerate(requests, 1):  # No reply is another request's prompt.
            for block in range(request.prompt_tokens // BLOCK, len(request.keys)):
                request.keys[block] += number * 10**9
        steps = drain(engine, until)
        copies = Counter()
        for event in (event for step in steps for event in step.events):
            (copies.subtract if isinstance(event, Removed) else copies.update)(event.keys)
            assert all(copies[key] >= 0 for key in event.keys)
        assert sorted(copies.elements()) == sorted(engine.cache.contents())
        assert all(request.finished for request in requests)
        times = [request.first_token_at for request in requests]
        return len(steps), [*times, steps[-1].end, engine.totals.preemptions]

    (single_count, single), (merged_count, merged) = run(0.0), run(math.inf)
    assert merged == pytest.approx(single)
    assert merged_count < single_count / 4
