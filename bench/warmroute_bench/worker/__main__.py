"""One simulated worker as a process, such as a pod's."""

import asyncio
import sys
from pathlib import Path
from typing import Annotated

import typer
import zmq

from warmroute.process import run_until_signal
from warmroute_bench.worker import SimWorker, WorkerConfig, write_tokenizer

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def main(
    folder: Annotated[Path, typer.Argument(help="Where the tokenizer is written.")],
    model: Annotated[
        list[str] | None, typer.Option(help="A name to serve. Repeat for more.", show_default="sim")
    ] = None,
    host: Annotated[str, typer.Option(help="The address of all three ports.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8100,
    events_port: Annotated[int, typer.Option(min=1, max=65535)] = 5557,
    replay_port: Annotated[int, typer.Option(min=1, max=65535)] = 5558,
    speed: Annotated[float, typer.Option(min=0.001, help="Divides every duration.")] = 1.0,
    capacity_tokens: Annotated[
        int | None, typer.Option(min=128, help="The cache's size.", show_default="an H200's")
    ] = None,
    api_key: Annotated[str | None, typer.Option(envvar="VLLM_API_KEY")] = None,
    shutdown_timeout: Annotated[
        float, typer.Option(min=0, help="Seconds that requests get to finish after SIGTERM.")
    ] = 0,
    tokenizer_only: Annotated[
        bool, typer.Option("--tokenizer-only", help="Write the folder for a router, and exit.")
    ] = False,
) -> None:
    """Serve as vLLM would, with no GPU and no model. Answers are filler words."""
    write_tokenizer(folder)
    if tokenizer_only:
        return
    name, *aliases = model or ["sim"]
    config = WorkerConfig(
        model=name,
        aliases=tuple(aliases),
        capacity_tokens=capacity_tokens,
        speed=speed,
        api_key=api_key,
        host=host,
        port=port,
        event_ports=(events_port, replay_port),
    )
    try:
        run_until_signal(_serve(SimWorker(folder, config), shutdown_timeout))
    except (OSError, zmq.ZMQError) as error:
        sys.exit(f"cannot listen ({error}); change --host, --port, --events-port or --replay-port")


async def _serve(worker: SimWorker, shutdown_timeout: float) -> None:
    async with worker:
        print(f"simulating {worker.config.model} on {worker.url}", flush=True)
        try:
            await asyncio.Event().wait()
        finally:
            await worker.finish_requests(shutdown_timeout)


if __name__ == "__main__":
    app()
