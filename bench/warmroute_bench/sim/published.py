"""Holds the simulator against the benchmark in llm-d's guide to precise prefix-cache routing.

Run it with `python -m warmroute_bench.sim.published`.
"""

from collections.abc import Iterator
from random import Random
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Table

from warmroute_bench.profiles import PROFILES
from warmroute_bench.results import Record
from warmroute_bench.sim.clients import Clients
from warmroute_bench.sim.setup import Setup
from warmroute_bench.sim.simulation import Simulation
from warmroute_bench.workloads import Workload, open_source

SETUP = Setup(PROFILES["32b-2xh100"], workers=8, block_size=64)
TRACE = "shared-prefix:questions=5"
# Requests a second, and for how many seconds. Each stage drains before the next begins.
WARM_UP = 15, 50
STAGES = dict(
    zip(
        (3, 10, 15, 20, 22, 25, 30, 35, 40, 43, 46, 49, 52, 55, 57, 60),
        (20, 20, 20, 38, 34, 30, 25, 21, 38, 36, 33, 30, 29, 27, 26, 25),
        strict=True,
    )
)
# Peak output tokens a second, and median seconds to the first token at the lowest rate.
PUBLISHED = {"round-robin": (6_986, 0.49), "llm-d": (14_892, 0.12)}


def stages(policy: str, seed: int = 0) -> Iterator[list[Record]]:
    simulation = Simulation(SETUP, policy, seed)
    clients, clock, rng = Clients(simulation), simulation.clock, Random(seed)
    requests = Workload(open_source(TRACE), seed).conversations()
    for rate, seconds in (WARM_UP, *STAGES.items()):
        first = len(simulation.records)
        times = sorted(clock.now + rng.uniform(0, seconds) for _ in range(rate * seconds))
        clients.open_loop(zip(times, requests, strict=False))
        while clients.busy:
            clock.run_until(clock.now + 1)
        if first:
            yield simulation.records[first:]


def figures(policy: str, seed: int = 0) -> tuple[float, float]:
    runs = list(stages(policy, seed))
    peak = max(
        sum(r.output_tokens for r in run) / (max(r.finished or 0 for r in run) - run[0].sent)
        for run in runs
    )
    return peak, median((r.first_token or 0) - r.sent for r in runs[0])


def main() -> None:
    table = Table("Policy", "Figure", "Published", "Simulated", "Error", box=box.SIMPLE)
    rows = ("Peak output tokens/s", ",.0f"), ("Median TTFT at 3 requests/s, s", ".2f")
    for policy, published in PUBLISHED.items():
        for (name, form), theirs, ours in zip(rows, published, figures(policy), strict=True):
            error = f"{ours / theirs - 1:+.0%}"
            table.add_row(policy, name, format(theirs, form), format(ours, form), error)
    Console(highlight=False).print(table)


if __name__ == "__main__":
    main()
