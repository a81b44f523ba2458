"""Runs a workload through a real router, and prints several such runs side by side."""

from collections.abc import Mapping

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from warmroute_bench.traffic import Summary, Workload, run_workload, summarize


async def measure(label: str, url: str, model: str, workload: Workload) -> Summary:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(label, total=workload.conversations * workload.turns)
        turns = await run_workload(url, model, workload, on_turn=lambda _: progress.advance(task))
    return summarize(turns)


def print_comparison(title: str, results: Mapping[str, Summary]) -> None:
    table = Table("", *results, title=title, title_justify="left", box=box.SIMPLE)
    runs = results.values()
    for column in table.columns[1:]:
        column.justify = "right"
    table.add_row("Later turns' first token, mean", *(f"{r.ttft_mean * 1e3:,.0f} ms" for r in runs))
    table.add_row("Later turns' first token, p99", *(f"{r.ttft_p99 * 1e3:,.0f} ms" for r in runs))
    table.add_row("Prompt tokens read from cache", *(f"{r.cached_share:.0%}" for r in runs))
    table.add_row("Turns that stayed on their worker", *(f"{r.stay_share:.0%}" for r in runs))
    table.add_row("Busiest worker's share of turns", *(f"{r.busiest_share:.0%}" for r in runs))
    table.add_row("Failed turns", *(f"{r.failures} of {r.turns}" for r in runs))
    console = Console(highlight=False, markup=False)
    console.print(table)
    if "warmroute" in results and "round-robin" in results:
        ratio = results["round-robin"].ttft_mean / results["warmroute"].ttft_mean
        console.print(f"Mean time to first token, round-robin over warmroute: {ratio:.1f}x")
