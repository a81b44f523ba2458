import json
import subprocess
import sys
from dataclasses import replace
from random import Random

import pytest

from warmroute_bench.engine import Engine, Request
from warmroute_bench.profiles import PROFILES
from warmroute_bench.results import Cell, Record, summarize
from warmroute_bench.sim.clock import Clock
from warmroute_bench.sim.node import Node
from warmroute_bench.sim.run import POLICY_NAMES, result_of, simulate
from warmroute_bench.sim.setup import Setup
from warmroute_bench.workloads import Workload, open_source

SMALL = Setup(replace(PROFILES["8b-h200"], capacity_tokens=150_000), workers=2)
CELL = Cell(kind="simulated", trace="agents", workers=2)


def run(policy, sessions=16, **changes):
    workload = Workload(open_source("agents:think_seconds=2"))
    simulation = simulate(
        replace(SMALL, **changes), workload, policy, sessions=sessions, seconds=120
    )
    return result_of(simulation, CELL, policy)


def bench_sim(*flags):
    command = [sys.executable, "-m", "warmroute", "bench", "sim", "--minutes", "1", *flags]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("policy", POLICY_NAMES)
def test_every_policy_runs_past_saturation_and_repeats_exactly(policy):
    options = {"pool_bandwidth": 3, "host_tokens": 50_000, "max_hold": 10}
    result = run(policy, **options)
    assert result == run(policy, **options)
    assert result.turns_completed > 50
    assert result.ideal_recomputed_share <= result.recomputed_share
    assert result.hold_worst <= 10.001


def test_a_fast_pool_saves_recomputing_and_its_total_bandwidth_limits_that():
    none, fast = run("llm-d"), run("llm-d", pool_bandwidth=20)
    choked = run("llm-d", pool_bandwidth=20, pool_total_bandwidth=1)
    assert none.loaded_share == 0 < fast.loaded_share
    assert fast.recomputed_share < none.recomputed_share
    assert fast.turns_completed > max(none.turns_completed, choked.turns_completed)


def test_one_worker_with_room_reaches_the_ideal():
    result = run("round-robin", sessions=2, workers=1, profile=PROFILES["8b-h200"])
    assert result.recomputed_share == result.ideal_recomputed_share


def test_skipping_quiet_steps_changes_no_time():
    def requests():
        rng = Random(0)
        return [
            (rng.uniform(0, 20), Request((), rng.randint(1, 9000), rng.randint(1, 500)))
            for _ in range(40)
        ]

    def new_engine():
        return Engine(SMALL.profile, capacity_tokens=20_000)

    clock, ends = Clock(), {}
    node = Node(new_engine(), clock, print, bool, lambda r: ends.update({r: clock.now}))
    for time, request in (lazy := requests()):
        clock.at(time, node.add, request)
    clock.run_until(1000)

    engine, now = new_engine(), 0.0
    due = sorted(stepped := requests(), key=lambda pair: -pair[0])
    while due or engine.running or engine.waiting:
        while due and due[-1][0] < now:
            engine.add(due.pop()[1])
        if step := engine.start_step(now):
            ends.update(dict.fromkeys(engine.end_step(step), now := step.end))
        else:
            now, request = due.pop()
            engine.add(request)
    assert [ends[r] for _, r in lazy] == pytest.approx([ends[r] for _, r in stepped])


def test_time_held_and_unfinished_requests_count():
    done = Record(0, 100, 11, 90, placed=3, first_token=4, finished=5, worker="a", cached_tokens=60)
    result = summarize(CELL, "p", "p", [done, Record(10, 100, 5, 0)], 100, joules=50)
    assert (result.turns_completed, result.turns_unfinished) == (1, 1)
    assert (result.ttft_mean, result.ttft_worst, result.hold_worst) == (47, 90, 90)
    assert (result.recomputed_share, result.ideal_recomputed_share) == (0.4, 0.1)
    assert (result.time_per_output_token, result.balance) == (0.1, 2)
    assert result.modelled_joules_per_turn == 50


def test_the_command_sweeps_and_prints_json_or_tables():
    flags = "--sessions", "2,4", "--pool-bandwidth", "0,3", "--policy", "warmroute,llm-d"
    results = json.loads(bench_sim(*flags, "--json").stdout)["results"]
    assert len({(r["sessions"], r["pool_bandwidth"], r["policy"]) for r in results}) == 8
    assert all(result["turns_completed"] for result in results)
    tables = bench_sim(*flags).stdout
    assert tables.count("Simulated: ") == 4
    assert "llm-d's rule, reimplemented" in tables


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--policy best", "'best' is none of warmroute"),
        ("--trace nowhere.jsonl", "nowhere.jsonl is neither"),
        ("--trace agents:colour=red", "colour"),
        ("--sessions 4,many", "--sessions"),
        ("--sessions 4 --rate 1", "not both"),
        ("--max-context 10", "no conversation begins"),
    ],
)
def test_bad_flags_are_named(flags, message):
    done = bench_sim(*flags.split())
    assert done.returncode == 2
    assert message in done.stderr
