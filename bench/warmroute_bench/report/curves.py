"""Results as curves over load, and the load that a policy sustains at a target."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean

from msgspec import Struct
from msgspec.structs import replace

from warmroute_bench.options import Statistic
from warmroute_bench.results import Cell, Result, describe_load

Figure = Callable[[Result], float | None]


class Sustained(Struct, frozen=True):
    """`sessions` or `rate` is the highest load tried that, like all below it, met the target."""

    fleet: str
    workload: str
    policy: str
    sessions: int | None
    rate: float | None
    turns_per_minute: float | None  # None if the lowest load missed the target already.
    limit_found: bool  # False if the highest load met it too.

    def text(self) -> str:
        if self.turns_per_minute is None:
            return "none of the loads tried"
        load = describe_load(self.sessions, self.rate)
        load = load if self.limit_found else f"at least {load}"
        return f"{load} ({self.turns_per_minute:,.0f} turns a minute)"


@dataclass(frozen=True, slots=True)
class Curves:
    """Runs that differ only in policy, load and seed."""

    cell: Cell
    results: list[Result]

    @property
    def axis(self) -> str:
        return "Conversations at once" if self.cell.sessions else "Arrivals a second"

    @property
    def loads(self) -> list[float]:
        return sorted({_load(result) for result in self.results})

    @property
    def policies(self) -> list[str]:
        return list(dict.fromkeys(result.policy for result in self.results))

    def runs(self, policy: str) -> dict[float, list[Result]]:
        by_load = defaultdict(list)
        for result in sorted(self.results, key=_load):
            if result.policy == policy:
                by_load[_load(result)].append(result)
        return by_load

    def points(self, policy: str, figure: Figure) -> list[tuple[float, float]]:
        """Means over the seeds."""
        return [
            (load, fmean(values))
            for load, runs in self.runs(policy).items()
            if (values := [value for run in runs if (value := figure(run)) is not None])
        ]

    def sustained(self, policy: str, seconds: float, statistic: Statistic) -> Sustained:
        met: list[Result] = []
        for runs in self.runs(policy).values():
            broken = any(run.failures or not run.turns_completed for run in runs)
            if missed := broken or fmean(map(ttft(statistic), runs)) > seconds:
                break
            met = runs
        return Sustained(
            fleet=self.cell.fleet(),
            workload=self.cell.workload(),
            policy=policy,
            sessions=met[0].sessions if met else None,
            rate=met[0].rate if met else None,
            turns_per_minute=fmean(map(turns_per_minute, met)) if met else None,
            limit_found=missed,
        )


def group(results: Iterable[Result]) -> list[Curves]:
    groups: dict[tuple[Cell, bool, bool], Curves] = {}
    for result in results:
        cell = result.cell
        key = replace(cell, sessions=None, rate=None, seed=0), not cell.sessions, not cell.rate
        groups.setdefault(key, Curves(cell, [])).results.append(result)
    return list(groups.values())


def turns_per_minute(result: Result) -> float:
    return 60 * result.turns_completed / result.seconds if result.seconds else 0.0


def ttft(statistic: Statistic) -> Callable[[Result], float]:
    return lambda result: getattr(result, f"ttft_{statistic}")


def _load(result: Result) -> float:
    return result.sessions or result.rate or 0
