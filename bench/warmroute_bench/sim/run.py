"""One simulated run, from a workload to its result."""

from collections.abc import Callable
from dataclasses import replace

from warmroute.scheduling.scheduler import POLICIES
from warmroute_bench.baselines import BASELINES
from warmroute_bench.results import Cell, Result, summarize
from warmroute_bench.sim.clients import Clients
from warmroute_bench.sim.setup import Setup
from warmroute_bench.sim.simulation import Simulation
from warmroute_bench.workloads import Workload

POLICY_NAMES = (*POLICIES, *BASELINES)
RAMP_SECONDS = 60.0


def simulate(
    setup: Setup,
    workload: Workload,
    policy: str,
    *,
    sessions: int | None = None,
    rate: float | None = None,
    seconds: float = 2400.0,
    on_progress: Callable[[float], None] = lambda share: None,
) -> Simulation:
    """A closed loop of `sessions`, or else an open one, which ends early if its trace does."""
    workload = replace(workload, max_context=min(workload.max_context, setup.max_request_tokens))
    simulation = Simulation(setup, policy, workload.seed)
    clients, clock = Clients(simulation), simulation.clock
    if sessions:
        clients.closed_loop(workload.conversations(), sessions, min(RAMP_SECONDS, seconds / 10))
    else:
        clients.open_loop(workload.arrivals(rate))
    while clients.busy and clock.now < seconds:
        clock.run_until(min(clock.now + 1, seconds))
        on_progress(clock.now / seconds)
    for node in simulation.nodes:
        node.catch_up()
    return simulation


def result_of(simulation: Simulation, cell: Cell, policy: str) -> Result:
    seconds, nodes = simulation.clock.now, simulation.nodes
    return summarize(
        cell,
        policy,
        f"{policy}'s rule, reimplemented" if policy in BASELINES else policy,
        simulation.records,
        seconds,
        joules=sum(node.joules(seconds) for node in nodes),
        preemptions=sum(node.engine.totals.preemptions for node in nodes),
    )
