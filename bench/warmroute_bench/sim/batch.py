"""Simulates the cells of a sweep, in this process or in several."""

import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from multiprocessing import get_context

from warmroute_bench.report.terminal import progress_bar
from warmroute_bench.results import Cell, Result
from warmroute_bench.sim.run import result_of, simulate
from warmroute_bench.sim.setup import Setup
from warmroute_bench.sweep import Sweep

Run = tuple[Cell, str]  # With the policy.


@dataclass(frozen=True, slots=True)
class Batch:
    setup: Setup
    sweep: Sweep
    seconds: float

    def run(self, run: Run, on_progress: Callable[[float], None] = lambda share: None) -> Result:
        cell, policy = run
        simulation = simulate(
            replace(self.setup, pool_bandwidth=cell.pool_bandwidth),
            self.sweep.workload(cell.seed),
            policy,
            sessions=cell.sessions,
            rate=cell.rate,
            seconds=self.seconds,
            on_progress=on_progress,
        )
        return result_of(simulation, cell, policy)

    def run_all(self, runs: Sequence[Run], jobs: int) -> list[Result]:
        results: list[Result] = []
        with progress_bar() as progress:
            task = progress.add_task("Simulating", total=len(runs))

            def show(share: float) -> None:
                progress.update(task, completed=len(results) + share)

            if (jobs := min(jobs, len(runs))) == 1:
                for run in runs:
                    results.append(self.run(run, show))
                return results
            # Ctrl-C is left to this process, which ends the others.
            ignore = signal.SIGINT, signal.SIG_IGN
            with get_context("spawn").Pool(jobs, signal.signal, ignore) as pool:
                for result in pool.imap(self.run, runs):
                    results.append(result)
                    show(0)
        return results
