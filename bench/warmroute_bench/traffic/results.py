"""What each turn measured, and the summary of a run."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean


@dataclass(slots=True)
class Turn:
    conversation: int
    index: int
    status: int = 0  # 0 if no response came.
    worker: str | None = None
    ttft: float | None = None  # Without streaming, the time to the whole reply.
    duration: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int | None = None
    predicted_cached: int | None = None
    error: str | None = None  # Also set when a response with status 200 breaks off.

    @property
    def ok(self) -> bool:
        return self.status == 200 and self.error is None


@dataclass(frozen=True, slots=True)
class Summary:
    """Failed turns count only as failures. A figure with nothing to measure is NaN."""

    turns: int
    failures: int
    ttft_mean: float  # Of later turns: first turns are cold under any policy.
    ttft_p50: float
    ttft_p99: float
    cached_share: float  # Of the prompt tokens of all turns.
    stay_share: float  # Later turns served by the previous turn's worker.
    busiest_share: float  # Turns served by the most used worker.


def summarize(turns: Sequence[Turn]) -> Summary:
    done = [turn for turn in turns if turn.ok]
    ttfts = sorted(turn.ttft for turn in done if turn.index and turn.ttft is not None)
    reported = [turn for turn in done if turn.cached_tokens is not None]
    workers = {(turn.conversation, turn.index): turn.worker for turn in done if turn.worker}
    stays = [
        worker == workers[conversation, index - 1]
        for (conversation, index), worker in workers.items()
        if (conversation, index - 1) in workers
    ]
    served = Counter(turn.worker for turn in done if turn.worker)
    return Summary(
        turns=len(turns),
        failures=len(turns) - len(done),
        ttft_mean=fmean(ttfts) if ttfts else math.nan,
        ttft_p50=_percentile(ttfts, 50),
        ttft_p99=_percentile(ttfts, 99),
        cached_share=_share(
            sum(turn.cached_tokens or 0 for turn in reported),
            sum(turn.prompt_tokens for turn in reported),
        ),
        stay_share=_share(sum(stays), len(stays)),
        busiest_share=_share(max(served.values(), default=0), served.total()),
    )


def _percentile(ordered: Sequence[float], percent: int) -> float:
    return ordered[math.ceil(len(ordered) * percent / 100) - 1] if ordered else math.nan


def _share(part: int, whole: int) -> float:
    return part / whole if whole else math.nan
