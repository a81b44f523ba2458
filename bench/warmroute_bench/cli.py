"""The `demo` and `bench` commands, which join the CLI through an entry point."""

from pathlib import Path
from typing import Annotated

import typer

from warmroute.process import run_until_signal
from warmroute.settings import SettingsError
from warmroute_bench import options
from warmroute_bench.live.command import fit, live
from warmroute_bench.overhead.command import overhead
from warmroute_bench.sim.command import sim

bench = typer.Typer(no_args_is_help=True, help="Compare routing policies and routers.")
bench.command()(sim)
bench.command()(live)
bench.command()(fit)
bench.command()(overhead)


def register(app: typer.Typer) -> None:
    app.command()(demo)
    app.add_typer(bench, name="bench")


def demo(
    port: Annotated[int, typer.Option(min=0, max=65535, help="The inference APIs.")] = 8000,
    admin_port: Annotated[int, typer.Option(min=0, max=65535, help="The admin port.")] = 8001,
) -> None:
    """Compare with round-robin on four simulated workers, then keep serving. Needs no GPU."""
    from warmroute_bench.demo import run_demo

    run_until_signal(run_demo(port, admin_port))


@bench.command()
def report(
    files: Annotated[list[Path], typer.Argument(help="What `--json` printed. Several are merged.")],
    policy: Annotated[str, typer.Option(metavar="all|NAME,...", help="Keep only these.")] = "all",
    pool_bandwidth: Annotated[
        str | None, typer.Option(metavar="GB_PER_S,...", help="Keep only these.")
    ] = None,
    json: options.Json = False,
    html: options.Html = None,
    svg: options.Svg = None,
    ttft_target: options.TtftTarget = None,
    ttft_statistic: options.TtftStatistic = "p90",
) -> None:
    """Show saved results again, as tables, a report or a chart."""
    from warmroute_bench.report import Report, present, read_results

    saved = [read_results(file) for file in files]
    results = [result for one in saved for result in one.results]
    policies = options.names("--policy", policy, tuple({r.policy: None for r in results}))
    bandwidths = options.numbers("--pool-bandwidth", pool_bandwidth, float, 0)
    results = [
        result
        for result in results
        if result.policy in policies and (not bandwidths or result.pool_bandwidth in bandwidths)
    ]
    if not results:
        raise SettingsError("there are no such results")
    if ttft_target is None and (target := saved[0].ttft_target):
        ttft_target, ttft_statistic = target.seconds, target.statistic
    present(Report.of(results, ttft_target, ttft_statistic), json=json, html=html, svg=svg)
