"""Measures the index and the scheduler on fleets of up to 256 workers and 10 million blocks.

Times are CPU time. The workers are made up; the sockets, Valkey and the idle router are real.
Linux only. docs/architecture.md describes the index.
"""

import argparse
from collections.abc import Callable, Coroutine
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import uvloop
from rich import box
from rich.console import Console
from rich.table import Table

from scripts.scale.cases import NEW_BLOCKS, PROMPT_BLOCKS, Row, at_size, ingestion, later_turn
from scripts.scale.idle import idle

SIZES = (8, 100_000), (8, 1_000_000), (64, 1_000_000), (256, 1_000_000), (256, 10_000_000)
QUICK_SIZES = (8, 100_000), (256, 1_000_000)

Case = Callable[..., Coroutine[Any, Any, Row]]


def _run_here(case: Case, *arguments: float) -> Row:
    return uvloop.run(case(*arguments))


def run(case: Case, *arguments: float) -> Row:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_run_here, case, *arguments).result()


def show(title: str, headers: list[str], rows: list[list[str]]) -> None:
    table = Table(*headers, title=title, box=box.MARKDOWN, title_justify="left", min_width=100)
    for row in rows:
        table.add_row(*row)
    Console(width=120).print(table)


def sizes(quick: bool) -> None:
    rows = {size: run(at_size, *size, 60) for size in (QUICK_SIZES if quick else SIZES)}

    def table(title: str, factor: float, columns: dict[str, str], digits: int = 0) -> None:
        body = [
            [str(workers), f"{blocks:,}", *(f"{row[n] * factor:.{digits}f}" for n in columns)]
            for (workers, blocks), row in rows.items()
        ]
        show(title, ["Workers", "Blocks", *columns.values()], body)

    table(
        "A decision for 128k tokens, in µs (target: 256 workers cost at most 3 times 8)",
        1e6,
        {"cold": "Cold", "warm": "Warm on one", "shared": "Prefix on all"},
    )
    table(
        "Bytes for each block (target: at most 200)",
        1,
        {"index bytes": "Router", "record bytes": "Valkey"},
    )
    table(
        "The index's load from Valkey and the longest stalls, in ms",
        1e3,
        {
            "load": "Whole load",
            "loading": "While loading",
            "event": "One event",
            "snapshot": "Snapshot",
            "forget": "Forgetting a worker",
            "collect": "Full collection",
        },
        1,
    )


def events(quick: bool) -> None:
    row = run(ingestion, 0.25 if quick else 1)
    show(
        "Events from socket to record, in million tokens a second (target: 5)",
        ["Prefill, 512 blocks a batch", "Decode, one block a batch", "Evictions"],
        [[f"{rate / 1e6:.2f}" for rate in row.values()]],
    )


def turns(quick: bool) -> None:
    rows = []
    for name, blocks, new in ("4 KB", 64, 8), ("512 KB", PROMPT_BLOCKS, NEW_BLOCKS):
        row = run(later_turn, blocks, new, 240 if quick else 800)
        rows.append([name, str(new), *(f"{seconds * 1e6:.0f}" for seconds in row.values())])
    show(
        "A later turn on 4 workers, in µs. The last two add sockets and record to its events.",
        ["Prompt", "New blocks", "Scheduler", "Its events", "At 250 a second", "At 20 a second"],
        rows,
    )


def watching(quick: bool) -> None:
    rows = []
    for workers in (8, 256) if quick else (8, 64, 256):
        row = uvloop.run(idle(workers, 3 if quick else 9))
        rows.append([str(workers), f"{row['core']:.1%}", f"{row['memory'] / 2**20:.0f}"])
    show("An idle router with its Valkey", ["Workers", "Of one core", "MiB"], rows)


def main() -> None:
    parts = {"sizes": sizes, "events": events, "turns": turns, "idle": watching}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="smaller and shorter")
    parser.add_argument("--only", choices=parts, action="append")
    options = parser.parse_args()
    for name in options.only or parts:
        parts[name](options.quick)


if __name__ == "__main__":
    main()
