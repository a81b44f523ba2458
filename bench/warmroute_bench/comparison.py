"""Plays scripted conversations through a router, and prints a few figures of such runs."""

from collections.abc import Mapping

from rich import box
from rich.table import Table

from warmroute_bench.report.terminal import console, progress_bar
from warmroute_bench.results import Result
from warmroute_bench.traffic import Workload, run_workload, summarize


async def measure(label: str, url: str, model: str, workload: Workload) -> Result:
    with progress_bar() as progress:
        task = progress.add_task(label, total=workload.conversations * workload.turns)
        turns = await run_workload(url, model, workload, on_turn=lambda _: progress.advance(task))
    return summarize(turns, label)


def print_comparison(title: str, results: Mapping[str, Result]) -> None:
    table = Table("", *results, title=title, title_justify="left", box=box.SIMPLE)
    runs = results.values()
    for column in table.columns[1:]:
        column.justify = "right"
    table.add_row("Later turns' first token, mean", *(_time(r.later_ttft_mean) for r in runs))
    table.add_row("Later turns' first token, p99", *(_time(r.later_ttft_p99) for r in runs))
    cached = (None if r.recomputed_share is None else 1 - r.recomputed_share for r in runs)
    table.add_row("Prompt tokens read from cache", *map(_share, cached))
    table.add_row("Turns that stayed on their worker", *(_share(r.stay_share) for r in runs))
    table.add_row("Busiest worker's share of turns", *(_share(r.busiest_share) for r in runs))
    failed = (f"{r.failures} of {r.failures + r.turns_completed}" for r in runs)
    table.add_row("Failed turns", *failed)
    console().print(table)
    means = {name: result.later_ttft_mean for name, result in results.items()}
    if (theirs := means.get("round-robin")) and (ours := means.get("warmroute")):
        console().print(
            f"Mean time to first token, round-robin over warmroute: {theirs / ours:.1f}x"
        )


def _time(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:,.0f} ms"


def _share(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"
