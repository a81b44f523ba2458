"""Reruns warmroute's side of the simulated tables in docs/benchmarks.md, and prints their rows.

The rivals' figures are copied from that page, since no change to the router alters them.
"""

import argparse
from collections.abc import Sequence
from multiprocessing import get_context
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from warmroute_bench.profiles import PROFILES
from warmroute_bench.results import Cell, Result
from warmroute_bench.sim.batch import Batch
from warmroute_bench.sim.setup import Setup
from warmroute_bench.sweep import Sweep

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
SMALL, LARGE = "8b-h200", "32b-2xh100"
# The cell that the page also shows in detail.
DETAILED = "| 160 | 3 |"


class Row(NamedTuple):
    # How it begins on the page.
    start: str
    sweep: Sweep
    profile: str = SMALL
    minutes: int = 40
    sessions: int | None = None
    rate: float | None = None
    pool: float = 0.0


def agent_rows(traces: Sweep) -> list[Row]:
    return [
        Row(f"| {sessions} | {pool or 'none'} |", traces, sessions=sessions, pool=pool)
        for sessions in (32, 64, 96, 160)
        for pool in (0, 1, 3, 10)
    ]


def other_rows(traces: Sweep, mooncake: Sweep) -> list[Row]:
    def row(load: str, sweep: Sweep, profile: str, minutes: int = 40, **size: int) -> Row:
        return Row(f"| {load} | `{profile}` | {minutes} |", sweep, profile, minutes, **size)

    generated = [
        ("no-sharing", 20, SMALL, 2),
        ("no-sharing", 5, LARGE, 5),
        ("shared-prefix", 20, SMALL, 4),
        ("shared-prefix", 40, SMALL, 2),
        ("shared-prefix", 10, LARGE, 5),
    ]
    return [
        *(row("Mooncake", mooncake, profile) for profile in (SMALL, LARGE)),
        *(
            row(f"`{name}`, {rate} a second", Sweep(name, "held-out"), profile, minutes, rate=rate)
            for name, rate, profile, minutes in generated
        ),
        *(row(f"Claude Code, {n} conversations", traces, LARGE, sessions=n) for n in (16, 32, 64)),
    ]


def simulate(run: tuple[Row, int]) -> Result:
    row, seed = run
    cell = Cell(
        kind="simulated",
        trace=row.sweep.trace,
        sessions=row.sessions,
        rate=row.rate,
        pool_bandwidth=row.pool,
        seed=seed,
    )
    return Batch(Setup(PROFILES[row.profile]), row.sweep, row.minutes * 60).run((cell, "warmroute"))


def published(row: Row) -> list[str]:
    """Its cells on the page, after those that name it."""
    for line in PAGE.read_text().splitlines():
        if line.startswith(row.start):
            return [cell.strip() for cell in line.removeprefix(row.start).split("|")]
    raise SystemExit(f"{PAGE} has no row that begins with {row.start}")


def average(results: Sequence[Result], figure: str) -> float:
    return mean(getattr(result, figure) for result in results)


def agent_cells(row: Row, results: Sequence[Result]) -> list[str]:
    _, rival, _, ttft, worst, *_ = published(row)
    turns = average(results, "turns_completed")
    return [
        f"{turns:,.0f}",
        rival,
        f"{turns / float(rival.split()[0].replace(',', '')):.2f}",
        f"{average(results, 'ttft_mean'):.1f} / {ttft.split()[-1]}",
        f"{max(result.ttft_worst for result in results):.0f} / {worst.split()[-1]}",
        f"{average(results, 'held_share'):.1%}",
    ]


def other_cells(row: Row, results: Sequence[Result]) -> list[str]:
    ttft, rival = average(results, "ttft_mean"), published(row)[1]
    return [f"{ttft:.3g}", rival, f"{ttft / float(rival.split()[0]) - 1:+.0%}"]


def details(results: Sequence[Result]) -> str:
    figures = "turns_completed", "ttft_p50", "ttft_p99", "modelled_joules_per_turn"
    return ", ".join(f"{figure} {average(results, figure):,.1f}" for figure in figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("claude_code", help="the folder of Claude Code traces")
    parser.add_argument("mooncake", help="Mooncake's conversation trace")
    parser.add_argument("--seeds", type=int, default=3, help="the page uses three")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--only", action="append", help="rows that have this text, as '| 96 |'")
    options = parser.parse_args()
    traces = Sweep(options.claude_code, "held-out")
    agents = agent_rows(traces)
    rows = [*agents, *other_rows(traces, Sweep(options.mooncake))]
    rows = [row for row in rows if any(text in row.start for text in options.only or [""])]
    for row in rows:
        published(row)
    notes = []
    with get_context("spawn").Pool(options.jobs) as pool:
        done = pool.imap(simulate, [(row, seed) for row in rows for seed in range(options.seeds)])
        for row in rows:
            results = [next(done) for _ in range(options.seeds)]
            cells = (agent_cells if row in agents else other_cells)(row, results)
            print(row.start, " | ".join(cells), "|", flush=True)
            if row.start == DETAILED or row not in agents:
                notes.append(f"{row.start} {details(results)}")
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
