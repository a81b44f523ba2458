"""The cells that a command's workload flags ask for, and the workload of each."""

from dataclasses import dataclass
from functools import cache
from itertools import product

from msgspec.structs import replace

from warmroute.settings import SettingsError
from warmroute_bench.options import numbers
from warmroute_bench.results import Cell
from warmroute_bench.workloads import Half, Workload, open_source

DEFAULT_SESSIONS = 64

_source = cache(open_source)


@dataclass(frozen=True, slots=True)
class Sweep:
    """Small enough to hand to another process, which then reads the trace for itself."""

    trace: str
    half: Half = "all"
    scale: float = 1.0
    max_think: float = 60.0
    max_context: int = 200_000

    def cells(self, base: Cell, sessions: str | None, rate: str | None, seed: str) -> list[Cell]:
        if sessions and rate:
            raise SettingsError("give --sessions or --rate, not both")
        loads: list[tuple[int | None, float | None]] = [
            *((count, None) for count in numbers("--sessions", sessions, int, 1)),
            *((None, speed) for speed in numbers("--rate", rate, float, 1e-6)),
        ]
        seeds = numbers("--seed", seed, int, 0)
        timed = _source(self.trace, self.half).arrivals
        loads = loads or [(None if timed else DEFAULT_SESSIONS, None)]
        base = replace(base, trace=self.trace, half=self.half, scale=self.scale)
        return [
            replace(base, sessions=count, rate=speed, seed=number)
            for (count, speed), number in product(loads, seeds)
        ]

    def workload(self, seed: int) -> Workload:
        source = _source(self.trace, self.half)
        return Workload(source, seed, self.max_think, self.max_context, self.scale)
