"""The `demo` and `bench` commands, which join the CLI through an entry point."""

import os
from typing import Annotated

import typer

from warmroute.cli import Tokenizer, Workers
from warmroute.process import run_until_signal
from warmroute.settings import load_settings
from warmroute_bench.sim.command import sim

bench = typer.Typer(no_args_is_help=True, help="Compare routing policies.")
bench.command()(sim)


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
def live(
    worker: Workers = None,
    policy: Annotated[str, typer.Option(metavar="NAME,...")] = "round-robin,warmroute",
    tokenizer: Tokenizer = None,
    conversations: Annotated[int, typer.Option(min=1)] = 32,
    turns: Annotated[int, typer.Option(min=2)] = 8,
    system_tokens: Annotated[int, typer.Option(min=0, help="Shared by all.")] = 8000,
    opening_tokens: Annotated[int, typer.Option(min=1, help="Each first message.")] = 8000,
    turn_tokens: Annotated[int, typer.Option(min=1, help="Each later message.")] = 800,
    reply_tokens: Annotated[int, typer.Option(min=1)] = 64,
    concurrency: Annotated[int | None, typer.Option(min=1, help="Most requests at once.")] = None,
    tools: bool = True,
    seed: int = 0,
) -> None:
    """Play generated agent conversations on your workers, once for each policy."""
    from warmroute_bench.comparison import print_comparison
    from warmroute_bench.live import compare_policies
    from warmroute_bench.traffic import Workload

    flags = {"worker": worker, "tokenizer": tokenizer, "port": 0, "admin_port": 0}
    runs = [load_settings(flags | {"policy": name}, os.environ, None) for name in policy.split(",")]
    workload = Workload(
        conversations=conversations,
        turns=turns,
        system_tokens=system_tokens,
        opening_tokens=opening_tokens,
        turn_tokens=turn_tokens,
        reply_tokens=reply_tokens,
        concurrency=concurrency,
        tools=tools,
        seed=seed,
    )

    async def run() -> None:
        print_comparison("Measured on your workers", await compare_policies(runs, workload))

    run_until_signal(run())
