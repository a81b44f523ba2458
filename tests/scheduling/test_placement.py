"""Placement in virtual time. A and B are the first two workers."""

import subprocess
import sys
from collections import Counter
from random import Random

import pytest

from tests.support.virtual import Fleet, text
from warmroute.scheduling.rates import ModelRates, Rates, prefill_work
from warmroute.scheduling.request import Usage


def test_scheduling_imports_no_network_library():
    code = (
        "import sys, warmroute.scheduling.scheduler;"
        "print({'aiohttp', 'redis', 'zmq', 'asyncio'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_worker_with_no_overlap_is_charged_the_whole_prompt():
    fleet, history = Fleet(), text(6400)
    fleet.turn(history, on="A")
    ticket = fleet.start(history + text(64))
    warm, cold = ticket.scores
    assert ticket.target.name == "A"
    assert cold - warm > prefill_work(6400, 0)


def test_a_miss_goes_to_the_idle_worker_whatever_its_cache_holds():
    fleet = Fleet()
    for _ in range(20):
        fleet.turn(text(20_000), on="B")
    fleet.now += 700
    for _ in range(6):
        fleet.decoding(text(500), on="A")
    assert fleet.start(text(3000)).target.name == "B"


def test_sessions_with_one_system_prompt_each_return_home():
    fleet, system = Fleet(), text(8000)
    first, second = system + text(500), system + text(500)
    fleet.turn(first, on="A")
    fleet.turn(second, on="B")
    assert (fleet.turn(second + text(300)), fleet.turn(first + text(300))) == ("B", "A")


def test_a_warm_worker_with_a_long_prefill_queue_loses_to_an_idle_one():
    fleet, history = Fleet(), text(10_000)
    fleet.turn(history, on="A")
    fleet.start(text(100_000), on="A")
    assert fleet.start(history + text(500)).target.name == "B"


def test_a_short_queue_does_not_move_a_long_conversation():
    fleet, history = Fleet(), text(100_000)
    fleet.turn(history, on="A")
    fleet.start(text(20_000), on="A")
    assert fleet.start(history + text(500)).target.name == "A"


def test_a_warm_worker_whose_first_tokens_are_overdue_loses_to_an_idle_one():
    fleet, history = Fleet(), text(10_000)
    fleet.turn(history, on="A")
    fleet.start(text(100), on="A")
    fleet.now += 5
    assert fleet.start(history + text(500)).target.name == "B"


def test_a_long_unstreamed_answer_is_not_taken_for_a_queue():
    fleet, history = Fleet(), text(10_000)
    fleet.turn(history, on="A")
    fleet.start(text(100), on="A", streamed=False)
    fleet.now += 30
    assert fleet.start(history + text(500)).target.name == "A"


def test_a_warm_worker_crowded_with_streams_loses_to_an_idle_one():
    fleet, history = Fleet(), text(4000)
    fleet.turn(history, on="A")
    for _ in range(30):
        fleet.decoding(text(2000), on="A")
    assert fleet.start(history + text(500)).target.name == "B"


def test_siblings_share_a_prefix_that_is_still_being_computed():
    fleet, prefix = Fleet(4), text(8000)
    assert len({fleet.start(prefix + text(50)).target for _ in range(8)}) == 1


def test_single_questions_on_one_document_share_its_worker():
    fleet, document = Fleet(4), text(2000)
    assert len({fleet.turn(document + text(20)) for _ in range(6)}) == 1


def test_sessions_that_outgrow_a_cache_move_once():
    fleet = Fleet(capacity=100_000)
    histories = [text(15_000) for _ in range(5)]
    homes = [[fleet.turn(history, on="A")] for history in histories]
    for _ in range(12):
        for history, visited in zip(histories, homes, strict=True):
            history += text(1000)
            if (worker := fleet.turn(history)) != visited[-1]:
                visited.append(worker)
    assert Counter(map(tuple, homes)) in (
        {("A",): 3, ("A", "B"): 2},
        {("A",): 2, ("A", "B"): 3},
    )


@pytest.mark.parametrize("turn_tokens", [30, 830, 5000])
def test_conversations_that_take_turns_spread_and_stay(turn_tokens):
    fleet, system = Fleet(4), text(8000)
    histories = [system.copy() for _ in range(32)]
    visits = [[] for _ in histories]
    for _ in range(10):
        for number, history in enumerate(histories):
            history += text(turn_tokens)
            ticket = fleet.start(history, opening=number + 1)
            fleet.now += ticket.prefill.expected_wait
            fleet.scheduler.release(ticket, True, None, fleet.now)
            visits[number].append(ticket.target.name)
    assert sum(len(set(visited)) == 1 for visited in visits) == 32
    assert max(Counter(visited[0] for visited in visits).values()) <= 10


def test_rates_are_learned_and_shared_with_workers_not_yet_tried():
    fleet = Fleet()
    for seconds in (10, 10, 500, 10, 10):
        ticket = fleet.start(text(2000), on="A")
        fleet.now += seconds
        fleet.scheduler.first_token(ticket, fleet.now)
        fleet.scheduler.release(ticket, True, Usage(2000, 0, 1), fleet.now)
    assert fleet.start(text(2000), on="B").prefill.expected_wait == pytest.approx(10)


def test_a_clearly_slower_worker_gets_less_of_the_cold_work():
    fleet = Fleet(max_hold=0)
    for name, seconds in [("A", 1.0), ("B", 0.1)] * 15:
        ticket = fleet.start(text(5000), on=name)
        fleet.now += seconds
        fleet.scheduler.first_token(ticket, fleet.now)
        fleet.scheduler.release(ticket, True, Usage(5000, 0, 1), fleet.now)
    placed = Counter(fleet.start(text(5000)).target.name for _ in range(10))
    assert placed["B"] >= 8


def test_a_failed_request_leaves_no_load_and_no_blocks():
    fleet = Fleet(1)
    fleet.scheduler.release(fleet.start(text(5000)), False, None, 0.0)
    load = fleet.targets[0].load
    assert (load.requests, load.tokens, load.resting, load.queue.wait(0.0)) == (0, 0, 0, 0)
    assert len(fleet.scheduler.index) == 0


def test_a_stream_of_any_age_is_released_once_and_load_is_never_negative():
    fleet = Fleet(1)
    ticket = fleet.decoding(text(5000))
    fleet.now += 100_000
    fleet.turn(text(100))
    load = fleet.targets[0].load
    assert load.requests == 1
    fleet.scheduler.release(ticket, True, None, fleet.now)
    fleet.now += 100_000
    fleet.scheduler.release(fleet.start(text(100)), False, None, fleet.now)
    assert (load.requests, load.tokens, load.resting, load.resting_tokens) == (0, 0, 0, 0)


def test_round_robin_rotates_whatever_is_cached():
    fleet, history = Fleet(3, "round-robin"), text(5000)
    assert [fleet.turn(history) for _ in range(7)] == list("ABCABCA")


def test_least_requests_fills_evenly():
    fleet, history = Fleet(3, "least-requests"), text(5000)
    assert Counter(fleet.start(history).target.name for _ in range(9)) == {"A": 3, "B": 3, "C": 3}


def test_twins_with_one_prompt_leave_one_resting_conversation():
    fleet, history = Fleet(1), text(1000)
    for ticket in [fleet.start(history) for _ in range(5)]:
        fleet.scheduler.release(ticket, True, None, 0.0)
    assert fleet.targets[0].load.resting == 1


def test_a_few_conversations_spread_when_they_bring_as_much_as_they_share():
    fleet, system = Fleet(4), text(2000)
    assert len({fleet.turn(system + text(800)) for _ in range(8)}) >= 3


def test_a_placement_hint_gathers_cold_requests():
    fleet = Fleet(4)
    tickets = [fleet.start(text(300), hint=7) for _ in range(6)]
    assert len({ticket.target for ticket in tickets}) == 1


def test_a_worker_whose_running_requests_fill_its_memory_loses_despite_a_hit():
    fleet, document = Fleet(capacity=100_000), text(3000)
    fleet.turn(document, on="A")
    for _ in range(3):
        shared = text(30_000)
        running = [fleet.decoding(shared + text(3000), on="A") for _ in range(2)]
    assert fleet.start(document + text(500)).target.name == "B"
    load = fleet.targets[0].load
    before = load.shared_tokens
    for ticket in running:
        fleet.scheduler.release(ticket, True, None, fleet.now)
    assert before - load.shared_tokens == 30_000 // 64 * 64


@pytest.mark.parametrize("seed", range(5))
def test_a_worker_that_has_had_short_turns_is_not_taken_for_a_faster_one(seed):
    """A CPU is 20 times slower than the reference on a short turn, and 140 times on a long one."""
    fleet, rng = Fleet(capacity=8000), Random(seed)
    histories, homes = [text(1210) for _ in range(10)], [set() for _ in range(10)]
    for number in rng.sample(list(range(10)) * 5, 50):
        tokens = len(history := histories[number])
        ticket = fleet.start(history, opening=number + 1)
        fleet.now += 0.15 + 0.0056 * (tokens - ticket.cached_tokens)
        fleet.scheduler.first_token(ticket, fleet.now)
        fleet.now += 0.6
        fleet.scheduler.release(ticket, True, Usage(tokens, ticket.cached_tokens, 8), fleet.now)
        history += text(60)
        homes[number].add(ticket.target.name)
    assert all(len(visited) == 1 for visited in homes)


def test_noisy_timings_seldom_make_equal_workers_differ():
    model, rng, differing = ModelRates(), Random(0), 0
    workers = [Rates(model) for _ in range(8)]
    for _ in range(2000):
        work = prefill_work(int(rng.lognormvariate(6.5, 1.3)) + 1, 0)
        rng.choice(workers).observe_prefill(work, (work + 0.02) * rng.lognormvariate(0, 1))
        differing += workers[0].prefill.scale != workers[1].prefill.scale
    assert differing < 200
