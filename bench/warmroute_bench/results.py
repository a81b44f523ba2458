"""What a benchmark run yields, simulated or measured, and its table and JSON."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

import msgspec
import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table


@dataclass(slots=True, eq=False)
class Record:
    """One request. Times are seconds since the run began, and None if the run ended first."""

    sent: float
    prompt_tokens: int
    output_tokens: int
    ideal_cached_tokens: int  # With one cache for the fleet, which never evicts.
    placed: float | None = None
    first_token: float | None = None
    finished: float | None = None
    worker: str | None = None
    cached_tokens: int = 0
    loaded_tokens: int = 0  # The part of `cached_tokens` from the host tier or the pool.
    rejections: int = 0


class Cell(msgspec.Struct, frozen=True, kw_only=True):
    """The conditions under which policies are compared."""

    kind: Literal["simulated", "measured"]
    trace: str
    half: str = "all"
    profile: str | None = None
    workers: int
    sessions: int | None = None  # A closed loop.
    rate: float | None = None  # An open one. With neither, the trace's own times.
    pool_bandwidth: float = 0.0  # GB/s for each worker.
    seed: int = 0

    def title(self) -> str:
        load = f"{self.rate:g} arrivals/s" if self.rate else "recorded arrivals"
        return ", ".join(
            [
                f"{self.kind.capitalize()}: {self.workers} x {self.profile or 'worker'}",
                f"{self.sessions} conversations" if self.sessions else load,
                f"pool at {self.pool_bandwidth:g} GB/s" if self.pool_bandwidth else "no pool",
                f"seed {self.seed}",
            ]
        )


class Result(Cell, frozen=True, kw_only=True):
    """Times are in seconds. Shares are of the prompt tokens of turns that had a first token."""

    policy: str
    label: str
    seconds: float
    turns_completed: int
    turns_unfinished: int
    rejections: int
    output_tokens_per_second: float
    ttft_mean: float
    ttft_p50: float
    ttft_p90: float
    ttft_p99: float
    ttft_worst: float
    held_share: float  # Of turns.
    hold_worst: float
    time_per_output_token: float
    recomputed_share: float
    ideal_recomputed_share: float
    loaded_share: float
    balance: float  # The busiest worker's turns over the mean; 1 is even.
    preemptions: int | None
    modelled_joules_per_turn: float | None

    @property
    def cell(self) -> Cell:
        return Cell(**{name: getattr(self, name) for name in Cell.__struct_fields__})


def summarize(
    cell: Cell,
    policy: str,
    label: str,
    records: Sequence[Record],
    seconds: float,
    *,
    joules: float | None = None,
    preemptions: int | None = None,
) -> Result:
    """A request that is still waiting when the run ends counts with its age."""

    def wait(record: Record, until: float | None) -> float:
        return (seconds if until is None else until) - record.sent

    ttfts = [wait(record, record.first_token) for record in records] or [0.0]
    holds = [wait(record, record.placed) for record in records] or [0.0]
    p50, p90, p99 = np.percentile(ttfts, [50, 90, 99]).tolist()
    begun = [record for record in records if record.first_token is not None]
    done = [record for record in begun if record.finished is not None]
    prompt = sum(record.prompt_tokens for record in begun)
    output = sum(record.output_tokens for record in done)
    decoding = sum(wait(r, r.finished) - wait(r, r.first_token) for r in done)
    busiest = max(Counter(record.worker for record in begun).values(), default=0)
    return Result(
        **msgspec.structs.asdict(cell),
        policy=policy,
        label=label,
        seconds=seconds,
        turns_completed=len(done),
        turns_unfinished=len(records) - len(done),
        rejections=sum(record.rejections for record in records),
        output_tokens_per_second=_ratio(output, seconds),
        ttft_mean=sum(ttfts) / len(ttfts),
        ttft_p50=p50,
        ttft_p90=p90,
        ttft_p99=p99,
        ttft_worst=max(ttfts),
        held_share=sum(hold > 0 for hold in holds) / len(holds),
        hold_worst=max(holds),
        time_per_output_token=_ratio(decoding, output - len(done)),
        recomputed_share=_ratio(prompt - sum(r.cached_tokens for r in begun), prompt),
        ideal_recomputed_share=_ratio(prompt - sum(r.ideal_cached_tokens for r in begun), prompt),
        loaded_share=_ratio(sum(record.loaded_tokens for record in begun), prompt),
        balance=_ratio(busiest * cell.workers, len(begun)),
        preemptions=preemptions,
        modelled_joules_per_turn=joules / len(done) if joules is not None and done else None,
    )


def as_json(results: Sequence[Result]) -> str:
    return msgspec.json.format(msgspec.json.encode({"results": results})).decode()


_COLUMNS: dict[str, Callable[[Result], str]] = {
    "Turns": lambda r: f"{r.turns_completed:,}",
    "Open": lambda r: f"{r.turns_unfinished:,}",
    "TTFT\nmean": lambda r: _seconds(r.ttft_mean),
    "p50": lambda r: _seconds(r.ttft_p50),
    "p90": lambda r: _seconds(r.ttft_p90),
    "p99": lambda r: _seconds(r.ttft_p99),
    "worst": lambda r: _seconds(r.ttft_worst),
    "ms per\ntoken": lambda r: f"{r.time_per_output_token * 1000:.1f}",
    "Recomputed\n(ideal)": lambda r: f"{r.recomputed_share:.1%} ({r.ideal_recomputed_share:.1%})",
    "Loaded": lambda r: f"{r.loaded_share:.0%}",
    "Busiest\n/ mean": lambda r: f"{r.balance:.2f}",
    "Joules\na turn": lambda r: f"{j:,.0f}" if (j := r.modelled_joules_per_turn) else "",
}


def print_tables(results: Iterable[Result]) -> None:
    console = Console(highlight=False, markup=False)
    notes = {"TTFT is in seconds, with time held. Open turns count. Energy is modelled.": None}
    for cell, group in groupby(results, lambda result: result.cell):
        table = Table(title=cell.title(), title_justify="left", box=box.SIMPLE, padding=0)
        table.add_column("Policy")
        for heading in _COLUMNS:
            table.add_column(heading, justify="right")
        for result in group:
            mark = "" if result.label == result.policy else "*"
            table.add_row(result.policy + mark, *(show(result) for show in _COLUMNS.values()))
            if mark:
                notes[f"* {result.label}"] = None
        # A narrow terminal wraps the lines, which is better than cutting figures short.
        table.width = console.measure(table, options=console.options.update_width(500)).maximum
        console.print(table, crop=False)
    console.print("\n".join(notes))


def _seconds(value: float) -> str:
    return f"{value:.2f}" if value < 10 else f"{value:.1f}"


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
