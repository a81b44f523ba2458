"""What a benchmark run yields, simulated or measured."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np


@dataclass(slots=True, eq=False)
class Record:
    """One request. Times are seconds since the run began, and None if the run ended first."""

    sent: float
    prompt_tokens: int = 0
    output_tokens: int = 0
    ideal_cached_tokens: int = 0  # With one cache for the fleet, which never evicts.
    placed: float | None = None
    first_token: float | None = None  # Without streaming, when the whole reply came.
    finished: float | None = None
    worker: str | None = None
    cached_tokens: int | None = 0  # None if the server does not say.
    loaded_tokens: int = 0  # The part of `cached_tokens` from the host tier or the pool.
    rejections: int = 0
    previous: "Record | None" = None  # Its conversation's turn before.
    status: int = 0  # Over HTTP; 0 if no response came.
    error: str | None = None  # Also set when a response with status 200 breaks off.

    @property
    def ttft(self) -> float | None:
        return None if self.first_token is None else self.first_token - self.sent

    @property
    def duration(self) -> float | None:
        return None if self.finished is None else self.finished - self.sent


class Cell(msgspec.Struct, frozen=True, kw_only=True):
    """The conditions under which policies are compared."""

    kind: Literal["simulated", "measured"]
    trace: str
    half: str = "all"
    scale: float = 1.0
    profile: str | None = None  # In a measured run, that of simulated workers.
    workers: int | None = None
    sessions: int | None = None  # A closed loop.
    rate: float | None = None  # An open one. With neither, the trace's own times.
    pool_bandwidth: float = 0.0  # GB/s for each worker.
    seed: int = 0

    def fleet(self) -> str:
        if self.kind == "simulated":
            pool = f"pool at {self.pool_bandwidth:g} GB/s" if self.pool_bandwidth else "no pool"
            return f"Simulated: {self.workers} x {self.profile}, {pool}"
        if self.profile:
            return f"Real routers, simulated workers: {self.workers} x {self.profile}"
        return f"Measured: {self.workers} x worker" if self.workers else "Measured"

    def workload(self) -> str:
        half = "" if self.half == "all" else f", {self.half} half"
        return self.trace + half + ("" if self.scale == 1 else f", scaled by {self.scale:g}")

    def title(self) -> str:
        return f"{self.fleet()}, {describe_load(self.sessions, self.rate)}, seed {self.seed}"


class Result(Cell, frozen=True, kw_only=True):
    """Times are in seconds. A figure that the run cannot know is None."""

    policy: str
    label: str
    seconds: float
    turns_completed: int
    turns_unfinished: int
    failures: int = 0
    first_error: str | None = None
    rejections: int
    output_tokens_per_second: float
    ttft_mean: float
    ttft_p50: float
    ttft_p90: float
    ttft_p99: float
    ttft_worst: float
    later_ttft_mean: float | None = None  # First turns are cold under any policy.
    later_ttft_p99: float | None = None
    held_share: float | None  # Of turns.
    hold_worst: float | None
    time_per_output_token: float
    recomputed_share: float | None  # Of the prompt tokens whose source is known.
    ideal_recomputed_share: float
    loaded_share: float | None
    stay_share: float | None = None  # Later turns served by the previous turn's worker.
    busiest_share: float | None = None  # Turns served by the most used worker.
    balance: float | None  # The busiest worker's turns over the mean; 1 is even.
    preemptions: int | None
    modelled_joules_per_turn: float | None

    @property
    def cell(self) -> Cell:
        return Cell(**{name: getattr(self, name) for name in Cell.__struct_fields__})


def describe_load(sessions: int | None, rate: float | None) -> str:
    if sessions:
        return f"{sessions} conversation{'s' * (sessions > 1)}"
    return f"{rate:g} arrivals/s" if rate else "recorded arrivals"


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
    """A request that still waits at the end counts with its age, a failed one only as a failure."""

    def wait(record: Record, until: float | None) -> float:
        return (seconds if until is None else until) - record.sent

    errors = [record.error for record in records if record.error]
    rejections = sum(record.rejections for record in records)
    records = [record for record in records if not record.error]
    simulated = cell.kind == "simulated"
    ttfts = [wait(record, record.first_token) for record in records] or [0.0]
    later = [wait(record, record.first_token) for record in records if record.previous]
    holds = [wait(record, record.placed) for record in records] or [0.0]
    p50, p90, p99 = np.percentile(ttfts, [50, 90, 99]).tolist()
    begun = [record for record in records if record.first_token is not None]
    done = [record for record in begun if record.finished is not None]
    told = [record for record in begun if record.cached_tokens is not None]
    prompt = sum(record.prompt_tokens for record in told or begun)
    cached = sum(record.cached_tokens or 0 for record in told)
    ideal = sum(record.ideal_cached_tokens for record in told or begun)
    output = sum(record.output_tokens for record in done)
    decoding = sum(wait(r, r.finished) - wait(r, r.first_token) for r in done)
    served = Counter(record.worker for record in begun if record.worker)
    busiest = max(served.values()) / served.total() if served else None
    stays = [r.worker == r.previous.worker for r in begun if r.previous and r.previous.worker]
    return Result(
        **msgspec.structs.asdict(cell),
        policy=policy,
        label=label,
        seconds=seconds,
        turns_completed=len(done),
        turns_unfinished=len(records) - len(done),
        failures=len(errors),
        first_error=errors[0] if errors else None,
        rejections=rejections,
        output_tokens_per_second=_ratio(output, seconds),
        ttft_mean=sum(ttfts) / len(ttfts),
        ttft_p50=p50,
        ttft_p90=p90,
        ttft_p99=p99,
        ttft_worst=max(ttfts),
        later_ttft_mean=sum(later) / len(later) if later else None,
        later_ttft_p99=float(np.percentile(later, 99)) if later else None,
        held_share=sum(hold > 0 for hold in holds) / len(holds) if simulated else None,
        hold_worst=max(holds) if simulated else None,
        time_per_output_token=_ratio(decoding, output - len(done)),
        recomputed_share=_ratio(prompt - cached, prompt) if told else None,
        ideal_recomputed_share=_ratio(prompt - ideal, prompt),
        loaded_share=_ratio(sum(r.loaded_tokens for r in told), prompt) if simulated else None,
        stay_share=sum(stays) / len(stays) if stays else None,
        busiest_share=busiest,
        balance=busiest * cell.workers if busiest and cell.workers else None,
        preemptions=preemptions,
        modelled_joules_per_turn=joules / len(done) if joules is not None and done else None,
    )


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
