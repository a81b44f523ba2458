"""The figures of a run, and how they stand against the project's targets."""

from collections.abc import Iterator

from msgspec import Struct

from warmroute.api import Api
from warmroute_bench.overhead.cases import Kind

OURS = "warmroute"


class Figures(Struct, omit_defaults=True):
    """Of one contender in one case. CPU and rates are medians of the rounds."""

    requests: int = 0
    cpu_ms: float | None = None  # For each request.
    cpu_ms_rounds: list[float] = []
    chunk_cpu_us: float | None = None
    # To the first byte, less that of a direct connection, whose own figures are absolute.
    p50_ms: float | None = None
    p99_ms: float | None = None
    requests_per_second: float | None = None
    requests_per_core_second: float | None = None
    # The share of their history that turns found in the cache of the worker they reached.
    hit_share: float | None = None
    rss_mb: float | None = None
    caveat: str | None = None
    problems: list[str] = []


class Result(Struct):
    kind: Kind
    api: Api
    size_kb: int
    template: str
    mean_bytes: int
    mean_tokens: int
    contenders: dict[str, Figures]
    # warmroute's CPU over each peer's.
    ratios: dict[str, float]

    @property
    def title(self) -> str:
        return f"{self.kind} {self.api} {self.size_kb} KB {self.template}"


class Idle(Struct):
    """A router that has just started."""

    start_seconds: float
    rss_mb: float
    cpu_ms_per_second: float


class Target(Struct):
    case: str
    measure: str
    value: float
    limit: float
    met: bool


class Run(Struct):
    rounds: int
    seed: int
    tokenizer: str
    missing: list[str]
    idle: dict[str, Idle] = {}
    results: list[Result] = []
    targets: list[Target] = []

    @property
    def problems(self) -> list[str]:
        return [
            f"{name} in {result.title}: {problem}"
            for result in self.results
            for name, figures in result.contenders.items()
            for problem in figures.problems
        ]


def targets(run: Run) -> list[Target]:
    found = [(result.title, *limit) for result in run.results for limit in _limits(result)]
    if idle := run.idle.get(OURS):
        found.append(("idle", "MB", idle.rss_mb, 200))
    return [
        Target(case, measure, value, limit, value <= limit)
        for case, measure, value, limit in found
        if value is not None
    ]


def _limits(result: Result) -> Iterator[tuple[str, float | None, float]]:
    def against(peer: str, limit: float) -> tuple[str, float | None, float]:
        return f"CPU over {peer}'s", result.ratios.get(peer), limit

    if result.kind in (Kind.LATER, Kind.WHOLE) and result.api is not Api.COMPLETIONS:
        yield against("vllm-router", 0.5 if result.size_kb >= 128 else 1)
        if result.size_kb == 512 and result.template == "plain":
            yield against("smg", 1.25)
    elif result.kind in (Kind.BURST, Kind.PACED):
        yield against("smg", 1)
    elif result.kind is Kind.COLD and result.size_kb == 512 and OURS in result.contenders:
        yield "CPU ms", result.contenders[OURS].cpu_ms, 20
