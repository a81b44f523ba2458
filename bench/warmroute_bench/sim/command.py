"""`warmroute bench sim`."""

from typing import Annotated

from typer import Option

from warmroute.settings import SettingsError
from warmroute_bench import options
from warmroute_bench.options import finite
from warmroute_bench.profiles import PROFILES, load_profile


def sim(
    trace: options.Trace = "agents",
    policy: Annotated[str, Option(metavar="all|NAME,...")] = "warmroute,round-robin",
    workers: Annotated[int, Option(min=1)] = 8,
    sessions: options.Sessions = None,
    rate: options.Rate = None,
    pool_bandwidth: Annotated[
        str, Option(metavar="GB_PER_S,...", help="For each worker; 0 is no pool.")
    ] = "0",
    pool_total_bandwidth: Annotated[
        float | None, Option(min=0.001, callback=finite, help="GB/s for all workers together.")
    ] = None,
    pool_size: Annotated[
        float, Option(min=0, callback=finite, help="Times the fleet's KV capacity.")
    ] = 4.0,
    host_tokens: Annotated[int, Option(min=0, help="Each worker's host tier.")] = 0,
    profile: Annotated[
        str, Option(metavar="NAME|FILE", help=f"{', '.join(PROFILES)} or a file from `bench fit`.")
    ] = "8b-h200",
    minutes: options.Minutes = 40.0,
    seed: options.Seed = "0",
    half: options.Half = "all",
    scale: options.Scale = 1.0,
    max_think: options.MaxThink = 60.0,
    max_context: options.MaxContext = 200_000,
    max_hold: Annotated[
        float, Option(min=0, callback=finite, help="The longest hold, in seconds.")
    ] = 60.0,
    event_delay: Annotated[
        float, Option(min=0, callback=finite, help="Seconds from engine to router.")
    ] = 0.05,
    block_size: Annotated[int, Option(min=64, max=4096, help="A multiple of 64.")] = 256,
    jobs: Annotated[int, Option(min=1, help="Processes that share the runs.")] = 1,
    json: options.Json = False,
    html: options.Html = None,
    ttft_target: options.TtftTarget = None,
    ttft_statistic: options.TtftStatistic = "p90",
) -> None:
    """Compare policies on a simulated fleet. Lists of values are run in every combination."""
    from msgspec.structs import replace

    from warmroute_bench.report import Report, present
    from warmroute_bench.results import Cell
    from warmroute_bench.sim.batch import Batch
    from warmroute_bench.sim.run import POLICY_NAMES
    from warmroute_bench.sim.setup import Setup
    from warmroute_bench.sweep import Sweep
    from warmroute_bench.workloads import BLOCK_TOKENS

    policies = options.names("--policy", policy, POLICY_NAMES)
    bandwidths = options.numbers("--pool-bandwidth", pool_bandwidth, float, 0)
    if block_size % BLOCK_TOKENS:
        raise SettingsError(f"--block-size must be a multiple of {BLOCK_TOKENS}")
    setup = Setup(
        profile=load_profile(profile),
        workers=workers,
        block_size=block_size,
        host_tokens=host_tokens,
        pool_total_bandwidth=pool_total_bandwidth,
        pool_size=pool_size,
        event_delay=event_delay,
        max_hold=max_hold,
    )
    if setup.profile.capacity_tokens < 2 * block_size:
        raise SettingsError(f"--profile: {profile} holds fewer than two blocks")
    sweep = Sweep(trace, half, scale, max_think, max_context)
    base = Cell(kind="simulated", trace=trace, profile=setup.profile.name, workers=workers)
    runs = [
        (cell, name)
        for bandwidth in bandwidths
        for cell in sweep.cells(replace(base, pool_bandwidth=bandwidth), sessions, rate, seed)
        for name in policies
    ]
    results = Batch(setup, sweep, minutes * 60).run_all(runs, jobs)
    present(Report.of(results, ttft_target, ttft_statistic), json=json, html=html)
