"""Progress and results in the terminal."""

from itertools import groupby

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table

from warmroute_bench.report.saved import Report
from warmroute_bench.report.table import notes, tables


def console() -> Console:
    return Console(highlight=False, markup=False, emoji=False)


def progress_bar() -> Progress:
    errors = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=errors,
        transient=True,
        disable=not errors.is_terminal,
    )


def print_report(report: Report) -> None:
    out = console()
    for cell, headings, rows in tables(report.results):
        table = Table(
            *headings, title=cell.title(), title_justify="left", box=box.SIMPLE, padding=0
        )
        for column in table.columns[1:]:
            column.justify = "right"
        for row in rows:
            table.add_row(*row)
        # A narrow terminal wraps the lines, which is better than cutting figures short.
        table.width = out.measure(table, options=out.options.update_width(500)).maximum
        out.print(table, crop=False)
    out.print("\n".join(notes(report.results)))
    if target := report.ttft_target:
        for (fleet, _), loads in groupby(target.sustained, lambda one: (one.fleet, one.workload)):
            out.print(f"\n{target.heading()}. {fleet}", soft_wrap=True)
            for load in loads:
                out.print(f"  {load.policy}: {load.text()}", soft_wrap=True)
