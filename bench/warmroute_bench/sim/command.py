"""`warmroute bench sim`."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Annotated, Literal, TypeVar

import typer
from typer import Option

from warmroute.settings import SettingsError
from warmroute_bench.profiles import PROFILES

T = TypeVar("T", int, float)
DEFAULT_SESSIONS = 64


def sim(
    trace: Annotated[
        str,
        Option(help="A file, folder or .tar.xz, or agents, shared-prefix or no-sharing."),
    ] = "agents",
    policy: Annotated[str, Option(metavar="all|NAME,...")] = "warmroute,round-robin",
    workers: Annotated[int, Option(min=1)] = 8,
    sessions: Annotated[
        str | None,
        Option(metavar="N,...", help="Conversations at once; 64 unless the trace has times."),
    ] = None,
    rate: Annotated[
        str | None, Option(metavar="N,...", help="New conversations a second, instead.")
    ] = None,
    pool_bandwidth: Annotated[
        str, Option(metavar="GB_PER_S,...", help="For each worker; 0 is no pool.")
    ] = "0",
    pool_total_bandwidth: Annotated[
        float | None, Option(min=0.001, help="GB/s for all workers together.")
    ] = None,
    pool_size: Annotated[float, Option(min=0, help="Times the fleet's KV capacity.")] = 4.0,
    host_tokens: Annotated[int, Option(min=0, help="Each worker's host tier.")] = 0,
    profile: Annotated[str, Option(metavar="|".join(PROFILES))] = "8b-h200",
    minutes: Annotated[float, Option(min=0.01, help="Simulated time.")] = 40.0,
    seed: Annotated[str, Option(metavar="N,...")] = "0",
    half: Annotated[
        Literal["all", "tuning", "held-out"], Option(help="Which conversations to play.")
    ] = "all",
    max_think: Annotated[float, Option(min=0, help="The longest pause, in seconds.")] = 60.0,
    max_context: Annotated[int, Option(min=2, help="Conversations end at this length.")] = 200_000,
    max_hold: Annotated[float, Option(min=0, help="The longest hold, in seconds.")] = 60.0,
    event_delay: Annotated[float, Option(min=0, help="Seconds from engine to router.")] = 0.05,
    block_size: Annotated[int, Option(min=64, max=4096, help="A multiple of 64.")] = 256,
    json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Compare policies on a simulated fleet. Lists of values are run in every combination."""
    from rich.console import Console
    from rich.progress import Progress

    from warmroute_bench.results import Cell, Result, as_json, print_tables
    from warmroute_bench.sim.run import POLICY_NAMES, result_of, simulate
    from warmroute_bench.sim.setup import Setup
    from warmroute_bench.workloads import BLOCK_TOKENS, TraceError, Workload, open_source

    policies = POLICY_NAMES if policy == "all" else [name.strip() for name in policy.split(",")]
    for name in policies:
        if name not in POLICY_NAMES:
            raise SettingsError(f"--policy: {name!r} is none of {', '.join(POLICY_NAMES)}")
    if profile not in PROFILES:
        raise SettingsError(f"--profile: {profile!r} is none of {', '.join(PROFILES)}")
    if block_size % BLOCK_TOKENS:
        raise SettingsError(f"--block-size must be a multiple of {BLOCK_TOKENS}")
    if sessions and rate:
        raise SettingsError("give --sessions or --rate, not both")
    for flag, value in [
        ("--minutes", minutes),
        ("--pool-size", pool_size),
        ("--event-delay", event_delay),
    ]:
        if not math.isfinite(value):
            raise SettingsError(f"{flag} must be a finite number")
    loads: list[tuple[int | None, float | None]] = [
        *((count, None) for count in _numbers("--sessions", sessions, int, 1)),
        *((None, speed) for speed in _numbers("--rate", rate, float, 1e-6)),
    ]
    bandwidths = _numbers("--pool-bandwidth", pool_bandwidth, float, 0)
    seeds = _numbers("--seed", seed, int, 0)
    setup = Setup(
        profile=PROFILES[profile],
        workers=workers,
        block_size=block_size,
        host_tokens=host_tokens,
        pool_total_bandwidth=pool_total_bandwidth,
        pool_size=pool_size,
        event_delay=event_delay,
        max_hold=max_hold,
    )
    results: list[Result] = []
    console = Console(stderr=True)
    try:
        source = open_source(trace, half)
        loads = loads or [(None if source.arrivals else DEFAULT_SESSIONS, None)]
        runs = list(product(loads, bandwidths, seeds, policies))
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task("", total=len(runs))
            for (count, speed), bandwidth, number, name in runs:
                progress.update(task, description=name)
                simulation = simulate(
                    replace(setup, pool_bandwidth=bandwidth),
                    Workload(source, number, max_think, max_context),
                    name,
                    sessions=count,
                    rate=speed,
                    seconds=minutes * 60,
                    on_progress=lambda done: progress.update(task, completed=len(results) + done),
                )
                cell = Cell(
                    kind="simulated",
                    trace=trace,
                    half=half,
                    profile=profile,
                    workers=workers,
                    sessions=count,
                    rate=speed,
                    pool_bandwidth=bandwidth,
                    seed=number,
                )
                results.append(result_of(simulation, cell, name))
    except TraceError as error:
        raise SettingsError(str(error)) from error
    if json:
        typer.echo(as_json(results))
    else:
        print_tables(results)


def _numbers(flag: str, text: str | None, kind: Callable[[str], T], least: float) -> list[T]:
    problem = SettingsError(f"{flag} takes numbers from {least:g} up, with commas, not {text!r}")
    try:
        numbers = [] if text is None else [kind(part) for part in text.split(",")]
    except ValueError:
        raise problem from None
    if not all(least <= number < math.inf for number in numbers):
        raise problem
    return numbers
