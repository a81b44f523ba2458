"""Fleets too large to be priced whole for each request."""

from collections import Counter

from tests.support.virtual import Fleet, text
from warmroute.scheduling.shortlist import WHOLE_FLEET


def test_conversations_spread_over_the_whole_fleet_and_return_home():
    fleet, system = Fleet(64), text(1000)
    histories = [system + text(1000) for _ in range(256)]
    tickets = [fleet.decoding(history) for history in histories]
    assert max(len(ticket.choice.targets) for ticket in tickets) <= WHOLE_FLEET
    homes = [ticket.target.name for ticket in tickets]
    assert len(set(homes)) == 64 and max(Counter(homes).values()) <= 6
    for ticket in tickets:
        fleet.scheduler.release(ticket, True, None, fleet.now)
    assert [fleet.turn(history + text(100)) for history in histories] == homes


def test_the_one_warm_worker_is_found_for_a_new_conversation():
    fleet = Fleet(100)
    for target in fleet.targets[::7]:
        fleet.turn((document := text(20_000)) + text(500), on=target.name)
        assert fleet.turn(document + text(500)) == target.name


def test_a_warm_worker_that_is_closed_to_the_request_is_left_out():
    fleet, history = Fleet(40), text(20_000)
    fleet.turn(history, on="A")
    closed = fleet.targets.pop(0)
    assert closed not in fleet.start(history + text(100)).choice.targets


def test_a_request_is_not_held_while_any_worker_could_start_on_it():
    fleet = Fleet(60)
    idle = fleet.targets[40]
    for target in fleet.targets:
        while target is not idle and target.load.queue.backlog(0) < 6:
            fleet.start(text(100_000), on=target.name)
    assert fleet.start(text(30_000)).target is idle


def test_round_robin_still_visits_every_worker():
    fleet = Fleet(40, "round-robin")
    assert len({fleet.turn(text(100)) for _ in range(40)}) == 40
