"""The result table as text, for the terminal and the page alike."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from warmroute_bench.results import Cell, Result


class Table(NamedTuple):
    cell: Cell
    headings: list[str]
    rows: list[list[str]]


def seconds(value: float) -> str:
    return f"{value:.2f}" if value < 10 else f"{value:.1f}"


def _known(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


_COLUMNS: dict[str, Callable[[Result], str]] = {
    "Policy": lambda r: r.policy + ("" if r.label == r.policy else "*"),
    "Turns": lambda r: f"{r.turns_completed:,}",
    "Open": lambda r: f"{r.turns_unfinished:,}",
    "Failed": lambda r: _known(r.failures or None, ","),
    "TTFT\nmean": lambda r: seconds(r.ttft_mean),
    "p50": lambda r: seconds(r.ttft_p50),
    "p90": lambda r: seconds(r.ttft_p90),
    "p99": lambda r: seconds(r.ttft_p99),
    "worst": lambda r: seconds(r.ttft_worst),
    "later\nturns": lambda r: "" if r.later_ttft_mean is None else seconds(r.later_ttft_mean),
    "ms per\ntoken": lambda r: f"{r.time_per_output_token * 1000:.1f}",
    "Recomputed\n(ideal)": lambda r: (
        f"{_known(r.recomputed_share, '.1%') or '?'} ({r.ideal_recomputed_share:.1%})"
    ),
    "Loaded": lambda r: _known(r.loaded_share, ".0%"),
    "Busiest\n/ mean": lambda r: _known(r.balance, ".2f"),
    "Joules\na turn": lambda r: _known(r.modelled_joules_per_turn, ",.0f"),
}


def tables(results: Sequence[Result]) -> Iterator[Table]:
    """One for each cell. A column with nothing in it is left out."""
    columns = {name: show for name, show in _COLUMNS.items() if any(map(show, results))}
    rows = defaultdict(list)
    for result in results:
        rows[result.cell].append([show(result) for show in columns.values()])
    return (Table(cell, list(columns), rows[cell]) for cell in rows)


def notes(results: Sequence[Result]) -> list[str]:
    lines = ["TTFT is in seconds, with time held. Open turns count with their age."]
    if any(result.modelled_joules_per_turn for result in results):
        lines.append("Energy is modelled.")
    if any(result.recomputed_share is None for result in results):
        lines.append("? No reply gave its cached tokens.")
    lines += [f"* {r.label}" for r in results if r.label != r.policy]
    errors = {r.policy: r.first_error for r in reversed(results) if r.first_error}
    lines += [f"First failure of {policy}: {error}" for policy, error in errors.items()]
    return list(dict.fromkeys(lines))
