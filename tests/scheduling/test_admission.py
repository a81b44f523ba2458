import pytest

from tests.support.virtual import Fleet, text
from warmroute.scheduling.scheduler import TICK_SECONDS, QueueFull
from warmroute.scheduling.target import Tiers

SIZE = 90_000


def saturated(conversations=5, **limits):
    """One worker whose cache five conversations fill. They have all just taken a turn."""
    fleet = Fleet(1, capacity=500_000, **limits)
    fleet.histories = [text(SIZE) for _ in range(conversations)]
    for _ in range(20):
        take_turns(fleet)
    return fleet


def take_turns(fleet):
    fleet.now += 2
    for history in fleet.histories:
        history += text(64)
        fleet.turn(history)


def tick(fleet):
    fleet.now += TICK_SECONDS
    return fleet.scheduler.admit(fleet.now)


def test_nothing_is_held_while_the_conversations_fit():
    assert saturated(conversations=4).submit(text(SIZE)).ticket


def test_a_cold_conversation_waits_while_warm_and_short_requests_pass():
    fleet = saturated()
    assert fleet.submit(text(SIZE)).ticket is None
    assert fleet.submit(fleet.histories[0] + text(500)).ticket
    assert fleet.submit(text(2000)).ticket
    assert fleet.scheduler.held == 1


def test_it_is_let_in_once_another_has_paused_for_long():
    fleet = saturated()
    request, stopped = fleet.submit(text(SIZE)), fleet.now
    del fleet.histories[0]
    while not tick(fleet):
        take_turns(fleet)
    assert request.ticket and 2 < fleet.now - stopped < 30


@pytest.mark.parametrize("max_hold", [1, 20])
def test_nobody_is_held_past_the_limit(max_hold):
    fleet = saturated(max_hold=max_hold)
    requests, began = [fleet.submit(text(size)) for size in (200_000, SIZE, 60_000)], fleet.now
    running = [fleet.start(history) for history in fleet.histories]
    while fleet.scheduler.held:
        tick(fleet)
    assert all(running) and all(request.ticket for request in requests)
    assert max_hold - 2 * TICK_SECONDS < fleet.now - began <= max_hold + 1e-6


def test_a_limit_of_zero_turns_admission_off():
    assert saturated(max_hold=0).submit(text(SIZE)).ticket


def test_a_full_queue_refuses_only_what_would_wait():
    fleet = saturated(max_queue=1)
    held = fleet.submit(text(SIZE))
    with pytest.raises(QueueFull):
        fleet.submit(text(SIZE))
    assert fleet.submit(fleet.histories[0]).ticket
    fleet.scheduler.withdraw(held)
    assert (fleet.scheduler.held, tick(fleet)) == (0, [])


def test_traffic_that_never_returns_is_not_held_for_memory():
    fleet = Fleet(1, capacity=500_000)
    assert all(fleet.turn(text(SIZE)) for _ in range(30))


@pytest.mark.parametrize(("tokens_per_second", "held"), [(1_000_000, 0), (20_000, 1)])
def test_admission_stands_aside_for_a_fast_pool(tokens_per_second, held):
    fleet = saturated()
    fleet.scheduler.set_tiers(fleet.targets[0], Tiers(pool_id=1, pool_tokens=10_000_000))
    fleet.scheduler.observe_loads(fleet.targets[0], tokens_per_second, 1.0)
    fleet.submit(text(SIZE))
    assert fleet.scheduler.held == held


def admitted_in_order(fleet, requests):
    """Let every resident conversation end, and see who gets the room first."""
    order = []
    while fleet.scheduler.held:
        order += tick(fleet)
    return [requests.index(request) for request in order]


def test_a_tenant_with_many_requests_waiting_does_not_keep_another_behind_them():
    fleet = saturated()
    requests = [fleet.submit(text(SIZE), tenant=name) for name in ["greedy"] * 6 + ["modest"]]
    assert admitted_in_order(fleet, requests).index(6) <= 1


def test_a_higher_class_goes_first():
    fleet = saturated()
    requests = [fleet.submit(text(SIZE), tenant="t", priority=rank) for rank in (1, 0, -1)]
    assert admitted_in_order(fleet, requests) == [2, 1, 0]


def test_a_tenant_that_fills_the_queue_does_not_shut_out_another():
    fleet = saturated(max_queue=2)
    for _ in range(2):
        fleet.submit(text(SIZE), tenant="greedy")
    assert fleet.submit(text(SIZE), tenant="modest").ticket is None
    with pytest.raises(QueueFull):
        fleet.submit(text(SIZE), tenant="greedy")


def test_requests_pinned_to_a_busy_worker_do_not_block_the_rest():
    fleet = Fleet(2)
    fleet.start(text(600_000), on="A")
    other = fleet.start(text(200_000), on="B")
    for _ in range(5):
        fleet.submit(text(50_000), on="A")
    free = fleet.submit(text(60_000))
    fleet.scheduler.release(other, True, None, fleet.now)
    assert tick(fleet) == [free]
