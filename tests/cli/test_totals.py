from warmroute.processes.seat import share_of
from warmroute.processes.totals import Reading, Totals
from warmroute.settings import Settings
from warmroute.telemetry.series import Distribution, Numbers

W = {"worker": "w"}


def reading(pid, requests=0, events=0, up=1, buckets=(0, 0)):
    return Reading(
        pid,
        [
            Numbers("warmroute_requests", "", [(requests, W)]),
            Numbers("warmroute_kv_events", "", [(events, W)]),
            Numbers("warmroute_worker_up", "", [(up, W)], gauge=True),
            Numbers("warmroute_worker_in_flight", "", [(3, W)], gauge=True),
            Numbers("warmroute_worker_confirmed_blocks", "", [(70, W)], gauge=True),
        ],
        [Distribution("wait", "", [1.0], [(list(buckets), 0.5 * sum(buckets), {})])],
    )


def values(families):
    return {f.name.removeprefix("warmroute_"): f.samples[0][:-1] for f in families if f.samples}


def test_own_work_is_added_and_what_all_see_is_counted_once():
    readings = {0: reading(1, 5, 40, 1, (1, 2)), 1: reading(2, 7, 41, 0, (3, 0))}
    assert values(Totals().add_up(readings)) == {
        "requests": (12,),
        "kv_events": (41,),
        "worker_up": (0,),
        "worker_in_flight": (6,),
        "worker_confirmed_blocks": (70,),
        "wait": ([4, 2], 3.0),
    }


def test_counters_outlast_a_process_that_is_silent_or_replaced():
    totals = Totals()
    totals.add_up({0: reading(1, 5), 1: reading(2, 7)})
    silent = values(totals.add_up({0: reading(1, 6)}))
    assert (silent["requests"], silent["worker_in_flight"]) == ((13,), (3,))
    assert values(totals.add_up({}))["requests"] == (13,)
    assert values(totals.add_up({0: reading(1, 6), 1: reading(2, 8)}))["requests"] == (14,)
    assert values(totals.add_up({0: reading(1, 6), 1: reading(3, 9)}))["requests"] == (23,)


def test_a_removed_workers_series_holds_until_every_process_has_dropped_it():
    totals, without = Totals(), Reading(1, [], [])
    totals.add_up({0: reading(1, 5), 1: reading(1, 7)})
    assert values(totals.add_up({0: without, 1: reading(1, 7)}))["requests"] == (12,)
    assert "requests" not in values(totals.add_up({0: without, 1: without}))


def test_limits_that_guard_memory_are_divided():
    settings = Settings(workers=["http://a"], processes=4, max_requests=1, max_connections=100)
    share = share_of(settings)
    assert (share.max_requests, share.max_connections, share.max_queue) == (1, 25, 1024)
